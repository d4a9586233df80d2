"""A stand-in for the APIs of GitHub Enterprise Server, Azure DevOps and GitLab, faults included.

It needs only the standard library, so that it runs on a test host. Its arguments are an address, a port
and the archive of GitHub's real runner. Without that archive it serves the stand-in, as it does for the
other two services. POST /control sets its attributes and queues jobs, and answers with all that it knows.
"""

import base64
import gzip
import hashlib
import io
import itertools
import json
import os
import random
import re
import sys
import tarfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from tests.doubles import ci_queues, github_actions

TOKEN = "tiger-lily"
PAGE = 3
FAULTS = ("500", "dropped", "reply lost", "429", "403 rate limit", "401")
PROGRAMS = {"github": "bin/Runner.Listener", "azure": "bin/Agent.Listener", "gitlab": None}
GITHUB = r"/api/v3/(?:orgs/acme|repos/acme/app|enterprises/big)"
AZURE = "/acme/_apis/distributedtask"
NOT_FOUND = 404, {"message": "Not Found"}


def encoded(content):
    return base64.b64encode(json.dumps(content).encode()).decode()


class Service:
    def __init__(self, port=0, runner_archive=None, address="127.0.0.1"):
        self.runner_archive = runner_archive
        self.downloaded_version = ""
        self.github_actions = github_actions.GitHubActions(self)
        self.queues = ci_queues.Queues(self)
        self.actions = {}  # the files of each action, by OWNER/NAME
        self.visibility = "private"  # of the one project that Azure and GitLab have
        self.azure_project = {"has_pool": True, "settings": {}, "pipelines": [], "readable": True}
        self._checksums = {}
        self.token = TOKEN
        self.version = "2.400.0"
        self.oldest_version = ""
        self.deprecates_at = None
        self.pool_id = 5  # Azure's
        self.newer_packages = []  # Azure's
        # Azure assigns the next job as one ends. It is optional, as no real job is as quick as these.
        self.assigns_at_job_end = False
        self.scopes = ["create_runner", "read_api"]  # of GitLab's token
        self.forgotten = False  # GitHub knows no runner, though they go on polling
        self.removes_runner_early = False  # GitHub's runner learns that it is gone before its worker exits
        self.faults = []  # for the next calls, in order
        self.fault_rate = 0
        self.lost_after = 30  # the seconds of silence after which a runner's job is lost
        self.checksum = ""  # announced in place of the true one
        self.token_seconds = 3600
        self.is_apps_claim = lambda _: False
        self.runners = {}
        self.jobs = []
        self.calls = []
        self.app_tokens = []
        self._ids = itertools.count(1)
        self._random = random.Random(1)
        self.changed = threading.Condition()
        self.server = ThreadingHTTPServer((address, port), Handler)
        self.server.service = self
        self.url = f"http://{address}:{self.server.server_port}"

    @contextmanager
    def serving(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        try:
            yield self
        finally:
            self.server.shutdown()
            self.server.server_close()

    def add(self, kind, name, labels=(), secret=""):
        runner = {"id": next(self._ids), "kind": kind, "name": name, "labels": list(labels), "enabled": True}
        runner |= {"secret": secret or f"glrt-{os.urandom(8).hex()}", "seen": 0, "job": None, "first_seen": 0}
        self.runners[runner["id"]] = runner
        return runner

    def answer(self, method, path, query, headers, body):
        for runner in self.runners.values():
            if runner["job"] and time.time() > runner["seen"] + self.lost_after:
                self.jobs[runner["job"] - 1]["state"] = "lost"
                runner["job"] = None
        if path.startswith(("/program/", "/control")):
            return 200, getattr(self, path.rpartition("/")[2])(**body)
        if path.startswith(github_actions.PATHS):
            return self.github_actions.answer(method, path, body)
        if path.startswith("/download/"):
            return self.download(*path.split("/")[2:])
        self.calls.append(f"{method} {path}")
        fault = self.faults.pop(0) if self.faults else None
        if self._random.random() < self.fault_rate:
            fault = self._random.choice(FAULTS)
        if fault == "dropped":
            return None
        if fault == "403 rate limit":
            return 403, {}, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": int(time.time() + 2)}
        if fault in ("500", "429", "401"):
            return int(fault), {"message": "a fault"}, {"retry-after": 1} if fault == "429" else {}
        if path.startswith("/api/v3"):
            api = self.github
        elif "/api/v4" in path:
            api = self.gitlab
        else:
            api = self.azure
        answer = api(f"{method} {path}", query, headers, body)
        return None if fault == "reply lost" else answer

    def control(self, queue=(), plant=(), delete=(), cancel=(), protect=(), **attributes):
        vars(self).update(attributes)
        for number in cancel:
            self.jobs[number - 1]["cancel"] = True
        for job in queue:
            usual = {"state": "queued", "label": "linux", "queued_at": self.queues.clock()}
            self.jobs.append({"id": len(self.jobs) + 1, **usual, **job})
        for runner in plant:
            self.add(**runner)
        for runner_id in protect:  # the token may no longer remove it
            self.runners[runner_id]["inherited"] = True
        for runner_id in delete:
            del self.runners[runner_id]
        self.changed.notify_all()
        runners = [r | {"online": is_online(r)} for r in self.runners.values() if r["secret"]]
        return {"jobs": self.jobs, "runners": runners, "placeholders": self.placeholders()}

    def placeholders(self):
        """Return Azure's agents that have no key."""
        return [runner for runner in self.runners.values() if not runner["secret"]]

    def program(self, kind):
        if kind == "github" and self.runner_archive:
            # What follows the end of a tar archive is not unpacked, and gives each version its own checksum.
            return Path(self.runner_archive).read_bytes() + gzip.compress(self.version.encode(), mtime=0)
        text = Path(__file__).with_name("ci_runner_program.py").read_text()
        content = text.replace('= "", ()', f"= {self.version!r}, {self.server.server_address}").encode()
        if not PROGRAMS[kind]:
            return content
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            member = tarfile.TarInfo(PROGRAMS[kind])
            member.size, member.mode, member.uid = len(content), 0o775, 1001
            tar.addfile(member, io.BytesIO(content))
        return gzip.compress(archive.getvalue(), mtime=0)

    def sha256(self, kind):
        if (kind, self.version) not in self._checksums:
            self._checksums[kind, self.version] = hashlib.sha256(self.program(kind)).hexdigest()
        return self.checksum or self._checksums[kind, self.version]

    def download(self, kind, *rest):
        if rest == ("release.sha256",):
            lines = [f"{'0' * 64}\tbinaries/gitlab-runner-linux-amd64-fips"]
            lines += [
                f"{self.sha256(kind)}\tbinaries/gitlab-runner-linux-{name}" for name in ("amd64", "arm64")
            ]
            return 200, "\n".join(lines).encode()
        if kind == "github":
            self.downloaded_version = self.version
        return 200, self.program(kind)

    def configure(self, token, agent, pool, version, capabilities, **_):
        if (token, pool) != (self.token, "gpus"):
            return {"error": f"VS30063: {token} is not authorized"}
        if len(agent) > 64:
            return {"error": "the agent's name is too long"}
        runner = self.add("azure", agent)
        runner.update(version=version, capabilities=capabilities | {"Agent.Name": agent})
        return {"error": "the connection was lost"} if self._random.random() < self.fault_rate / 2 else runner

    def runner_of(self, secret):
        runner = next((runner for runner in self.runners.values() if runner["secret"] == secret), None)
        if runner:
            runner["seen"] = time.time()
            runner["first_seen"] = runner["first_seen"] or time.time()
        return runner

    def alive(self, secret, version):
        return {"gone": not self.runner_of(secret)}

    def poll(self, secret, version, env=()):
        deadline = time.time() + 1
        while runner := self.runner_of(secret):
            if version < self.oldest_version or time.time() >= deadline:
                break
            if runner["kind"] == "azure":
                ignored = env.get("VSO_AGENT_IGNORE", "").split(",")
                runner["labels"] = [name for name in env if env[name] == "true" and name not in ignored]
            runner["version"] = version
            if job := self.assign(runner):
                return {"job": job}
            self.changed.wait(deadline - time.time())
        return {"gone": not runner, "deprecated": version < self.oldest_version}

    def assign(self, runner):
        for job in self.jobs:
            has_labels = set(ci_queues.labels_of(job)) <= set(runner["labels"])
            if runner["enabled"] and job["state"] == "queued" and has_labels:
                job.update(state="running", runner=runner["name"], started=time.time())
                runner["job"] = job["id"]
                return job
        return None

    def done(self, secret, version, id, status, output):
        self.jobs[id - 1].update(state="done", status=status, output=output, ended=time.time())
        if runner := self.runner_of(secret):
            runner["job"] = None
            if runner["kind"] == "github":
                del self.runners[runner["id"]]
            elif runner["kind"] == "azure" and self.assigns_at_job_end:
                self.assign(runner)
        return {}

    def page(self, kind, call, query, name_key=""):
        runners = [
            r
            for r in self.runners.values()
            if r["kind"] == kind and query.get(name_key, r["name"]) == r["name"]
        ]
        number = int(query.get("page") or query.get("continuationToken") or 1)
        following = f'<{self.url}{call.split()[1]}?{urlencode(query | {"page": number + 1})}>; rel="next"'
        more = {"x-ms-continuationtoken": number + 1} if kind == "azure" else {"Link": following}
        return runners[(number - 1) * PAGE :][:PAGE], more if len(runners) > number * PAGE else {}

    def github(self, call, query, headers, body):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if self.is_apps_claim(token) and call.endswith("/installation"):
            return 200, {"id": 77}
        if self.is_apps_claim(token) and call == "POST /api/v3/app/installations/77/access_tokens":
            self.app_tokens.append(f"ghs_{len(self.calls)}")
            expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + self.token_seconds))
            return 201, {"token": self.app_tokens[-1], "expires_at": expiry}
        if token not in (self.token, *self.app_tokens):
            return 401, {"message": "Bad credentials"}
        if answer := self.queues.github(call, query, headers):
            return answer
        match = re.fullmatch(rf"(\w+) {GITHUB}/actions/(runner[\w-]+)/?(.*)", call)
        method, what, rest = match.groups() if match else ("", "", "")
        if what == "runner-groups":
            return 200, {"total_count": 1, "runner_groups": [{"id": 9, "name": "GPUs"}]}
        if rest.startswith("deprecations/"):
            return 200, {
                "runner_version": rest.partition("/")[2],
                "runtime_deprecates_at": self.deprecates_at,
            }
        if rest == "downloads":
            return 200, [
                {"os": "linux", "architecture": name, "sha256_checksum": self.sha256("github")}
                | {
                    "download_url": f"{self.url}/download/github/a",
                    "filename": f"runner-{name}-{self.version}.tar.gz",
                }
                for name in ("x64", "arm64")
            ]
        if (method, rest) == ("POST", "generate-jitconfig"):
            self.last_request = body
            if (
                len(body["name"]) > 64
                or not 1 <= len(body["labels"]) <= 100
                or body["runner_group_id"] not in (1, 9)
            ):
                return 422, {"message": "Validation Failed", "errors": ["a name, label or group is invalid"]}
            runner = self.add("github", body["name"], body["labels"])
            # The real runner always gives its own version, so it counts as the one that was last downloaded.
            runner["version"] = self.downloaded_version
            files = {name: encoded(item) for name, item in self.github_actions.runner_files(runner).items()}
            return 201, {"runner": as_github(runner), "encoded_jit_config": encoded(files)}
        if (method, rest) == ("GET", ""):
            runners, more = self.page("github", call, query, "name")
            return 200, {"total_count": len(runners), "runners": list(map(as_github, runners))}, more
        if self.forgotten:
            return 404, {}
        return self.answer_about_runner(method, rest, as_github, busy=422)

    def azure(self, call, query, headers, body):
        if headers.get("Authorization") != "Basic " + base64.b64encode(f":{self.token}".encode()).decode():
            return 203, b"<html>Sign in</html>"
        if call == f"GET {AZURE}/pools/{self.pool_id}/jobrequests":
            return self.queues.azure()
        if call.endswith("/jobrequests"):
            return NOT_FOUND
        assert "api-version" in query
        if not call.partition(" ")[2].startswith(AZURE):
            return self.azure_projects(call, query)
        if call == f"GET {AZURE}/pools":
            return 200, {"value": [{"id": self.pool_id}] if query["poolName"] == "gpus" else []}
        if call == f"GET {AZURE}/packages/agent":
            version = dict(zip(("major", "minor", "patch"), map(int, self.version.split(".")), strict=True))
            package = {
                "downloadUrl": f"{self.url}/download/azure/a",
                "hashValue": self.sha256("azure").upper(),
            }
            return 200, {
                "value": [*self.newer_packages, package | {"version": version}][: int(query["$top"])]
            }
        describe = as_azure_with_capabilities if query.get("includeCapabilities") == "true" else as_azure
        if call == f"GET {AZURE}/pools/{self.pool_id}/agents":
            runners, more = self.page("azure", call, query, "agentName")
            return 200, {"value": list(map(describe, runners))}, more
        if call == f"POST {AZURE}/pools/{self.pool_id}/agents":
            if any(runner["name"] == body["name"] for runner in self.runners.values()):
                return 409, {"message": "the pool already contains an agent with that name"}
            runner = self.add("azure", body["name"])
            runner.update(secret="", version=body["version"], capabilities=body["systemCapabilities"])
            return 200, describe(runner)
        method, _, rest = call.partition(f" {AZURE}/pools/{self.pool_id}/agents/")
        if method == "PATCH" and int(rest) in self.runners:
            self.runners[int(rest)]["enabled"] = body["enabled"]
        if method == "PUT" and int(rest) in self.runners:
            self.runners[int(rest)].update(version=body["version"], capabilities=body["systemCapabilities"])
        return self.answer_about_runner(method, rest, describe, busy=400)

    def azure_projects(self, call, query):
        project = self.azure_project
        if not project["readable"]:
            return 401, b""
        if call == "GET /acme/_apis/projects":
            return 200, {"value": [{"id": "p1", "name": "App", "visibility": self.visibility}]}
        if call == "GET /acme/p1/_apis/distributedtask/queues":
            has_pool = project["has_pool"] and query["poolIds"] == str(self.pool_id)
            return 200, {"value": [{"id": 3}] if has_pool else []}
        if call == "GET /acme/p1/_apis/build/generalsettings":
            return 200, project["settings"]
        if call == "GET /acme/p1/_apis/build/definitions" and query["includeAllProperties"] == "true":
            return 200, {"value": project["pipelines"]}
        return NOT_FOUND

    def gitlab_projects(self, call, query, has_login):
        project = {"id": 4, "path_with_namespace": "acme/app"}
        if has_login:
            project["visibility"] = self.visibility
        is_visible = has_login or self.visibility == "public"
        if call == "GET /api/v4/projects/acme%2Fapp":
            return (200, project) if is_visible else NOT_FOUND
        if call not in ("GET /api/v4/projects", "GET /api/v4/groups/acme/projects"):
            return NOT_FOUND
        if "/groups/" in call and not is_visible:
            return NOT_FOUND
        return 200, [project] if query["visibility"] == self.visibility else []

    def gitlab(self, call, query, headers, body):
        if call == "POST /api/v4/runners/verify":
            known = any(runner["secret"] == body["token"] for runner in self.runners.values())
            return (200, {"id": 1}) if known else (403, {"message": "403 Forbidden"})
        token = headers.get("PRIVATE-TOKEN")
        answer = self.queues.gitlab(call, query) if token == self.token else None
        if answer:
            return answer
        if token in (None, self.token) and re.fullmatch(r"GET \S*/projects(/[^/]+)?", call):
            return self.gitlab_projects(call, query, token is not None)
        if token != self.token:
            return 401, {"message": "401 Unauthorized"}
        if call == "GET /api/v4/groups/acme":
            return 200, {"id": 4}
        if call == "POST /api/v4/user/runners":
            self.last_request = body
            if "create_runner" not in self.scopes:
                return 403, {"error": "insufficient_scope", "scope": "create_runner api"}
            if len(body["tag_list"]) > 50:
                return 400, {"message": "400 Bad request - Tags list Too many tags specified"}
            runner = self.add("gitlab", body["description"], body["tag_list"])
            return 201, {"id": runner["id"], "token": runner["secret"], "token_expires_at": None}
        if re.fullmatch("GET /api/v4/((groups|projects)/4/runners|runners/all)", call):
            runners, more = self.page("gitlab", call, query)
            return 200, list(map(as_gitlab, runners)), more
        method, _, rest = call.partition(" /api/v4/runners/")
        return self.answer_about_runner(method, rest, as_gitlab_with_tags, busy=None)

    def answer_about_runner(self, method, runner_id, describe, busy):
        runner = self.runners.get(int(runner_id)) if runner_id.isdigit() else None
        if runner is None:
            return NOT_FOUND
        if method != "DELETE":
            return 200, describe(runner)
        if runner.get("inherited"):
            return 403, {"message": "403 Forbidden - No access granted"}
        if runner["job"] and busy:
            return busy, {"message": "the runner is still running a job"}
        if runner["job"]:
            self.jobs[runner["job"] - 1]["state"] = "lost"
        del self.runners[runner["id"]]
        return 204, b""


def is_online(runner):
    return time.time() < runner["seen"] + 5


def status_of(runner):
    return "online" if is_online(runner) else "offline"


def as_gitlab(runner):
    status = status_of(runner) if runner["enabled"] else "paused"
    return {"id": runner["id"], "description": runner["name"], "status": status, "online": is_online(runner)}


def as_gitlab_with_tags(runner):
    return as_gitlab(runner) | {"paused": not runner["enabled"], "tag_list": runner["labels"]}


def as_azure(runner):
    request = {"assignedRequest": {"requestId": runner["job"]}} if runner["job"] else {}
    return {"id": runner["id"], "name": runner["name"], "status": status_of(runner), **request}


def as_azure_with_capabilities(runner):
    return as_azure(runner) | {"version": runner["version"], "systemCapabilities": runner["capabilities"]}


def as_github(runner):
    labels = [{"id": 0, "name": name, "type": "read-only"} for name in runner["labels"]]
    shown = {key: as_azure(runner)[key] for key in ("id", "name", "status")}
    return shown | {"os": "linux", "busy": bool(runner["job"]), "labels": labels}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        service, target = self.server.service, urlsplit(self.path)
        body = self.read_body()
        if self.command != "PUT" or target.path.startswith(AZURE):
            body = json.loads(body or "{}")
        query = {
            key: values if key.endswith("[]") else values[-1]
            for key, values in parse_qs(target.query).items()
        }
        with service.changed:
            answer = service.answer(self.command, target.path, query, self.headers, body)
            if answer is None:
                return
            status, content = answer[:2]
            headers = answer[2] if len(answer) > 2 else {}
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(ConnectionError):  # GitHub's runner hangs up on its poll when it gets a job
            self.send_response(status)
            usual = {
                "Content-Type": "application/json",
                "Content-Length": len(content),
                "Connection": "close",
            }
            for name, value in (headers | usual).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while True:
            size = int(self.rfile.readline(), 16)
            chunks.append(self.rfile.read(size))
            self.rfile.readline()
            if size == 0:
                return b"".join(chunks)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    Service(int(sys.argv[2]), *sys.argv[3:], address=sys.argv[1]).server.serve_forever()

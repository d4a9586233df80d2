"""What GitHub's real runner talks to: the broker, the run service, the log store and the store of actions.

It is part of ci_service.py, whose runners and jobs it shares. A job there has a `script`, or a `definition`
with the keys of a job in a workflow file, and may have an `event_name` and an `event`.
"""

import io
import json
import re
import tarfile
import time

from tests.doubles.github_job import job_message, new_id, script_job, unsigned_token

PATHS = ("/broker/", "/run/", "/logs/", "/actions/")
NOT_REGISTERED = "The runner is not registered."
_POLL_SECONDS = 1
_TIME_STAMP = re.compile(r"(?m)^\ufeff?\d{4}-\S+Z ")


class GitHubActions:
    def __init__(self, service):
        self.service = service
        # Both are by the job's number.
        self.messages = {}
        self.logs = {}

    def runner_files(self, runner):
        """Those of a just-in-time configuration, which the runner writes beside its bin/."""
        broker = f"{self.service.url}/broker/{runner['secret']}/"
        settings = {
            "AgentId": runner["id"],
            "AgentName": runner["name"],
            "PoolId": 1,
            "PoolName": "Default",
            "Ephemeral": True,
            "UseV2Flow": True,
            "ServerUrl": broker,
            "ServerUrlV2": broker,
            "GitHubUrl": f"{self.service.url}/acme",
            "WorkFolder": "_work",
        }
        credentials = {"Scheme": "OAuthAccessToken", "Data": {"token": unsigned_token()}}
        return {".runner": settings, ".credentials": credentials}

    def answer(self, method, path, body):
        match path.strip("/").split("/"):
            case ["broker", secret, "session"]:
                self.service.runner_of(secret)
                return 200, {"sessionId": new_id()}
            case ["broker", secret, "message"]:
                return self.next_message(secret)
            case ["run", number, "acquirejob"]:
                return 200, self.messages[int(number)]
            case ["run", _, "renewjob"]:
                return 200, {"lockedUntil": time.strftime("%FT%TZ", time.gmtime(time.time() + 600))}
            case ["run", number, "completejob"]:
                return self.complete(self.service.jobs[int(number) - 1], body)
            case ["run", number, "twirp", _, call]:
                return self.results(number, call, body)
            case ["logs", number, name]:
                logs = self.logs[int(number)]
                logs[name] = logs.get(name, "") + _TIME_STAMP.sub("", body.decode())
                return 201, b""
            case ["actions", "build", *_]:
                return 200, {"actions": dict(map(self.resolve, body["actions"]))}
            case ["actions", "download", owner, name]:
                return 200, action_archive(self.service.actions[f"{owner}/{name}"])
        return 404, {"message": f"{method} {path} is not known"}

    def next_message(self, secret):
        service = self.service
        deadline = time.time() + _POLL_SECONDS
        while time.time() < deadline:
            runner = service.runner_of(secret)
            if runner is None:
                return refusal(404, "RunnerNotFound", NOT_REGISTERED)
            if runner["job"]:
                job = service.jobs[runner["job"] - 1]
                if job.pop("cancel", False):
                    cancellation = {"jobId": self.messages[job["id"]]["jobId"], "timeout": "00:05:00"}
                    return message("JobCancellation", cancellation)
            elif runner["version"] < service.oldest_version:
                text = f"Runner version v{runner['version']} is deprecated and cannot receive messages."
                return refusal(403, "RunnerVersionTooOld", text)
            elif job := service.assign(runner):
                return self.hand_out(job)
            service.changed.wait(deadline - time.time())
        return 202, b""

    def hand_out(self, job):
        job_url = f"{self.service.url}/run/{job['id']}/"
        self.logs[job["id"]] = {}
        self.messages[job["id"]] = job_message(
            f"job {job['id']}",
            job.get("definition") or script_job(job["script"]),
            job.get("event_name", "push"),
            job.get("event", {}),
            self.service.url,
            job_url,
        )
        request = {"runner_request_id": self.messages[job["id"]]["jobId"], "run_service_url": job_url}
        return message("RunnerJobRequest", request)

    def results(self, number, call, body):
        if not call.endswith("SignedBlobURL"):
            return 200, {"ok": True}
        name = "summary" if "Summary" in call else body.get("step_backend_id", "job")
        url = f"{self.service.url}/logs/{number}/{name}"
        return 200, {"logs_url": url, "summary_url": url, "soft_size_limit": 1 << 20}

    def complete(self, job, result):
        logs = self.logs.pop(job["id"])
        last_step = logs.get(self.messages[job["id"]]["steps"][-1]["id"], "")
        job["conclusion"] = result["conclusion"].lower()
        job["log"], job["summary"] = logs.get("job", ""), logs.get("summary", "")
        runner = next(runner for runner in self.service.runners.values() if runner["job"] == job["id"])
        # A step's log starts with a group that shows its script.
        output = last_step.partition("##[endgroup]\n")[2]
        self.service.done(runner["secret"], "", job["id"], int(job["conclusion"] != "succeeded"), output)
        if self.service.removes_runner_early:
            # The worker waits for this reply, while the listener's poll is refused.
            self.service.changed.notify_all()
            # Unlike time.sleep, this pause releases the lock that the poll needs.
            self.service.changed.wait_for(lambda: False, timeout=2 * _POLL_SECONDS)
        return 200, b""

    def resolve(self, wanted):
        name, version = wanted["action"], wanted["version"]
        url = f"{self.service.url}/actions/download/{name}"
        found = {"name": name, "resolved_name": name, "version": version, "resolved_sha": "a" * 40}
        return f"{name}@{version}", found | {"tar_url": url, "zip_url": url}


def message(kind, body):
    return 200, {"messageId": time.time_ns() // 1000, "messageType": kind, "body": json.dumps(body)}


def refusal(status, kind, text):
    error = {"source": "actions-broker-listener", "errorKind": kind, "statusCode": status}
    return status, error | {"errorMessage": text}


def action_archive(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"action/{name}")
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()

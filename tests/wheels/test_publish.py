import base64
import hashlib
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urljoin

import jwt
import pytest
import requests
from uv import find_uv_bin

from runner_agent.config.settings import load_settings
from runner_agent.errors import KitError
from runner_agent.wheels import publishing
from runner_agent.wheels.publishing import index, retries
from runner_agent.wheels.publishing.bucket import Bucket, BucketOptions
from runner_agent.wheels.publishing.links import read_links
from tests.support.servers import serving
from tests.support.wheels import core, make_wheel, rewritten
from tests.support.wires import dead_server, relay

INSTALLERS = (
    [sys.executable, "-m", "pip", "--isolated", "install"],
    [find_uv_bin(), "pip", "install", f"--python={sys.executable}"],
)


def wheel(folder, version, text="", *lines, name="my_demo"):
    folder.mkdir(exist_ok=True)
    return make_wheel(
        folder,
        {"demo.py": text or repr(version)},
        name,
        version,
        metadata=core(*lines, name=name, version=version),
    )


def publish(kit, *arguments, status=0):
    done = kit("wheel", "publish", "--json", *arguments, status=status)
    assert "tiger" not in done.stdout + done.stderr
    return done.stderr if status else [item["status"] for item in json.loads(done.stdout)["wheels"]]


def installed(folder, *options):
    found = set()
    for installer in INSTALLERS:
        site = folder / os.urandom(4).hex()
        env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull}
        subprocess.run(
            [*installer, "-q", "--no-cache", f"--target={site}", *options, "My.Demo"], env=env, check=True
        )
        found.add((site / "demo.py").read_text())
    return found


def test_an_index_from_a_dry_run_through_a_repeat_to_an_install(kit, tmp_path, pypiserver):
    one, two, three = (wheel(tmp_path, version) for version in ("1.0", "2.0+cu126", "3.0"))
    there = (f"--repository-url={pypiserver}", "--token-env=INDEX_TOKEN")
    assert publish(kit, one, two, *there, "--dry-run") == ["planned", "planned"]
    assert "nothing was uploaded" in publish(kit, one, rewritten(three, {"demo.py": ""}), *there, status=1)
    assert re.search("(?s)status 401.*no login was sent", publish(kit, one, there[0], status=1))
    kit.env["OTHER"] = "wrong"
    assert "the token in OTHER" in publish(kit, one, there[0], "--token-env=OTHER", status=1)
    assert os.listdir(tmp_path / "packages") == []

    assert publish(kit, one, *there) == ["uploaded"]
    assert "another file of this name" in publish(
        kit, two, wheel(tmp_path / "other", "1.0", "b"), *there, status=1
    )
    assert publish(kit, one, two, *there) == ["present", "uploaded"]
    assert installed(tmp_path, f"--index-url={pypiserver}/simple") == {"'2.0+cu126'"}


@pytest.fixture
def warehouse(kit):
    """A stand-in for PyPI's uploads and tokens, and for the identities of GitHub Actions."""
    seen = SimpleNamespace(identities=0, minted=[], uploads=[], life=900, plan=[], pages=404, minting=200)

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, content):
            if status == "stall":
                with suppress(OSError):
                    self.rfile.read(1)
                return
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            if self.path.endswith("audience=index") and self.headers["Authorization"].endswith(" request"):
                seen.identities += 1
                return self.answer(
                    200, {"value": jwt.encode({"aud": "index", "jti": str(seen.identities)}, "k" * 32)}
                )
            return (
                self.answer(200, {"audience": "index"})
                if self.path == "/_/oidc/audience"
                else self.answer(seen.pages, {})
            )

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/legacy/":
                seen.uploads.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
                return self.answer(seen.plan.pop(0) if seen.plan else 200, seen.uploads[-1])
            if seen.minting != 200:
                return self.answer(seen.minting, {})
            if body in seen.minted:
                return self.answer(422, {"errors": [{"code": "invalid-reuse-token", "description": "used"}]})
            if not seen.life:
                return self.answer(
                    422, {"errors": [{"code": "invalid-publisher", "description": "no match"}]}
                )
            seen.minted.append(body)
            return self.answer(
                200, {"token": f"tiger-{len(seen.minted)}", "expires": time.time() + seen.life}
            )

    with serving(Handler) as url:
        kit.env |= {"GITHUB_ACTIONS": "true", "ACTIONS_ID_TOKEN_REQUEST_URL": f"{url}/identity?v=2"}
        kit.env["ACTIONS_ID_TOKEN_REQUEST_TOKEN"] = "request"
        seen.url = f"{url}/legacy/"
        seen.options = (f"--repository-url={seen.url}", "--trusted")
        yield seen


@pytest.mark.parametrize(("life", "tokens"), [(900, [1, 1]), (700, [1, 2])])
def test_a_trusted_publishers_token_is_minted_again_once_it_has_aged(kit, tmp_path, warehouse, life, tokens):
    warehouse.life = life
    assert publish(kit, wheel(tmp_path, "1"), wheel(tmp_path, "2"), *warehouse.options) == ["uploaded"] * 2
    assert warehouse.uploads == [f"__token__:tiger-{number}" for number in tokens]


def test_refusals_are_explained_and_what_got_through_is_reported(kit, tmp_path, warehouse):
    wheels, warehouse.plan = (wheel(tmp_path, "1"), wheel(tmp_path, "2")), [503, 200, 400]
    done = kit("wheel", "publish", "--json", *wheels, *warehouse.options, status=1)
    report = json.loads(done.stdout)
    assert ([item["path"] for item in report["wheels"]], "tiger" in done.stdout) == ([str(wheels[0])], False)
    assert "status 400" in report["error"]["message"]
    warehouse.pages = 403
    assert "not known what the index has" in publish(kit, *wheels, *warehouse.options, status=1)
    warehouse.life, warehouse.pages = 0, 404
    assert "invalid-publisher" in publish(kit, *wheels, *warehouse.options, status=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--repository-url="], "is empty"),
        (["--s3=s3://wheels", "--channel=a", "--endpoint-url=http://me:tiger@127.0.0.1:9"], "holds a login"),
        (["--repository-url=http://me:tiger@127.0.0.1:9"], "holds a login"),
        (["--repository-url=http://127.0.0.1:9", "--token-env=UNSET"], "UNSET is not set"),
        (["--repository-url=http://127.0.0.1:9", "--token-env=PATH", "--trusted"], "no token of yours"),
        (["--repository-url=http://127.0.0.1:99999"], "no valid host or port"),
        (["--repository-url=http://127.0.0.1:9", "--channel=test"], "do not go together"),
        (["--s3=s3://wheels", "--endpoint-url=http://127.0.0.1:9", "--channel=../a"], "needs a channel"),
    ],
)
def test_bad_destinations(kit, options, cause):
    assert cause in publish(kit, "missing.whl", *options, status=2)


def test_a_missing_aws_profile_is_named(kit):
    kit.env |= {"AWS_PROFILE": "nope", "AWS_EC2_METADATA_DISABLED": "true"}
    there = ("--s3=s3://wheels", "--channel=a", "--endpoint-url=http://127.0.0.1:9")
    assert "(nope) could not be found" in publish(kit, "missing.whl", *there, status=2)


@pytest.mark.parametrize(("hops", "cause"), [(3, "another file of this name"), (50, "it is not known")])
def test_a_taken_name_is_found_behind_redirects(kit, tmp_path, hops, cause):
    path = wheel(tmp_path, "1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(301 if self.path.count("on/") < hops else 200)
            self.send_header("Location", "on/")
            self.end_headers()
            self.wfile.write(f'<a href="{path.name}#sha256={"0" * 64}">{path.name}</a>'.encode())

    with serving(Handler) as url:
        assert cause in publish(kit, path, f"--repository-url={url}", status=1)


def test_a_link_without_a_hash_is_followed_from_the_page_that_has_it(kit, tmp_path):
    path = wheel(tmp_path, "1")
    files = {
        "/moved/": f'<a href="{path.name}">{path.name}</a>'.encode(),
        f"/moved/{path.name}": path.read_bytes(),
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in files else 301)
            self.send_header("Location", "/moved/")
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

    with serving(Handler) as url:
        assert publish(kit, path, f"--repository-url={url}") == ["present"]


def test_an_upload_that_the_index_does_not_show_is_reported(kit, tmp_path, warehouse):
    command = ("wheel", "publish", "--json", wheel(tmp_path, "1"), *warehouse.options)
    (warning,) = json.loads(kit(*command).stdout)["warnings"]
    assert "does not list my_demo-1" in warning
    assert "does not show all" in json.loads(kit(*command, "--strict", status=1).stdout)["error"]["message"]


def test_a_bucket_with_jobs_side_by_side_a_repeat_and_an_install(kit, tmp_path, minio):
    url, client = minio
    there = ("--s3=s3://wheels/whl/", "--channel=nightly", f"--endpoint-url={url}")
    wheels = [wheel(tmp_path, f"{number}.0+cu126") for number in (1, 2, 3)]
    wheels.append(wheel(tmp_path, "4.0+cu126", "", "Requires-Python: >=4"))
    assert publish(kit, *wheels, *there, "--dry-run") == ["planned"] * 4
    assert client.list_objects_v2(Bucket="wheels")["KeyCount"] == 0
    # As from a run that was cut off before it wrote the pages.
    client.put_object(Bucket="wheels", Key=f"whl/nightly/cu126/{wheels[0].name}", Body=wheels[0].read_bytes())
    jobs = [kit.start("wheel", "publish", path, *there) for path in wheels[1:]]
    assert [job.wait() for job in jobs] == [0, 0, 0], [job.stderr.read() for job in jobs]
    assert installed(tmp_path, f"--index-url={url}/wheels/whl/nightly/cu126") == {"'3.0+cu126'"}
    assert installed(tmp_path, "--no-index", f"--find-links={url}/wheels/whl/nightly/cu126/wheels.html") == {
        "'3.0+cu126'"
    }

    large = wheel(tmp_path, "5.0", repr(os.urandom(9 << 20).hex()))
    assert publish(kit, *wheels, large, *there) == ["present"] * 4 + ["uploaded"]
    assert len(installed(tmp_path, f"--index-url={url}/wheels/whl/nightly/cpu").pop()) > 18 << 20
    assert "another file of this name" in publish(
        kit, wheel(tmp_path / "other", "2.0+cu126", "b"), *there, status=1
    )
    assert "its version says cu126" in publish(kit, wheels[0], *there, "--cuda=13.0", status=2)
    kit.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
    assert "SignatureDoesNotMatch" in publish(kit, large, *there, status=1)


@pytest.fixture
def here(kit, monkeypatch):
    """Publishing in this process, where waits can be shortened. Pauses are only recorded."""
    pauses = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=pauses.append))

    def destination(options):
        for name, value in kit.env.items():
            monkeypatch.setenv(name, value)
        if isinstance(options, BucketOptions):
            return Bucket(options, load_settings())
        return index.Index(options, load_settings(), print)

    def send(path, options):
        uploads = [publishing.describe(path, False)]
        return [
            status for _, status in publishing.publish(uploads, destination(options), False, print, print)
        ]

    return SimpleNamespace(destination=destination, send=send, pauses=pauses)


def test_a_busy_index_is_given_time_and_then_named(here, tmp_path, warehouse):
    path, there = wheel(tmp_path, "1"), index.IndexOptions(repository_url=warehouse.url, trusted=True)
    warehouse.plan = [502, 429]
    assert (here.send(path, there), here.pauses, len(warehouse.uploads)) == (["uploaded"], [1, 7], 3)
    for trouble, words in (
        ({"plan": [503] * 4}, "status 503.*run it again"),
        ({"plan": [413]}, "status 413.*make it smaller"),
        ({"plan": [403]}, "status 403.*trusted publisher"),
        ({"identities": 0}, "invalid-reuse-token.*start the job again"),
        ({"minting": 503}, "mint-token answers with status 503.*run it again"),
        ({"pages": 502}, "status 502.*run it again"),
    ):
        vars(warehouse).update(trouble)
        with pytest.raises(KitError) as caught:
            here.send(path, there)
        assert re.search(words, f"{caught.value.message} {caught.value.hint}")


def test_a_stalled_server_is_given_up_at_once_and_named(here, kit, tmp_path, warehouse, monkeypatch):
    path, warehouse.plan = wheel(tmp_path, "1"), ["stall"]
    monkeypatch.setattr(index, "_VERDICT_SECONDS", 0.2)
    with pytest.raises(KitError, match="legacy/ does not answer in time"):
        here.send(path, index.IndexOptions(repository_url=warehouse.url, trusted=True))
    monkeypatch.setenv("GPU_RUNNER_STALL_TIMEOUT", "0.05s")
    kit.env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_MAX_ATTEMPTS": "1"}
    kit.env["AWS_EC2_METADATA_DISABLED"] = "true"
    with dead_server() as url:
        there = index.IndexOptions(repository_url=url, trusted=True)
        with pytest.raises(KitError, match="does not answer in time"):
            here.send(path, there)
        with pytest.raises(KitError, match="audience does not answer in time"):
            here.destination(there).send(publishing.describe(path, False))
        with pytest.raises(KitError, match="timeout"):
            here.send(path, BucketOptions("s3://wheels", "test", endpoint_url=url))
    assert here.pauses == []


def test_an_upload_that_is_cut_is_repeated_and_an_index_that_has_died_is_named(here, tmp_path, pypiserver):
    path = wheel(tmp_path, "1", repr(os.urandom(1 << 16).hex()))
    with relay(pypiserver) as wire:
        there = index.IndexOptions(repository_url=wire.url, token_env="INDEX_TOKEN")
        wire.bytes_left = 1 << 15
        assert (here.send(path, there), here.pauses) == (["uploaded"], [1])
    assert (tmp_path / "packages" / path.name).read_bytes() == path.read_bytes()
    with dead_server(listening=False) as url, pytest.raises(KitError, match="refuses the connection"):
        here.destination(there._replace(repository_url=url)).send(publishing.describe(path, False))


@pytest.mark.parametrize("kind", ["pypiserver", "minio"])
def test_runs_killed_at_random_leave_only_whole_files_and_two_at_once_complete_them(
    kit, tmp_path, request, kind
):
    sizes = {"1.0": 1 << 16, "2.0": 9 << 20 if kind == "minio" else 1 << 16}  # S3 gets that one in parts
    wheels = [
        make_wheel(tmp_path, {"data": os.urandom(size)}, "demo", version) for version, size in sizes.items()
    ]
    server = request.getfixturevalue(kind)
    with relay(url := server[0] if kind == "minio" else server) as wire:
        if kind == "minio":
            there = ("--s3=s3://wheels", "--channel=test", f"--endpoint-url={wire.url}")
            page = f"{url}/wheels/test/cpu/demo/"
        else:
            there, page = (f"--repository-url={wire.url}", "--token-env=INDEX_TOKEN"), f"{url}/simple/demo/"

        def listed():
            links = read_links(requests.get(page).text)
            for name, link in links.items():
                content = (tmp_path / name).read_bytes()
                assert link["href"].endswith(hashlib.sha256(content).hexdigest())
                assert requests.get(urljoin(page, link["href"])).content == content
            return list(links)

        # In the first file, in the second, and for a bucket among its pages, which take about 20 kB more.
        first, second = sizes.values()
        for low, high in [(0, first), (first, first + second), (second, second + 20_000)][
            : 2 + (kind == "minio")
        ]:
            wire.bytes_left = random.randrange(low, high)
            print("killed after", wire.bytes_left, "bytes")
            run = kit.start("wheel", "publish", *wheels, *there)
            wire.then = run.kill
            assert run.wait() in (0, -9), run.stderr.read()
            listed()
        wire.bytes_left = None
        runs = [kit.start("wheel", "publish", *wheels, *there) for _ in range(2)]
        assert [run.wait() for run in runs] == [0, 0], [run.stderr.read() for run in runs]
        assert listed() == [path.name for path in wheels]


@pytest.mark.parametrize("size", [1, 9 << 20], ids=["whole", "in parts"])
def test_a_name_that_is_taken_while_a_file_is_on_its_way_to_a_bucket_is_kept(here, tmp_path, minio, size):
    url, client = minio
    path = make_wheel(tmp_path, {"data": os.urandom(size)}, "demo", "1.0")
    bucket, key = (
        here.destination(BucketOptions("s3://wheels", "test", endpoint_url=url)),
        f"test/cpu/{path.name}",
    )

    def overtake(**_):
        client.put_object(Bucket="wheels", Key=key, Body=b"theirs")

    for call in ("PutObject", "CompleteMultipartUpload"):
        bucket._s3.meta.events.register(f"before-send.s3.{call}", overtake)
    with pytest.raises(KitError, match="another file of this name"):
        bucket.send(publishing.describe(path, False))
    assert client.get_object(Bucket="wheels", Key=key)["Body"].read() == b"theirs"


def test_a_store_that_knows_no_conditions_gets_the_file_without_one(here, kit, tmp_path):
    stored = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self, status, content):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            self.answer(200, b"<ListBucketResult></ListBucketResult>")

        def do_PUT(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "If-None-Match" in self.headers:
                return self.answer(501, b"<Error><Code>NotImplemented</Code></Error>")
            stored.append(body)
            return self.answer(200, b"")

    kit.env |= {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_EC2_METADATA_DISABLED": "true"}
    with serving(Handler) as url:
        bucket = here.destination(BucketOptions("s3://wheels", "test", endpoint_url=url))
        assert bucket.send(publishing.describe(path := wheel(tmp_path, "1"), False))
    assert stored == [path.read_bytes()]

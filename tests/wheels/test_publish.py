import base64
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import jwt
import pytest
from uv import find_uv_bin

from tests.support.servers import serving
from tests.support.wheels import core, make_wheel, rewritten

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
    assert "status 401" in publish(kit, one, there[0], status=1)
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
    seen = SimpleNamespace(identities=0, minted=[], uploads=[], life=900, plan=[], pages=404)

    class Handler(BaseHTTPRequestHandler):
        def answer(self, status, content):
            self.send_response(status)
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
            if body in seen.minted or not seen.life:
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
        seen.options = (f"--repository-url={url}/legacy/", "--trusted")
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
        (["--repository-url=http://127.0.0.1:9", "--channel=test"], "do not go together"),
        (["--s3=s3://wheels", "--endpoint-url=http://127.0.0.1:9", "--channel=../a"], "needs a channel"),
    ],
)
def test_bad_destinations(kit, options, cause):
    assert cause in publish(kit, "missing.whl", *options, status=2)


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

"""The image for container jobs and test hosts, made from Debian's packages so that no registry is needed."""

import fcntl
import hashlib
import subprocess
import tempfile
from pathlib import Path

from tests.support.kit import CACHE

RECIPE = ["--variant=minbase", "--include=systemd,systemd-sysv,dbus,git,procps,ca-certificates", "bookworm"]


def docker(*arguments, check=True):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip()


def debian_image():
    tag = "gpu-runner-test:" + hashlib.sha256(" ".join(RECIPE).encode()).hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "image.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not docker("images", "--quiet", tag):
            with tempfile.TemporaryDirectory() as folder:
                archive = Path(folder, "root.tar")
                subprocess.run(["mmdebstrap", "--quiet", *RECIPE, archive], check=True)
                docker("import", archive, tag)
    return tag


def make_device_nodes(folder, image, minors):
    """GPU nodes with no driver behind them: ENXIO where the cgroup allows one, EPERM where it does not."""
    folder.mkdir()
    nodes = {f"nvidia{minor}": minor for minor in minors} | {"nvidiactl": 255}
    script = "; ".join(f"mknod -m 666 /made/{name} c 195 {minor}" for name, minor in nodes.items())
    docker("run", "--rm", "--network=none", f"--volume={folder}:/made", image, "sh", "-ec", script)

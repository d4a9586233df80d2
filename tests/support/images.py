"""The image for container jobs and test hosts, made from Debian's packages so that no registry is needed."""

import fcntl
import hashlib
import subprocess
import tempfile
from pathlib import Path

from tests.support.kit import CACHE

_SYSTEM = "systemd,systemd-sysv,dbus,ca-certificates,procps"
_SERVER = f"{_SYSTEM},python3,sudo,openssh-server"
PACKAGES = {
    "jobs": f"{_SYSTEM},git",
    "server": _SERVER,
    "server with a kernel": f"{_SERVER},udev,initramfs-tools,linux-image-cloud-amd64",
}


def docker(*arguments, check=True):
    done = subprocess.run(["docker", *map(str, arguments)], capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout.strip()


def debian_image(kind="jobs", suite="bookworm"):
    recipe = ["--variant=minbase", f"--include={PACKAGES[kind]}", suite]
    tag = "gpu-runner-test:" + hashlib.sha256(" ".join(recipe).encode()).hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{tag}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not docker("images", "--quiet", tag):
            with tempfile.TemporaryDirectory() as folder:
                archive = Path(folder, "root.tar")
                subprocess.run(["mmdebstrap", "--quiet", *recipe, archive], check=True)
                docker("import", archive, tag)
    return tag


def make_device_nodes(folder, image, minors):
    """GPU nodes with no driver behind them: ENXIO where the cgroup allows one, EPERM where it does not."""
    folder.mkdir()
    nodes = {f"nvidia{minor}": minor for minor in minors} | {"nvidiactl": 255}
    script = "; ".join(f"mknod -m 666 /made/{name} c 195 {minor}" for name, minor in nodes.items())
    docker("run", "--rm", "--network=none", f"--volume={folder}:/made", image, "sh", "-ec", script)

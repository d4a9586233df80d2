import subprocess

import pytest

from tests.doubles.gpus import StandInGpus
from tests.support.hosts import boot
from tests.support.images import docker


class Host:
    def __init__(self, container, gpus):
        self.container = container
        self.gpus = gpus

    def __call__(self, script, user="root", status=0):
        command = ["docker", "exec", f"--user={user}", "--workdir=/tmp", self.container, "bash", "-c", script]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        assert status is None or done.returncode == status, done.stdout
        return done.stdout


@pytest.fixture
def host(image, agent_folder, nvml_library, tmp_path):
    """Debian under systemd, with two stand-in GPUs, the self-contained agent, and users alice and bob."""
    for folder in (tmp_path, nvml_library):
        folder.chmod(0o755)
    gpus = StandInGpus(tmp_path / "gpus.txt", nvml_library, 2)
    mounts = {agent_folder: "/opt/agent", nvml_library: "/opt/nvml", tmp_path: "/opt/gpus"}
    volumes = [f"--volume={source}:{target}:ro" for source, target in mounts.items()]
    variables = ["--env=LD_LIBRARY_PATH=/opt/nvml", "--env=STAND_IN_NVML=/opt/gpus/gpus.txt"]
    container = boot(image, "--network=none", *volumes, *variables)
    try:
        host = Host(container, gpus)
        host("""
            set -e
            ln -s /opt/agent/gpu-runner /usr/local/bin
            useradd -m alice; useradd -m bob
            for minor in 0 1; do mknod -m 666 /dev/nvidia$minor c 195 $minor; done
            mknod -m 666 /dev/nvidiactl c 195 255
        """)
        yield host
    finally:
        docker("rm", "--force", container)

"""The request that reaches an engine with CDI or NVIDIA's runtime, neither of which works without a GPU."""

import tempfile
from pathlib import Path

import pytest

from runner_agent.containers.gpu_access import choose_route
from tests.doubles.engine import recording_engine
from tests.doubles.gpus import uuid

CDI = {"DiscoveredDevices": [{"Source": "cdi", "ID": f"nvidia.com/gpu={uuid(n)}"} for n in range(2)]}
RUNTIME = {"Runtimes": {"nvidia": {}, "runc": {}}}


@pytest.fixture
def request_to(kit, with_gpus, agent_folder):
    with_gpus(2)
    (kit.root / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        (kit.root / "dev" / name).symlink_to("/dev/null")

    def request_to(info, gpus):
        with tempfile.TemporaryDirectory() as folder, recording_engine(Path(folder, "s"), info) as created:
            env = {"DOCKER_HOST": f"unix://{folder}/s"}
            kit("exec", "--gpus", gpus, "--image", "cuda", "--", "true", env=env, status=3)
        (request,) = created
        devices = [device["PathInContainer"] for device in request["HostConfig"]["Devices"]]
        return request["HostConfig"]["DeviceRequests"], devices, request["Env"]

    return request_to


def test_cdi_comes_first(request_to):
    requests, devices, env = request_to(CDI | RUNTIME, 1)
    assert (requests, devices) == ([{"Driver": "cdi", "DeviceIDs": [f"nvidia.com/gpu={uuid(0)}"]}], [])
    assert "NVIDIA_VISIBLE_DEVICES=void" in env


def test_the_runtime_gets_uuids_and_the_nodes_by_minor_number(request_to):
    requests, devices, env = request_to(RUNTIME, 1)
    assert requests == [{"Driver": "nvidia", "DeviceIDs": [uuid(0)], "Capabilities": [["gpu"]]}]
    assert devices == ["/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"]
    assert f"NVIDIA_VISIBLE_DEVICES={uuid(0)}" in env


def test_a_job_without_gpus_overrides_the_images_wish_for_all(request_to):
    requests, devices, env = request_to(CDI | RUNTIME, 0)
    assert (requests, devices) == ([], [])
    assert "NVIDIA_VISIBLE_DEVICES=void" in env


def test_cdi_is_used_only_for_gpus_that_its_files_name(tmp_path):
    (tmp_path / "nvidia.yaml").write_text(f"kind: nvidia.com/gpu\ndevices: [{{name: {uuid(0)}}}]")
    info = {"CDISpecDirs": [str(tmp_path), "/missing"]} | RUNTIME
    assert choose_route(info, [uuid(0)]) == "cdi"
    assert choose_route(info, [uuid(0), uuid(1)]) == "runtime"


@pytest.mark.parametrize(
    ("address", "cause"), [("unix:///missing.sock", "cannot be reached"), ("ssh://x", "own Docker")]
)
def test_no_engine_is_the_machines_fault(kit, address, cause):
    assert cause in kit("exec", "--image", "x", "--", "true", env={"DOCKER_HOST": address}, status=3).stderr

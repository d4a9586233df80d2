"""On real hardware: `scripts/test gpu`."""

import json
import subprocess
import sys

import pytest

from tests.support.kit import GPU_RUNNER, REPOSITORY

pytestmark = pytest.mark.gpu

# Takes 1 GiB through the driver's own API, and prints how many GPUs CUDA sees.
ALLOCATE = """
import ctypes, time
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(0)
if cuda.cuInit(0) == 0:
    cuda.cuDeviceGetCount(ctypes.byref(count))
    context, memory = ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1 << 30)) == 0
    time.sleep(1)
print("sees", count.value)
"""


@pytest.fixture
def real(kit):
    listed = subprocess.run([GPU_RUNNER, "gpus", "--json"], capture_output=True, check=True)
    if not json.loads(listed.stdout)["gpus"]:
        pytest.skip("this machine has no NVIDIA GPU")
    del kit.env["GPU_RUNNER_DEVICE_DIR"], kit.env["GPU_RUNNER_HANDBACK_TIMEOUT"]
    return kit


def test_cuda_sees_just_the_lease_and_the_gpu_is_handed_back(real):
    real.write(ALLOCATE, "allocate.py")
    job = f"script: {sys.executable} allocate.py"
    jobs = real.run(f"jobs:\n  one:\n    gpus: 1\n    {job}\n  none:\n    {job}\n")
    assert "sees 1" in jobs["one"]["text"]
    assert "sees 0" in jobs["none"]["text"]
    assert jobs["one"]["peak_gpu_memory_bytes"] >= 1 << 30
    assert jobs["one"]["annotations"] == []
    assert {gpu["state"] for gpu in real.gpus()} == {"free"}


def test_the_examples_kernel_runs(real):
    real("run", REPOSITORY / "examples" / "cuda-release" / "gpu-runner.yml")
    assert "results are right" in (real.out / "logs" / "smoke.log").read_text()

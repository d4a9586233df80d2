"""Runs against the installed wheel. A job that holds a GPU must run the kernel on it."""

import os
import sys
from importlib.metadata import version

import cuda_saxpy

if "+" in version("cuda-saxpy"):
    sys.exit("the wheel still has a local version")
print(f"cuda-saxpy {version('cuda-saxpy')} loads, built with CUDA {cuda_saxpy.cuda_version()}")

if os.environ.get("GPU_RUNNER_GPUS"):
    # Small whole numbers are exact in float32, so the results must be equal.
    x = [float(i % 1000) for i in range(1_000_003)]
    y = [float(i % 7) for i in range(len(x))]
    if cuda_saxpy.saxpy(3.0, x, y) != [3.0 * a + b for a, b in zip(x, y, strict=True)]:
        sys.exit("the kernel's result is wrong")
    print(f"::notice title=Smoke test::the kernel ran on the GPU, and all {len(x):,} results are right")
else:
    print("::warning title=Smoke test::the kernel did not run, because this job has no GPU")

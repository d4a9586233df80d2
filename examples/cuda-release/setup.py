"""Compiles the kernel with the nvcc under CUDA_HOME, or else with the one from PyPI."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

GENERATIONS = (75, 80, 90, 100, 120)  # from Turing on
INSTALLED_NVCC = Path(os.environ.get("CUDA_HOME") or os.devnull, "bin", "nvcc")


def local_version() -> str:
    if not INSTALLED_NVCC.exists():
        return "cu130"
    described = subprocess.check_output([INSTALLED_NVCC, "--version"], text=True)
    return "cu{}{}".format(*re.search(r"release (\d+)\.(\d+)", described).groups())


class BuildWithNvcc(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, extension: Extension) -> None:
        nvcc = INSTALLED_NVCC
        if not nvcc.exists():
            nvcc = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0], "bin", "nvcc")
        known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
        targets = [arch for arch in GENERATIONS if f"sm_{arch}" in known]
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # With the static runtime, the library loads on a machine that has no driver.
        options = ["-O2", "--shared", "-Xcompiler=-fPIC", "--cudart=static", f"-L{nvcc.parents[1] / 'lib'}"]
        # Machine code for each generation, and PTX for the ones to come.
        options += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in targets]
        options += [f"-gencode=arch=compute_{targets[-1]},code=compute_{targets[-1]}"]
        subprocess.run([nvcc, *options, *extension.sources, "-o", library], check=True)


class WheelForAnyPython(bdist_wheel):
    """The library is loaded through ctypes, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=f"1.0.0+{local_version()}",
    setup_requires=[] if INSTALLED_NVCC.exists() else ["cuda-toolkit[nvcc,cudart,cccl]==13.0.*"],
    ext_modules=[Extension("cuda_saxpy.libsaxpy", ["saxpy.cu"])],
    cmdclass={"build_ext": BuildWithNvcc, "bdist_wheel": WheelForAnyPython},
)

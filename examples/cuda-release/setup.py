"""Compiles the kernel with the nvcc that the build requirements bring."""

import importlib.util
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Machine code for each generation from Turing on, and PTX for the ones to come.
TARGETS = [f"arch=compute_{arch},code=sm_{arch}" for arch in (75, 80, 90, 100, 120)]
TARGETS.append("arch=compute_120,code=compute_120")


class BuildWithNvcc(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, extension: Extension) -> None:
        cuda = Path(importlib.util.find_spec("nvidia.cu13").submodule_search_locations[0])
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        # With the static runtime, the library loads on a machine that has no driver.
        options = ["-O2", "--shared", "-Xcompiler=-fPIC", "--cudart=static", f"-L{cuda / 'lib'}"]
        options += [f"-gencode={target}" for target in TARGETS]
        subprocess.run([cuda / "bin" / "nvcc", *options, *extension.sources, "-o", library], check=True)


class WheelForAnyPython(bdist_wheel):
    """The library is loaded through ctypes, so it depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("cuda_saxpy.libsaxpy", ["saxpy.cu"])],
    cmdclass={"build_ext": BuildWithNvcc, "bdist_wheel": WheelForAnyPython},
)

import os
from importlib.metadata import version

from setuptools import Extension, setup

setup(
    name="torchdemo",
    version=os.environ["BUILD_VERSION"],
    packages=["torchdemo"],
    ext_modules=[Extension("torchdemo.kernels", ["torchdemo/kernels.c"])],
    install_requires=[f"torch=={version('torch').partition('+')[0]}"],
)

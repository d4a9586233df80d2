"""A wheel's file name, and the folders inside it that repeat part of that."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from runner_agent.errors import InputError

_FILE_NAME = re.compile(r"([\w.]+)-([\w.+!]+)(?:-([0-9][\w.]*))?-([\w.]+)-([\w.]+)-([\w.]+)\.whl", re.ASCII)


class WheelName(NamedTuple):
    project: str
    version: Version
    build: str | None
    python: str
    abi: str
    platform: str

    @property
    def stem(self) -> str:
        """What the dist-info and data folders are named after."""
        return f"{canonicalize_name(self.project).replace('-', '_')}-{self.version}"

    @property
    def file_name(self) -> str:
        return "-".join(filter(None, [self.stem, self.build, self.python, self.abi, self.platform])) + ".whl"

    def tags(self) -> list[str]:
        sets = (part.split(".") for part in (self.python, self.abi, self.platform))
        return ["-".join(tag) for tag in itertools.product(*sets)]


def parse_wheel_name(path: Path) -> WheelName:
    # Download tools keep the %2B of a URL.
    if (match := _FILE_NAME.fullmatch(unquote(path.name))) is None:
        raise InputError(
            "this is not the name of a wheel", "name it NAME-VERSION-PYTHON-ABI-PLATFORM.whl", path
        )
    project, version, build, python, abi, platform = match.groups()
    return WheelName(project, parse_version(version, path), build, python, abi, platform)


def parse_version(text: str, where: object) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise InputError(
            f'"{text}" is not a valid version', "write 1.2.0, 2.0.dev20260101 or 1.2+cu126", where
        ) from None


def check_project_name(text: str, where: object) -> str:
    try:
        canonicalize_name(text, validate=True)
    except InvalidName:
        hint = "use letters, digits and . - _, with a letter or digit at each end"
        raise InputError(f'"{text}" is not a valid project name', hint, where) from None
    return text

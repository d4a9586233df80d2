"""Which of the packages that a role wants a host lacks."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any


def missing_packages(wanted: Iterable[str], installed: Mapping[str, str]) -> list[str]:
    """`wanted` holds NAME, or NAME=VERSION with * as a wildcard."""
    missing = []
    for entry in dict.fromkeys(wanted):
        name, _, version = entry.partition("=")
        if name not in installed or not fnmatchcase(installed[name].rpartition(":")[2], version or "*"):
            missing.append(entry)
    return missing


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"missing_packages": missing_packages}

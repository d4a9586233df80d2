"""Which of the packages that a role wants a host lacks."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any


def missing_packages(wanted: Iterable[str], installed: Mapping[str, str]) -> list[str]:
    """`wanted` holds NAME, or NAME=VERSION with * as a wildcard."""
    missing = []
    for entry in dict.fromkeys(wanted):
        name, _, version = entry.partition("=")
        # rpm holds several versions of a kernel's packages at once.
        present = (one.rpartition(":")[2] for one in installed.get(name, "").split())
        if not any(fnmatchcase(one, version or "*") for one in present):
            missing.append(entry)
    return missing


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"missing_packages": missing_packages}

"""Finding the controller's files that an inventory names."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def controller_file(name: str, folders: Iterable[str | None]) -> str:
    """The file in the first of `folders` that has it, or nothing."""
    candidates = (Path(folder, Path(name).expanduser()) for folder in folders if folder)
    return next((str(path.absolute()) for path in candidates if path.is_file()), "")


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"controller_file": controller_file}

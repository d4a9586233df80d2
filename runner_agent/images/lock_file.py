"""The file that fixes the versions of an image's packages."""

import json
import re
from pathlib import Path
from typing import Any

from runner_agent.config.document import read_text
from runner_agent.config.limits import MAX_LOCK_BYTES
from runner_agent.config.nodes import Location
from runner_agent.errors import InputError
from runner_agent.files import atomic_write
from runner_agent.images.recipe import Packages, Recipe

FORMAT = 1
_CONDA_FILE = r"[\w-]+/[\w.!+=-]+#sha256:[0-9a-f]{64}"
_LOCKED = {
    "base": r"\w[\w.:/@-]*",
    "toolchain": _CONDA_FILE,
    "apt": r"[a-z0-9][\w.:+~=-]*",
    "tools": _CONDA_FILE,
    "pip": r"\w[ -~]*",
}
_HINT = "restore it from version control, or delete it and run `gpu-runner image lock`"


def stored_parts(path: Path, recipe: Recipe) -> dict[str, Packages] | None:
    """The locked parts that still fit the recipe. None if the image has no lock."""
    if (entry := _read(path).get(_key(recipe))) is None:
        return None
    fitting = {}
    try:
        for name, part in recipe.parts.items():
            stored = entry.get(name, {"wanted": [], "glibc": part.glibc, "locked": []})
            if not all(re.fullmatch(_LOCKED[name], text, re.ASCII) for text in stored["locked"]):
                raise ValueError
            if (tuple(stored["wanted"]), stored["glibc"]) == (part.wanted, part.glibc):
                fitting[name] = part._replace(locked=tuple(stored["locked"]))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"the entry for {_key(recipe)} is damaged", _HINT, path) from None
    return fitting


def with_lock(recipe: Recipe, path: Path) -> Recipe:
    if (parts := stored_parts(path, recipe)) is None:
        return recipe
    if stale := [name for name in recipe.parts if name not in parts]:
        name = recipe.image.name
        cause = f'image "{name}" has changed since it was locked, in: {", ".join(stale)}'
        raise InputError(cause, f"run `gpu-runner image lock {name}`", path)
    return recipe._replace(parts=parts)


def store(path: Path, recipe: Recipe) -> None:
    entry = {name: part._asdict() for name, part in recipe.parts.items() if part.wanted}
    images = dict(sorted((_read(path) | {_key(recipe): entry}).items()))
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT, "images": images}, indent=1).encode() + b"\n")


def _key(recipe: Recipe) -> str:
    return f"{recipe.image.name}/{recipe.image.architecture}"


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, MAX_LOCK_BYTES))
        if content["format"] != FORMAT:
            raise InputError(f"its format is {content['format']}, not {FORMAT}", "upgrade gpu-runner", path)
        return dict(content["images"])
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg}", _HINT, Location(str(path), error.lineno)) from None
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError("this is not a lock of images", _HINT, path) from None

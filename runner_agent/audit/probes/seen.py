"""What probes share: where they note things, and how they ask programs."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner_agent import process
from runner_agent.audit.redaction import scrub
from runner_agent.config.settings import DEFAULT_PATH
from runner_agent.errors import KitError, explain


@dataclass
class Seen:
    facts: dict[str, str] = field(default_factory=dict)
    readings: dict[str, Any] = field(default_factory=dict)
    unobserved: dict[str, str] = field(default_factory=dict)

    def note(self, key: str, value: object) -> None:
        """What is not there has no fact."""
        if value:
            self.facts[key] = str(value)

    @contextmanager
    def trying(self, *names: str) -> Iterator[None]:
        """A failure costs only these groups, checks or facts."""
        try:
            yield
        except PermissionError as error:
            self.unobserved |= dict.fromkeys(names, f"only root can read {error.filename}")
        except (KitError, OSError) as error:
            self.unobserved |= dict.fromkeys(names, scrub(explain(error).message))


def ask(*argv: str, search_path: str = DEFAULT_PATH) -> str | None:
    """What a program prints; None if it is not installed. It stays in the probe's process group."""
    if not (program := shutil.which(argv[0], path=search_path)):
        return None
    child = process.spawn(
        [program, *argv[1:]],
        env={**os.environ, "LC_ALL": "C", "PATH": search_path},
        cwd="/",
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    printed, complaint = (text.decode(errors="replace").strip() for text in child.communicate())
    if child.returncode:
        raise KitError(f"{argv[0]} {process.describe_exit(child.returncode)}: {complaint[-200:]}")
    return printed


def load_object(path: Path) -> dict[str, Any]:
    """A missing or empty file is an empty object."""
    try:
        content = json.loads(path.read_bytes().strip() or "{}")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise KitError("it does not hold a JSON object", where=path)
    return content


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def unit_properties(units: list[str], *names: str) -> dict[str, dict[str, list[str]]]:
    """In one call. A property may have several values."""
    found: dict[str, dict[str, list[str]]] = {unit: {} for unit in units}
    printed = ask("systemctl", "show", f"--property=Id,{','.join(names)}", "--", *units) if units else ""
    for unit, block in zip(units, (printed or "").split("\n\n"), strict=False):
        for name, _, value in (line.partition("=") for line in block.splitlines()):
            found[unit].setdefault(name, []).append(value)
    return found

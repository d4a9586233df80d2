"""What the modules keep on a host, and the JSON files of others that they edit."""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

STATE = Path("/var/lib/gpu-runner")
_TURN = "/run/gpu-runner-provision.lock"


def in_turn(module: AnsibleModule, work: Callable[[AnsibleModule], None]) -> None:
    """One module at a time changes the host: another run may be at work, or the last step of a killed one."""
    try:
        with open(os.devnull if module.check_mode else _TURN, "a", opener=_for_root_alone) as turn:
            if not module.check_mode:
                fcntl.flock(turn, fcntl.LOCK_EX)
            work(module)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        module.fail_json(msg=f"{error}." + " Free some space on the host, and run again." * is_full)


def _for_root_alone(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Stamp:
    """A hash of what was last applied under a name."""

    def __init__(self, name: str, applied: object) -> None:
        self._path = STATE / "applied" / name
        digest = hashlib.sha256(json.dumps(applied, sort_keys=True).encode()).hexdigest()
        self._text = json.dumps({"format": 1, "sha256": digest}) + "\n"

    def holds(self) -> bool:
        return self._path.exists() and self._path.read_text() == self._text

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def set(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(self._text)


def load_object(module: AnsibleModule, path: Path) -> dict[str, Any]:
    """A missing or empty file is an empty object."""
    hint = "Correct it or remove it; it was not changed."
    try:
        content = json.loads(path.read_bytes().strip() or "{}") if path.exists() else {}
    except ValueError as error:
        module.fail_json(msg=f"{path} is not valid JSON ({error}). {hint}")
    if not isinstance(content, dict):
        module.fail_json(msg=f"{path} does not hold a JSON object. {hint}")
    return dict(content)


def store_object(path: Path, content: dict[str, Any], mode: int, folder_mode: int = 0o755) -> None:
    store_text(path, json.dumps(content, indent=2) + "\n", mode, folder_mode)


def store_text(path: Path, text: str, mode: int, folder_mode: int) -> None:
    path.parent.mkdir(mode=folder_mode, exist_ok=True)
    descriptor, scratch = tempfile.mkstemp(dir=path.parent, prefix=".gpu-runner-")
    try:
        with open(descriptor, "w") as file:
            file.write(text)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        os.replace(scratch, path)
    finally:
        Path(scratch).unlink(missing_ok=True)


def run_or_fail(module: AnsibleModule, *argv: object) -> str:
    return outputs_or_fail(module, *argv)[0]


def outputs_or_fail(module: AnsibleModule, *argv: object) -> tuple[str, str]:
    words = [str(word) for word in argv]
    status, out, err = module.run_command(words, expand_user_and_vars=False)
    if status:
        last_lines = " ".join((err.strip() or out.strip()).splitlines()[-6:])
        module.fail_json(msg=f"{' '.join(words)[:200]} exited with status {status}: {last_lines}")
    return str(out), str(err)


def drain_slots(module: AnsibleModule) -> None:
    """Wait for the running jobs. The role ci_runner offers the slots again."""
    if (STATE / "slots/layout.json").exists():
        run_or_fail(module, "/opt/gpu-runner/current/gpu-runner", "drain", "--pause")

"""Folders that are built once, however many jobs want them at the same time."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from runner_agent.files import try_lock, unlock_and_close
from runner_agent.process import Stop


def build_once(folder: Path, build: Callable[[], None], stop: Stop) -> Path:
    """Build in place, because conda packages record their path. A mark says that the build was whole."""
    complete = folder / ".complete"
    if complete.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder.with_name(f".{folder.name}.lock"), os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        while not try_lock(lock):
            stop.sleep(0.1)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            try:
                build()
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            complete.touch()
    finally:
        unlock_and_close(lock)
    return folder

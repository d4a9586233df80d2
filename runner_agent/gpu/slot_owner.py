"""A runner slot as the holder of a lease. Its job may outlive its supervisor, and with that the lock."""

import re
from pathlib import Path


def slot_owner_id(number: int) -> str:
    return f"slot{number}"


def slot_is_at_work(owner_id: str) -> bool:
    """Whether it is a slot's id, and any process is in that slot's slice."""
    if not (match := re.fullmatch(r"slot([0-9]+)", str(owner_id))):
        return False
    try:
        events = Path(f"/sys/fs/cgroup/gpurunner.slice/gpurunner-{match[1]}.slice/cgroup.events").read_text()
    except OSError:
        return False
    return "populated 1" in events

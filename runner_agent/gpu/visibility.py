"""`CUDA_VISIBLE_DEVICES`, read as CUDA reads it."""

import re
from collections.abc import Sequence

VARIABLE = "CUDA_VISIBLE_DEVICES"


def narrow(uuids: Sequence[str], value: str | None) -> list[str]:
    """The GPUs that `value` picks, by position or unique UUID prefix, up to its first invalid entry."""
    if value is None:
        return list(uuids)
    picked: list[str] = []
    for entry in map(str.strip, value.split(",")):
        if re.fullmatch(r"[0-9]{1,9}", entry):
            matches = list(uuids[int(entry) : int(entry) + 1])
        else:
            matches = [uuid for uuid in uuids if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in picked:
            break
        picked += matches
    return picked

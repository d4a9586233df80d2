"""Finding the entry of a host's package log that explains a finding."""

import re
from contextlib import suppress
from dataclasses import replace

from runner_agent.audit.checks import HostFinding, check_of
from runner_agent.audit.snapshot import Snapshot

_FAMILIES = {
    "DRIVER": r"(?!.*(container|fabric))(.*nvidia.*|cuda-drivers.*|libcuda\d*)",
    "KERNEL": r"linux-image-\d.*|kernel[\d.]*(-core)?",
}


class PackageLog:
    """An entry from before the baseline explains only a difference from the pool."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._since = snapshot.baseline.taken if snapshot.baseline else ""
        self._changes: dict[str, tuple[str, str]] = {}
        with suppress(LookupError, TypeError):
            for entry in snapshot.readings["package_changes"]:
                change = (str(entry["at"]), str(entry["command"]))
                self._changes |= dict.fromkeys(map(str, entry["packages"]), change)

    def explained(self, finding: HostFinding) -> HostFinding:
        if finding.source == "probe" and not self._since:  # nothing says that it ever answered
            return finding
        if (pattern := check_of(finding.check).packages) == "SUBJECT":
            names = [finding.subject]
        else:
            names = [
                name
                for name in self._changes
                if pattern and re.fullmatch(_FAMILIES.get(pattern, pattern), name)
            ]
        change = max((self._changes[name] for name in names if name in self._changes), default=None)
        if change and (change[0] >= self._since or finding.source == "pool"):
            return replace(finding, changed_at=change[0], changed_by=change[1] or None)
        return finding

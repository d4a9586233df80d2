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
    """Of its entries, only those after the baseline can explain anything."""

    def __init__(self, snapshot: Snapshot) -> None:
        since = snapshot.baseline.taken if snapshot.baseline else ""
        self._changes: dict[str, tuple[str, str]] = {}
        with suppress(LookupError, TypeError):
            for entry in snapshot.readings["package_changes"]:
                if entry["at"] >= since:
                    self._changes |= dict.fromkeys(
                        map(str, entry["packages"]), (entry["at"], str(entry["command"]))
                    )

    def explained(self, finding: HostFinding) -> HostFinding:
        if (pattern := check_of(finding.check).packages) == "SUBJECT":
            names = [finding.subject]
        else:
            names = [
                name
                for name in self._changes
                if pattern and re.fullmatch(_FAMILIES.get(pattern, pattern), name)
            ]
        if change := max((self._changes[name] for name in names if name in self._changes), default=None):
            return replace(finding, changed_at=change[0], changed_by=change[1] or None)
        return finding

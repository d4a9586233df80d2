"""From what the roles declare, in their variables `__ROLE_declared`, to the facts that a host should have."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from runner_agent.audit.redaction import flat_settings
from runner_agent.audit.snapshot import ABSENT

ANY = "*"


def digest(content: bytes) -> str:
    return f"sha256 {hashlib.sha256(content).hexdigest()[:12]}"


def declared_facts(parts: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """A value that ends in * stands for all that begin so."""
    facts: dict[str, str] = {}
    for part in parts:
        for path, text in part.get("files", {}).items():
            mode = "0755" if text.startswith("#!") else "0644"
            facts[f"kit.file:{path}"] = f"root:root {mode} {digest(text.encode())}"
        for name, _, version in (entry.partition("=") for entry in part.get("packages", ())):
            facts[f"packages.version:{name}"] = version.removesuffix(ANY) + ANY
        for check, settings in part.get("settings", {}).items():
            facts |= flat_settings(check, settings)
        for check, wanted in part.get("facts", {}).items():
            by_key = (
                {f"{check}:{key}": wanted[key] for key in wanted}
                if isinstance(wanted, Mapping)
                else {check: wanted}
            )
            facts |= {key: " ".join(str(value).split()) for key, value in by_key.items() if value is not None}
    return facts


def satisfies(actual: str | None, declared: str) -> bool:
    if actual is None:
        return declared == ABSENT
    if not declared.endswith(ANY):
        return actual == declared
    # A package's version may begin with an epoch.
    return any(text.startswith(declared[:-1]) for text in (actual, actual.partition(":")[2]))

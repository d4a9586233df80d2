"""How a snapshot differs from the declared state, and from another snapshot."""

from collections.abc import Iterator, Mapping

from runner_agent.audit.checks import HostFinding, check_of, finding
from runner_agent.audit.declared import ANY, satisfies
from runner_agent.audit.snapshot import ABSENT, Snapshot


def from_declared(snapshot: Snapshot) -> Iterator[HostFinding]:
    # Of a host without an agent, that alone is declared.
    is_blind = "host" in snapshot.unobserved
    for key, wanted in snapshot.declared.items():
        actual = snapshot.facts.get(key)
        if not satisfies(actual, wanted) and (is_blind or not snapshot.blind_spot(key)):
            expected = "present" if wanted == ANY else wanted
            yield finding(key, "fail", "declared", expected, actual or ABSENT, check_of(key).repair)


def between(before: Snapshot, after: Snapshot, *, same_machine: bool) -> Iterator[HostFinding]:
    """Two machines are compared only in what hosts of a pool have in common."""
    old, new = (item.facts if same_machine else common_facts(item) for item in (before, after))
    unrecorded = set()
    for key in sorted({key for key, _ in old.items() ^ new.items()}):
        check = check_of(key)
        if after.blind_spot(key) or (same_machine and not check.baseline):
            continue
        if spot := before.blind_spot(key):
            unrecorded.add(spot)
        elif not check.sparse or (key in old and key in new):
            yield finding(key, "fail", "baseline", old.get(key, ABSENT), new.get(key, ABSENT), check.remedy)
    for spot in sorted(unrecorded):
        actual = f"the snapshot of {before.taken} has none: {before.unobserved[spot]}"
        yield finding(
            key_of(spot), "unknown", "baseline", "an earlier record", actual, "store a new baseline"
        )


def key_of(blind_spot: str) -> str:
    return blind_spot if "." in blind_spot else f"{blind_spot}.probe"


def common_facts(snapshot: Snapshot) -> Mapping[str, str]:
    """Without what is a machine's own, such as its GPUs' UUIDs."""
    facts: dict[str, str] = {}
    values: dict[str, set[str]] = {}
    for key, value in snapshot.facts.items():
        if (how := check_of(key).pool) == "each":
            facts[key] = value
        elif how == "values":
            values.setdefault(key.partition(":")[0], set()).add(value)
    return facts | {check: " and ".join(sorted(found)) for check, found in values.items()}

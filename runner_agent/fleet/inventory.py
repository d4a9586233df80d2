"""Writing a first inventory, and checking any inventory before a host is touched."""

import codecs
import difflib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner_agent import process
from runner_agent.config.document import parse_events, read_text
from runner_agent.config.nodes import Location
from runner_agent.errors import InputError
from runner_agent.fleet.variables import has_our_prefix, known_variables, problem_with

GROUP = "gpu_runners"
_MOST_SEARCHED_BYTES = 4 << 20


def write_first_inventory(path: Path) -> None:
    text = Path(__file__).with_name("inventory.yml").read_text(encoding="utf-8")
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError("the file exists, and was left alone", "name another file", path) from None


def checked_hosts(
    sources: Sequence[str],
    options: Sequence[str],
    env: Mapping[str, str],
    collection: Path,
    show: Callable[[str, str], None],
) -> list[str]:
    """The hosts that a playbook would reach. Ansible itself reads the inventory, so any kind works."""
    listing = _listing(sources, options, env)
    hosts = _runners(listing, any(option.startswith("--limit") for option in options), sources[0])
    known = known_variables(collection)
    checked: set[str] = set()
    for host in hosts:
        for name, value in listing["_meta"]["hostvars"].get(host, {}).items():
            if (entry := json.dumps([name, value])) in checked:
                continue
            checked.add(entry)
            if problem := problem_with(name, value, known):
                raise InputError(*problem, _find(name, sources) or f"host {host}")
            if name not in known and has_our_prefix(name, known):
                show(host, f"warning: {name} is not a variable of the kit, and has no effect on it")
    return hosts


def declared_pools(sources: Sequence[str], options: Sequence[str], collection: Path) -> list[dict[str, Any]]:
    """Of all runners, with what decides which jobs they take."""
    listing = _listing(sources, options, os.environ)
    defaults = {name: spec["default"] for name, spec in known_variables(collection).items()}
    pools = []
    for host in _runners(listing, any(option.startswith("--limit") for option in options), sources[0]):
        given = defaults | listing["_meta"]["hostvars"].get(host, {})
        listed = given["ci_runner_pools"] or [{}] * bool(given["ci_runner_url"])
        for entry in listed if isinstance(listed, list) else [{"url": listed}]:
            keys = ("url", "service", "labels", "legacy_labels", "gpus_per_slot")
            pools.append({key: entry.get(key, given[f"ci_runner_{key}"]) for key in keys})
    return pools


def without_excerpts(lines: Iterable[str]) -> list[str]:
    """Ansible quotes the lines around a fault, and they may hold a password."""
    return [line for line in lines if line.strip() and not re.match(r"\s*(\d+( |$)|\^)", line)]


def _listing(sources: Sequence[str], options: Sequence[str], env: Mapping[str, str]) -> dict[str, Any]:
    for source in sources:
        if "," not in source and not Path(source).exists():
            raise InputError(
                "there is no such inventory", "check the path, or write one with `gpu-runner init`", source
            )
        if os.path.isfile(source):
            _check_syntax(Path(source))
    try:
        printed = process.run(
            [sys.executable, "-m", "ansible", "inventory", "--list", *options],
            what="read the inventory",
            env={**env, "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true"},
            error=InputError,
        )
    except InputError as error:
        for path in _files(sources):  # Ansible does not say which one is at fault
            _check_syntax(path)
        raise InputError(
            "\n".join(without_excerpts(error.cause.splitlines())), "correct what it names"
        ) from None
    return dict(json.loads(printed))


def _check_syntax(path: Path) -> None:
    """Ansible tries each of its readers in turn, and ends with the complaint of the wrong one."""
    if os.access(path, os.X_OK) or path.stat().st_size > _MOST_SEARCHED_BYTES:
        return
    with open(path, "rb") as file:
        start = file.read(3)
    is_yaml = path.suffix in (".yml", ".yaml")
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or (
        start == codecs.BOM_UTF8 and not is_yaml and path.suffix != ".json"
    ):
        cause = "Ansible cannot read a file that starts with this byte order mark"
        raise InputError(cause, "save it as UTF-8 without one", Location(str(path), 1))
    if is_yaml:
        for _ in parse_events(read_text(path, _MOST_SEARCHED_BYTES), str(path)):
            pass


def _runners(listing: Mapping[str, Any], limited: bool, where: str) -> list[str]:
    """The same choice as the playbooks make."""
    groups = {name for entry in listing.values() for name in entry.get("children", ())} - {"ungrouped"}
    if groups and GROUP not in groups and not limited:
        near = difflib.get_close_matches(GROUP, groups, n=1)
        hint = f'rename "{near[0]}"' if near else "put the runners in it, or name them with --limit"
        raise InputError(f"the inventory has groups, but none is called {GROUP}", hint, where)
    if hosts := list(dict.fromkeys(_members(listing, GROUP if GROUP in groups else "all"))):
        return hosts
    raise InputError(
        "the inventory selects no host", f"add hosts to the group {GROUP}, and check --limit", where
    )


def _members(listing: Mapping[str, Any], group: str) -> Iterator[str]:
    entry = listing.get(group, {})
    yield from (
        host["__ansible_unsafe"] if isinstance(host, dict) else host for host in entry.get("hosts", ())
    )
    for child in entry.get("children", ()):
        yield from _members(listing, child)


def _find(name: str, sources: Sequence[str]) -> Location | None:
    """The first line that sets a variable. Ansible's listing does not keep it."""
    for path in _files(sources):
        text = path.read_bytes().decode(errors="replace")
        if match := re.search(rf"(?m)^[^#\n]*\b{re.escape(name)}[\"']? *[:=]", text):
            return Location(str(path), text.count("\n", 0, match.start()) + 1)
    return None


def _files(sources: Sequence[str]) -> Iterator[Path]:
    for source in (Path(source) for source in sources if os.path.exists(source)):
        beside = (
            path for folder in ("group_vars", "host_vars") for path in (source.parent / folder).rglob("*")
        )
        for path in (source, *source.rglob("*"), *beside):
            if path.is_file() and path.stat().st_size < _MOST_SEARCHED_BYTES:
                yield path

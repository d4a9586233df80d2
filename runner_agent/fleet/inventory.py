"""Writing a first inventory, and checking any inventory before a host is touched."""

import difflib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from runner_agent import process
from runner_agent.config.nodes import Location
from runner_agent.errors import InputError, suggest

GROUP = "gpu_runners"
_PLAYBOOK_VARIABLES = {"gpu_runner_bake": {"type": "bool"}, "gpu_runner_purge": {"type": "bool"}}
_MOST_SEARCHED_BYTES = 4 << 20


def write_first_inventory(path: Path) -> None:
    text = Path(__file__).with_name("inventory.yml").read_text(encoding="utf-8")
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError("the file exists, and was left alone", "name another file", path) from None


def checked_hosts(
    sources: Sequence[str], options: Sequence[str], env: Mapping[str, str], collection: Path
) -> list[str]:
    """The hosts that a playbook would reach. Ansible itself reads the inventory, so any kind works."""
    for source in sources:
        if "," not in source and not Path(source).exists():
            raise InputError(
                "there is no such inventory", "check the path, or write one with `gpu-runner init`", source
            )
    listing = json.loads(
        process.run(
            [sys.executable, "-m", "ansible", "inventory", "--list", *options],
            what="read the inventory",
            env={**env, "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true"},
            error=InputError,
        )
    )
    hosts = list(dict.fromkeys(_members(listing, GROUP if _is_listed(listing, GROUP) else "all")))
    if not hosts:
        raise InputError(
            "the inventory selects no host", f"add hosts to the group {GROUP}, and check --limit", sources[0]
        )
    known = known_variables(collection)
    checked: set[str] = set()
    for host in hosts:
        for name, value in listing["_meta"]["hostvars"].get(host, {}).items():
            if (entry := json.dumps([name, value])) not in checked:
                checked.add(entry)
                if problem := _problem_with(name, value, known):
                    raise InputError(*problem, _find(name, sources) or f"host {host}")
    return hosts


def known_variables(collection: Path) -> dict[str, dict[str, Any]]:
    known: dict[str, dict[str, Any]] = dict(_PLAYBOOK_VARIABLES)
    for path in sorted((collection / "roles").glob("*/meta/argument_specs.yml")):
        known |= yaml.safe_load(path.read_bytes())["argument_specs"]["main"]["options"]
    return known


def _problem_with(name: str, value: Any, known: Mapping[str, Mapping[str, Any]]) -> tuple[str, str] | None:
    """Values are never quoted back, because some are passwords."""
    from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

    if name not in known:
        ours = name.startswith(tuple({"_".join(key.split("_")[:2]) + "_" for key in known}))
        if ours or difflib.get_close_matches(name, known, cutoff=0.92):
            return f'unknown variable "{name}"', suggest(name, known, "variables")
        return None
    if re.search(r"\{\{|__ansible_(vault|unsafe)", json.dumps(value)):
        return None  # known only when the role runs, which checks it then
    spec = known[name]
    # YAML has already made 1.20 into 1.2, 0123 into 83 and no into false.
    texts = (
        value
        if isinstance(value, list) and spec.get("elements") == "str"
        else [value] * (spec["type"] == "str")
    )
    if any(not isinstance(text, str) for text in texts):
        return f"{name} must be text, but YAML reads it as something else", "put it in quotes"
    if spec["type"] in ("list", "dict") and type(value).__name__ != spec["type"]:
        return (
            f"{name} must be a {'list' if spec['type'] == 'list' else 'mapping'}",
            "see the manual's role variables",
        )
    if "choices" in spec and value not in spec["choices"]:
        return f'{name} cannot be "{value}"', suggest(value, spec["choices"], "values")
    if ArgumentSpecValidator({name: spec}).validate({name: value}).error_messages:
        return f"{name} is not a valid {spec['type']}", spec.get("description", "write true or false")
    return None


def _is_listed(listing: Mapping[str, Any], group: str) -> bool:
    return any(group in entry.get("children", ()) for entry in listing.values())


def _members(listing: Mapping[str, Any], group: str) -> Iterator[str]:
    entry = listing.get(group, {})
    yield from (
        host["__ansible_unsafe"] if isinstance(host, dict) else host for host in entry.get("hosts", ())
    )
    for child in entry.get("children", ()):
        yield from _members(listing, child)


def _find(name: str, sources: Sequence[str]) -> Location | None:
    """The first line that sets a variable. Ansible's listing does not keep it."""
    for source in map(Path, sources):
        beside = (
            path for folder in ("group_vars", "host_vars") for path in (source.parent / folder).rglob("*")
        )
        for path in (source, *source.rglob("*"), *beside):
            if path.is_file() and path.stat().st_size < _MOST_SEARCHED_BYTES:
                text = path.read_bytes().decode(errors="replace")
                if match := re.search(rf"(?m)^[^#\n]*\b{re.escape(name)}[\"']? *[:=]", text):
                    return Location(str(path), text.count("\n", 0, match.start()) + 1)
    return None

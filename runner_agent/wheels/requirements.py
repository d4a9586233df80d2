"""A wheel's requirements: reading them, and editing them in its METADATA."""

import re
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from runner_agent.errors import InputError
from runner_agent.wheels import metadata

_HEADER = "Requires-Dist"


def parse_requirement(text: str, where: object) -> Requirement:
    try:
        if not text.isprintable():
            raise InvalidRequirement
        return Requirement(text)
    except InvalidRequirement:
        hint = "write it as for pip: name==1.2; platform_system == 'Linux'"
        raise InputError(f"{text!r} is not a requirement", hint, where) from None


def requirements_of(document: bytes) -> list[Requirement]:
    """Those that can be parsed."""
    return list(filter(None, map(parsed, metadata.header_values(document, _HEADER))))


def parsed(text: str) -> Requirement | None:
    with suppress(InvalidRequirement):
        return Requirement(text)
    return None


def is_for(requirement: Requirement, name: str) -> bool:
    return canonicalize_name(requirement.name) == canonicalize_name(name)


def extras_of(requirement: Requirement) -> set[str]:
    """The wheel's own extras that it is limited to."""
    found = re.findall(r'\bextra == "([^"]*)"|"([^"]*)" == extra\b', str(requirement.marker or ""))
    return {canonicalize_name("".join(sides)) for sides in found}


def is_pinned(requirement: Requirement) -> bool:
    clauses = requirement.specifier
    return any(item.operator in ("==", "===") and not item.version.endswith(".*") for item in clauses)


def require(document: bytes, wanted: Requirement) -> tuple[bytes, str]:
    """It replaces the lines of its name and extra, and keeps their marker and extras unless it has its own.

    Also gives a warning, if their markers differ from its own.
    """
    others: list[str] = []
    written: set[str] = set()

    def edit(text: str) -> str | None:
        if (
            (old := _loosely(text)) is None
            or not is_for(old, wanted.name)
            or extras_of(old) != extras_of(wanted)
        ):
            return text
        if wanted.marker and old.marker != wanted.marker:
            others.append(
                f'"{text}" stays beside it' if old.marker else f'it replaces "{text}", for all systems'
            )
            if old.marker:
                return text
        new = Requirement(str(wanted))
        new.marker, new.extras = wanted.marker or old.marker, wanted.extras or old.extras
        is_new = str(new) not in written
        written.add(str(new))
        return str(new) if is_new else None

    document = metadata.edit_headers(document, _HEADER, edit)
    if not written:
        known = set(map(canonicalize_name, metadata.header_values(document, "Provides-Extra")))
        for extra in sorted(extras_of(wanted) - known):
            document = metadata.add_header(document, "Provides-Extra", extra)
        document = metadata.add_header(document, _HEADER, str(wanted))
    return document, f"{wanted} has a marker, and {others[0]}" if others else ""


def drop(document: bytes, name: str) -> bytes:
    return metadata.edit_headers(
        document, _HEADER, lambda text: None if (old := _loosely(text)) and is_for(old, name) else text
    )


def _loosely(text: str) -> Requirement | None:
    """A line with malformed versions is taken without them, so that it can be repaired."""
    return parsed(text) or parsed(re.sub(r"[(<>=!~][^;]*", "", text, count=1))


def follow_project(document: bytes, old: tuple[str, Version], new: tuple[str | None, Version]) -> bytes:
    """An extra that includes another names its own project, and would install the old one over the new."""

    def repinned(match: re.Match[str]) -> str:
        with suppress(InvalidVersion):
            if Version(match[2]) in (old[1], Version(old[1].public)) and new[1] != old[1]:
                return f"{match[1]}{new[1]}"
        return match[0]

    def edit(text: str) -> str:
        if not (own := parsed(text)) or not is_for(own, old[0]):
            return text
        rest, semicolon, marker = text[len(own.name) :].partition(";")
        return (new[0] or own.name) + re.sub(r"([=~>]==?\s*)([\w.+!-]+)", repinned, rest) + semicolon + marker

    return metadata.edit_headers(document, _HEADER, edit)

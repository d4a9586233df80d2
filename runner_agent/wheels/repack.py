"""Giving a wheel another name, version or platform. Untouched entries are copied still compressed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from runner_agent.errors import InputError, KitError
from runner_agent.files import atomic_write
from runner_agent.wheels import metadata
from runner_agent.wheels.archive import Wheel
from runner_agent.wheels.names import WheelName, check_project_name, parse_version
from runner_agent.wheels.zip_writer import ZipWriter

_SIGNATURES = ("RECORD.jws", "RECORD.p7s")  # any edit voids them


class Changes(NamedTuple):
    name: str | None = None
    version: str | None = None
    strip_local: bool = False
    platform: str | None = None  # a tag, or "auto"
    force: bool = False


class Repacked(NamedTuple):
    source: Path
    target: Path
    source_bytes: int
    target_bytes: int
    warnings: list[str]


def repack(sources: Sequence[Path], out: Path, changes: Changes) -> Iterator[Repacked]:
    """Every wheel is opened and its new name settled before the first is written."""
    with ExitStack() as stack:
        plans = []
        taken = {os.path.realpath(source): f"it would replace {source}" for source in sources}
        for source in sources:
            wheel = stack.enter_context(closing(Wheel(source)))
            name, warnings = _new_name(wheel, changes)
            place = os.path.realpath(out / name.file_name)
            if place in taken:
                raise InputError(
                    f"cannot write {out / name.file_name}: {taken[place]}", "choose another --out", source
                )
            taken[place] = f"{source} gets that name too"
            plans.append((wheel, name, warnings))
        out.mkdir(parents=True, exist_ok=True)
        for wheel, name, warnings in plans:
            with atomic_write(out / name.file_name) as file:
                size = _write(wheel, name, changes, ZipWriter(file))
            yield Repacked(wheel.path, out / name.file_name, wheel.size, size, warnings)


def _new_name(wheel: Wheel, changes: Changes) -> tuple[WheelName, list[str]]:
    old = wheel.name
    version = old.version if changes.version is None else parse_version(changes.version, "--version")
    project = old.project if changes.name is None else check_project_name(changes.name, "--name")
    platform, warnings = (
        (old.platform, []) if changes.platform is None else _platform(wheel, changes.platform, changes.force)
    )
    version = Version(version.public) if changes.strip_local else version
    return old._replace(project=project, version=version, platform=platform), warnings


def _platform(wheel: Wheel, wanted: str, force: bool) -> tuple[str, list[str]]:
    from runner_agent.wheels.manylinux import Symbols, check_platform_spelling

    tags = sorted(set(check_platform_spelling(wanted, "--platform").split(".")))
    if force and wanted != "auto":
        return ".".join(tags), [f"--force: nobody checked that the binaries fit {wanted}"]
    symbols = Symbols(wheel)
    if wanted == "auto":
        tags = symbols.oldest_platform().split(".")
    for tag in tags:
        if objection := symbols.objection(tag):
            hint = "use --platform auto for the oldest true tag, build on an older system, or pass --force"
            raise KitError(f"{tag} would be untrue: {objection}", hint, wheel.path)
    outside = ", ".join(symbols.outside_libraries())
    return ".".join(tags), [f"the driver or a dependency must provide {outside}"] if outside else []


def _write(wheel: Wheel, name: WheelName, changes: Changes, writer: ZipWriter) -> int:
    old_info, new_info = wheel.dist_info, f"{name.stem}.dist-info"
    edited = _edited_metadata(wheel, name, changes)
    recorded = metadata.parse_record(wheel.read_metadata("RECORD"))
    left_out = {f"{old_info}/{file}" for file in ("RECORD", *_SIGNATURES)}
    rows = []
    written: set[str] = set()
    # The dist-info folder goes last, where installers that read over HTTP look for it.
    for entry in sorted(wheel.entries.values(), key=lambda entry: entry.filename.startswith(f"{old_info}/")):
        if entry.filename in left_out:
            continue
        path = _renamed(entry.filename, name)
        if path in written:
            raise InputError(f"two of its entries would both become {path}", "build it again", wheel.path)
        written.add(path)
        if (contents := edited.get(entry.filename)) is not None:
            writer.add_contents(path, entry, contents)
            rows.append((path, metadata.record_hash([contents]), str(len(contents))))
            continue
        writer.add_compressed(path, entry, wheel.compressed(entry))
        if not entry.is_dir():
            digest, size = recorded.get(entry.filename, ("", ""))
            if size != str(entry.file_size):
                digest = metadata.record_hash(wheel.contents(entry))
            rows.append((path, digest, str(entry.file_size)))
    record = metadata.format_record([*rows, (f"{new_info}/RECORD", "", "")])
    writer.add_contents(f"{new_info}/RECORD", wheel.entries[f"{old_info}/RECORD"], record)
    return writer.finish()


def _edited_metadata(wheel: Wheel, name: WheelName, changes: Changes) -> dict[str, bytes]:
    core = metadata.set_header(wheel.read_metadata("METADATA"), "Version", str(name.version))
    if changes.name is not None:
        core = metadata.set_header(core, "Name", changes.name)
        core = metadata.rename_requirement(core, wheel.name.project, changes.name)
    tags = metadata.set_tags(wheel.read_metadata("WHEEL"), name.tags())
    return {f"{wheel.dist_info}/METADATA": core, f"{wheel.dist_info}/WHEEL": tags}


def _renamed(path: str, name: WheelName) -> str:
    """Left stale, a data folder makes uv install its scripts into site-packages."""
    top, slash, rest = path.partition("/")
    for suffix in (".dist-info", ".data"):
        if slash and top.endswith(suffix):
            return f"{name.stem}{suffix}/{rest}"
    return path

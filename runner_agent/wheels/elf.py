"""What the binaries in a wheel need from the system that loads them."""

import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from runner_agent.errors import InputError
from runner_agent.wheels.archive import Wheel

_ARCHITECTURES = {
    ("EM_X86_64", 64, True): "x86_64",
    ("EM_386", 32, True): "i686",
    ("EM_AARCH64", 64, True): "aarch64",
    ("EM_ARM", 32, True): "armv7l",
    ("EM_PPC64", 64, True): "ppc64le",
    ("EM_PPC64", 64, False): "ppc64",
    ("EM_S390", 64, False): "s390x",
    ("EM_RISCV", 64, True): "riscv64",
    ("EM_LOONGARCH", 64, True): "loongarch64",
}


class Binary(NamedTuple):
    path: str
    architecture: str
    soname: str | None = None
    libraries: tuple[str, ...] = ()
    versions: tuple[tuple[str, str], ...] = ()  # (library, symbol version), such as libc.so.6 and GLIBC_2.34
    symbols: frozenset[str] = frozenset()  # which of the watched symbols it imports


def find_binaries(wheel: Wheel, watched_symbols: Collection[str]) -> Iterator[Binary]:
    """The libraries and programs for a CPU. Object files and GPU code are not loaded by the system."""
    for entry in wheel.entries.values():
        if next(wheel.contents(entry, chunk_size=1024), b"")[:4] != b"\x7fELF":
            continue
        with tempfile.TemporaryFile() as file:
            file.writelines(wheel.contents(entry))
            try:
                if binary := read_binary(entry.filename, file, watched_symbols):
                    yield binary
            except (ELFError, ConstructError, ValueError, TypeError, OverflowError) as error:
                hint = "build it again, or pass --force with a tag of your choice"
                raise InputError(
                    f"{entry.filename} is a damaged ELF file: {error}", hint, wheel.path
                ) from None


def read_binary(path: str, file: IO[bytes], watched_symbols: Collection[str]) -> Binary | None:
    elf = ELFFile(file)
    architecture = _ARCHITECTURES.get((elf["e_machine"], elf.elfclass, elf.little_endian))
    if architecture is None or elf["e_type"] not in ("ET_DYN", "ET_EXEC"):
        return None
    # Segments, not sections: they are what the loader reads, and stripping cannot remove them.
    dynamic = next((item for item in elf.iter_segments() if isinstance(item, DynamicSegment)), None)
    if dynamic is None or not dynamic["p_filesz"]:
        return Binary(path, architecture)
    tags: list[Any] = list(dynamic.iter_tags())
    values = {tag["d_tag"]: tag["d_val"] for tag in tags}
    file.seek(dynamic.get_table_offset("DT_STRTAB")[1] or 0)
    strings = file.read(values.get("DT_STRSZ", 0))
    # Walking a large library's symbols takes seconds, so look for the names first.
    suspects = {name for name in watched_symbols if name.encode() + b"\0" in strings}
    symbols = dynamic.iter_symbols() if suspects else ()
    return Binary(
        path,
        architecture,
        soname=next((tag.soname for tag in tags if tag["d_tag"] == "DT_SONAME"), None),
        libraries=tuple(tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"),
        versions=tuple(_needed_versions(elf, dynamic.get_table_offset("DT_VERNEED")[1], strings)),
        symbols=frozenset(
            symbol.name
            for symbol in symbols
            if symbol.name in suspects
            and symbol["st_shndx"] == "SHN_UNDEF"
            and symbol["st_info"]["bind"] != "STB_WEAK"
        ),
    )


def _needed_versions(elf: ELFFile, offset: int | None, strings: bytes) -> Iterator[tuple[str, str]]:
    def text(start: int) -> str:
        return strings[start : strings.index(b"\0", start)].decode(errors="replace")

    def read(layout: Any, position: int) -> Any:
        elf.stream.seek(position)
        return layout.parse_stream(elf.stream)

    while offset is not None:
        need = read(elf.structs.Elf_Verneed, offset)
        position = offset + need["vn_aux"]
        for _ in range(need["vn_cnt"]):
            version = read(elf.structs.Elf_Vernaux, position)
            yield text(need["vn_file"]), text(version["vna_name"])
            position += version["vna_next"]
        offset = offset + need["vn_next"] if need["vn_next"] else None

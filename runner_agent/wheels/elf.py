"""What the binaries in a wheel need from the system that loads them."""

import os
import struct
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from runner_agent.wheels.fatbin import Code, read_containers

MAGIC = b"\x7fELF"
_MOST_VERSIONS = 10_000
_WEAK = 2
_PIE = 0x8000000  # without libraries, such a program is static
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
    rpaths: tuple[str, ...] = ()
    gpu_code: Mapping[frozenset[Code], int] = {}  # how many containers hold each set
    gpu_code_fault: str = ""
    has_debug_symbols: bool = False
    is_aligned: bool = True
    is_dynamic: bool = False


def read_binary(path: str, file: IO[bytes], watched_symbols: Collection[str] = ()) -> Binary | None:
    """None for what no CPU loads, such as object files and GPU code. Raises ValueError if it is damaged."""
    try:
        elf = ELFFile(file)
        architecture = _ARCHITECTURES.get((elf["e_machine"], elf.elfclass, elf.little_endian))
        if architecture is None or elf["e_type"] not in ("ET_DYN", "ET_EXEC"):
            return None
        return _with_sections(elf, _with_segments(elf, Binary(path, architecture), watched_symbols))
    except (ELFError, ConstructError, struct.error, LookupError, OverflowError, TypeError) as error:
        raise ValueError(str(error)) from None


def _bytes(elf: ELFFile, start: int, size: int) -> bytes:
    if start + size > elf.stream.seek(0, os.SEEK_END):
        raise ValueError("a table lies past its end")
    elf.stream.seek(start)
    return bytes(elf.stream.read(size))


def _headers(elf: ELFFile, layout: Any, kind: str) -> list[Any]:
    """The bare headers. The library's own objects would each read more of the file."""
    start, size, count = (elf[f"e_{kind}{field}"] for field in ("off", "entsize", "num"))
    return [layout.parse(_bytes(elf, start + number * size, layout.sizeof())) for number in range(count)]


def _text(strings: bytes, start: int) -> str:
    return strings[start : strings.index(b"\0", start)].decode(errors="replace")


def _with_segments(elf: ELFFile, binary: Binary, watched_symbols: Collection[str]) -> Binary:
    """Segments are what the loader reads, and stripping cannot remove them."""
    segments = _headers(elf, elf.structs.Elf_Phdr, "ph")
    loaded = [item for item in segments if item["p_type"] == "PT_LOAD"]
    is_aligned = all((item["p_offset"] - item["p_vaddr"]) % (item["p_align"] or 1) == 0 for item in loaded)
    dynamic = next((item for item in segments if item["p_type"] == "PT_DYNAMIC" and item["p_filesz"]), None)
    if dynamic is None:
        return binary._replace(is_aligned=is_aligned)

    def place(tag: str) -> int:
        address = values[tag]
        covering = [item for item in loaded if 0 <= address - item["p_vaddr"] < item["p_filesz"]]
        return int(covering[-1]["p_offset"] + address - covering[-1]["p_vaddr"])

    layout, tags = elf.structs.Elf_Dyn, []
    for position in range(dynamic["p_offset"], dynamic["p_offset"] + dynamic["p_filesz"], layout.sizeof()):
        if (tag := layout.parse(_bytes(elf, position, layout.sizeof())))["d_tag"] == "DT_NULL":
            break
        tags.append((tag["d_tag"], tag["d_val"]))
    values = dict(tags)
    strings = _bytes(elf, place("DT_STRTAB"), values["DT_STRSZ"]) if "DT_STRTAB" in values else b""
    # The loader ignores DT_RPATH where there is a DT_RUNPATH.
    rpath = values.get("DT_RUNPATH", values.get("DT_RPATH"))
    suspects = {name for name in watched_symbols if name.encode() + b"\0" in strings}
    return binary._replace(
        soname=_text(strings, values["DT_SONAME"]) if "DT_SONAME" in values else None,
        libraries=tuple(_text(strings, value) for tag, value in tags if tag == "DT_NEEDED"),
        versions=tuple(
            _needed_versions(elf, place("DT_VERNEED") if "DT_VERNEED" in values else None, strings)
        ),
        symbols=frozenset(
            suspects.intersection(_imported(elf, place("DT_SYMTAB"), strings) if suspects else ())
        ),
        rpaths=tuple(filter(None, _text(strings, rpath).split(":"))) if rpath is not None else (),
        is_aligned=is_aligned,
        is_dynamic="DT_NEEDED" in values or "DT_FLAGS_1" not in values or not values["DT_FLAGS_1"] & _PIE,
    )


def _imported(elf: ELFFile, start: int, strings: bytes) -> Iterator[str]:
    """With struct, as the library takes seconds over a large table."""
    order = "<" if elf.little_endian else ">"
    layout = struct.Struct(order + ("IBxH16x" if elf.elfclass == 64 else "I8xBxH"))
    sizes = [
        item["sh_size"]
        for item in _headers(elf, elf.structs.Elf_Shdr, "sh")
        if item["sh_type"] == "SHT_DYNSYM"
    ]
    if not sizes:
        dynamic: Any = next(elf.iter_segments("PT_DYNAMIC"))
        sizes = [dynamic.num_symbols() * layout.size]
    for name, info, section in layout.iter_unpack(_bytes(elf, start, sizes[0])):
        if section == 0 and info >> 4 != _WEAK:
            yield _text(strings, name)


def _with_sections(elf: ELFFile, binary: Binary) -> Binary:
    try:
        headers = _headers(elf, elf.structs.Elf_Shdr, "sh")
        table = headers[elf["e_shstrndx"]] if headers else None
        names = _bytes(elf, table["sh_offset"], table["sh_size"]) if table else b""
        sections = {_text(names, item["sh_name"]): item for item in headers}
        binary = binary._replace(
            has_debug_symbols=any(name.startswith((".debug_", ".zdebug_")) for name in sections)
        )
        if (code := sections.get(".nv_fatbin")) and code["sh_type"] != "SHT_NOBITS":
            return binary._replace(
                gpu_code=Counter(read_containers(elf.stream, code["sh_offset"], code["sh_size"]))
            )
    except (ValueError, IndexError) as error:  # the loader does not need them
        return binary._replace(gpu_code_fault=str(error))
    return binary


def _needed_versions(elf: ELFFile, offset: int | None, strings: bytes) -> Iterator[tuple[str, str]]:
    def read(layout: Any, position: int) -> Any:
        return layout.parse(_bytes(elf, position, layout.sizeof()))

    room = _MOST_VERSIONS
    while offset is not None:
        need = read(elf.structs.Elf_Verneed, offset)
        if (room := room - need["vn_cnt"] - 1) < 0:
            raise ValueError("its table of versions has no end")
        position = offset + need["vn_aux"]
        for _ in range(need["vn_cnt"]):
            version = read(elf.structs.Elf_Vernaux, position)
            yield _text(strings, need["vn_file"]), _text(strings, version["vna_name"])
            position += version["vna_next"]
        offset = offset + need["vn_next"] if need["vn_next"] else None

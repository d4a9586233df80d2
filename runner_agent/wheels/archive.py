"""Reading a wheel's entries, as they are compressed or as their contents. Its structure is checked first."""

import os
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path

from isal import isal_zlib

from runner_agent.errors import InputError
from runner_agent.wheels.names import parse_wheel_name

_CHUNK = 1 << 20
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LARGEST_METADATA = 64 << 20
_UNSAFE_PATH = re.compile(r"^/|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|[\x00-\x1f]|^$")
_DAMAGED_HINT = "download or build it again"


class Wheel:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = open(path, "rb")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", "check the path", path) from None
        try:
            self.name = parse_wheel_name(path)
            self.size = os.fstat(self._file.fileno()).st_size
            self.entries: dict[str, zipfile.ZipInfo] = {}
            self._data_starts: dict[str, int] = {}
            self._read_structure()
            self.dist_info = self._find_dist_info()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def compressed(self, entry: zipfile.ZipInfo, chunk_size: int = _CHUNK) -> Iterator[bytes]:
        position = self._data_starts[entry.filename]
        end = position + entry.compress_size
        while position < end:
            if not (chunk := os.pread(self._file.fileno(), min(chunk_size, end - position), position)):
                raise self._damaged("it shrank while it was being read")
            position += len(chunk)
            yield chunk

    def contents(self, entry: zipfile.ZipInfo, chunk_size: int = _CHUNK) -> Iterator[bytes]:
        size = checksum = 0
        for chunk in self._inflated(entry, chunk_size):
            size, checksum = size + len(chunk), isal_zlib.crc32(chunk, checksum)
            if size > entry.file_size:
                break
            yield chunk
        if (size, checksum) != (entry.file_size, entry.CRC):
            raise self._damaged(f"{entry.filename} does not match its size and checksum")

    def read_metadata(self, name: str) -> bytes:
        entry = self.entries[f"{self.dist_info}/{name}"]
        if entry.file_size > _LARGEST_METADATA:
            raise InputError(f"{entry.filename} is larger than 64 MiB", _DAMAGED_HINT, self.path)
        return b"".join(self.contents(entry))

    def _inflated(self, entry: zipfile.ZipInfo, chunk_size: int) -> Iterator[bytes]:
        if entry.compress_type == zipfile.ZIP_STORED:
            yield from self.compressed(entry, chunk_size)
            return
        inflater = isal_zlib.decompressobj(-15)
        try:
            for chunk in self.compressed(entry, chunk_size):
                while piece := inflater.decompress(chunk, chunk_size):
                    yield piece
                    chunk = inflater.unconsumed_tail
        except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
            raise self._damaged(f"{entry.filename} cannot be decompressed") from None

    def _read_structure(self) -> None:
        try:
            with zipfile.ZipFile(self._file) as archive:
                listed, directory_start = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError):
            raise self._damaged("it is not a zip archive, or it is cut short") from None
        for entry in listed:
            self._check_entry(entry)
            self.entries[entry.filename] = entry
        end = 0
        for entry in sorted(listed, key=lambda entry: entry.header_offset):
            if not end <= entry.header_offset < directory_start:
                raise self._damaged(f"{entry.filename} overlaps another entry, or lies outside the archive")
            header = os.pread(self._file.fileno(), _LOCAL_HEADER.size, entry.header_offset)
            signature, name_size, extra_size = _LOCAL_HEADER.unpack(header)
            start = self._data_starts[entry.filename] = (
                entry.header_offset + len(header) + name_size + extra_size
            )
            end = start + entry.compress_size
            if signature != b"PK\3\4" or end > directory_start:
                raise self._damaged(f"{entry.filename} is not where the archive's directory says")

    def _check_entry(self, entry: zipfile.ZipInfo) -> None:
        if _UNSAFE_PATH.search(entry.orig_filename):
            raise self._damaged(f"the path {entry.orig_filename!r} is not safe to install")
        if entry.filename in self.entries:
            raise self._damaged(f"it holds {entry.filename} twice")
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise self._damaged(
                f"{entry.filename} is encrypted, or compressed by a method other than deflate"
            )

    def _find_dist_info(self) -> str:
        found = {top for name in self.entries if (top := name.partition("/")[0]).endswith(".dist-info")}
        if len(found) != 1:
            raise self._damaged(f"it has {len(found)} .dist-info folders at its top, not one")
        dist_info = found.pop()
        for name in ("METADATA", "WHEEL", "RECORD"):
            if f"{dist_info}/{name}" not in self.entries:
                raise self._damaged(f"{dist_info}/{name} is missing")
        return dist_info

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"not a usable wheel: {cause}", _DAMAGED_HINT, self.path)

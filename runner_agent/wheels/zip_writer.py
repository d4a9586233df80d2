"""Writing a zip from bytes that are compressed already, which `zipfile` cannot do.

Headers are always made afresh: copied ones carry data descriptors and Zip64 fields that PyPI and uv refuse.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterable
from copy import copy
from typing import BinaryIO

_MAX_16, _MAX_32 = 0xFFFF, 0xFFFFFFFF
_UTF8_FLAG = 0x800
_DEFLATE_VERSION, _ZIP64_VERSION = 20, 45


class ZipWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._directory: list[bytes] = []

    def add_compressed(self, name: str, entry: zipfile.ZipInfo, chunks: Iterable[bytes]) -> None:
        """Add an entry with the method, sizes, checksum, time and mode of `entry`."""
        encoded = name.encode()
        sizes = (
            [entry.file_size, entry.compress_size]
            if max(entry.file_size, entry.compress_size) >= _MAX_32
            else []
        )
        # A local header never holds the offset.
        local_extra = _zip64_extra(sizes)
        central_extra = _zip64_extra(sizes + ([self._offset] if self._offset >= _MAX_32 else []))
        version = _ZIP64_VERSION if central_extra else _DEFLATE_VERSION
        year, month, day, hour, minute, second = entry.date_time
        common = struct.pack(
            "<5H3IH",
            version,
            0 if name.isascii() else _UTF8_FLAG,
            entry.compress_type,
            hour << 11 | minute << 5 | second // 2,
            (year - 1980) << 9 | month << 5 | day,
            entry.CRC,
            _MAX_32 if sizes else entry.compress_size,
            _MAX_32 if sizes else entry.file_size,
            len(encoded),
        )
        ending = struct.pack(
            "<4H2I", len(central_extra), 0, 0, 0, entry.external_attr, min(self._offset, _MAX_32)
        )
        self._directory.append(
            b"PK\1\2" + bytes([version, entry.create_system]) + common + ending + encoded + central_extra
        )
        self._write(b"PK\3\4" + common + struct.pack("<H", len(local_extra)) + encoded + local_extra)
        for chunk in chunks:
            self._write(chunk)

    def add_contents(self, name: str, like: zipfile.ZipInfo, contents: bytes) -> None:
        deflated = zlib.compress(contents, wbits=-15)
        entry = copy(like)
        entry.compress_type, entry.CRC = zipfile.ZIP_DEFLATED, zlib.crc32(contents)
        entry.file_size, entry.compress_size = len(contents), len(deflated)
        self.add_compressed(name, entry, [deflated])

    def finish(self) -> int:
        """Write the directory, and return the archive's size."""
        start, count = self._offset, len(self._directory)
        self._write(b"".join(self._directory))
        end = self._offset
        if count >= _MAX_16 or end >= _MAX_32:
            versions = (_ZIP64_VERSION, _ZIP64_VERSION)
            self._write(
                b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, *versions, 0, 0, count, count, end - start, start)
            )
            self._write(b"PK\6\7" + struct.pack("<IQI", 0, end, 1))
        count = min(count, _MAX_16)
        self._write(
            b"PK\5\6"
            + struct.pack("<4H2IH", 0, 0, count, count, min(end - start, _MAX_32), min(start, _MAX_32), 0)
        )
        return self._offset

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._offset += len(data)


def _zip64_extra(values: list[int]) -> bytes:
    return struct.pack(f"<HH{len(values)}Q", 1, 8 * len(values), *values) if values else b""

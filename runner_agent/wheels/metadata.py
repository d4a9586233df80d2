"""METADATA, WHEEL and RECORD. Headers are edited as bytes, so that all else stays exactly as it was."""

import base64
import csv
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Sequence

_HASH = re.compile(r"sha256=[\w-]{43}|sha384=[\w-]{64}|sha512=[\w-]{86}", re.ASCII)


def set_header(document: bytes, name: str, value: str) -> bytes:
    if not header_values(document, name):
        return add_header(document, name, value)
    return edit_headers(document, name, lambda _: value)


def header_values(document: bytes, name: str) -> list[str]:
    return [_unfolded(match[1]) for match in _header(name).finditer(_split(document)[0])]


def edit_headers(document: bytes, name: str, edit: Callable[[str], str | None]) -> bytes:
    """`edit` gives each value's replacement, or None to remove it. One that it keeps is not rewritten."""

    def edited(match: re.Match[bytes]) -> bytes:
        if (value := edit(_unfolded(match[1]))) == _unfolded(match[1]):
            return match[0]
        return b"" if value is None else f"{name}: {value}".encode() + _newline(document)

    headers, description = _split(document)
    return _header(name).sub(edited, headers) + description


def add_header(document: bytes, name: str, value: str) -> bytes:
    """After the others of its name, or else last."""
    headers, description = _split(document)
    headers += b"" if headers.endswith(b"\n") else _newline(document)
    end = max((match.end() for match in _header(name).finditer(headers)), default=len(headers))
    return headers[:end] + f"{name}: {value}".encode() + _newline(document) + headers[end:] + description


def _header(name: str) -> re.Pattern[bytes]:
    return re.compile(rb"(?im)^%s:([^\n]*(?:\n[ \t][^\n]*)*)\n?" % re.escape(name.encode()))


def _unfolded(value: bytes) -> str:
    return re.sub(r"\r?\n[ \t]+", " ", value.decode(errors="replace")).strip()


def _split(document: bytes) -> tuple[bytes, bytes]:
    """METADATA's headers, and the description below the first blank line, which is never edited."""
    blank = re.search(rb"\n\r?\n", document)
    end = blank.start() + 1 if blank else len(document)
    return document[:end], document[end:]


def set_tags(document: bytes, tags: Sequence[str], build: str | None) -> bytes:
    """Replace the tags of WHEEL, including any that a faulty tool put below a blank line."""
    kept = [
        line
        for line in document.splitlines()
        if line.strip() and not line.lower().startswith((b"tag:", b"build:"))
    ]
    added = [f"Build: {build}"] * bool(build) + [f"Tag: {tag}" for tag in tags]
    return _newline(document).join([*kept, *map(str.encode, added), b""])


def _newline(document: bytes) -> bytes:
    return b"\r\n" if document.partition(b"\n")[0].endswith(b"\r") else b"\n"


def read_record(document: bytes) -> dict[str, tuple[str, str]]:
    """The hash and size by path, as they are written. A row that is cut short has them empty."""
    rows = csv.reader(io.StringIO(document.decode(errors="replace"), newline=""))
    try:
        return {row[0]: (row[1], row[2]) if len(row) == 3 else ("", "") for row in rows if row}
    except csv.Error:
        return {}


def algorithm_of(digest: str) -> str | None:
    """None for a hash that is malformed, or of a kind that is not allowed."""
    return digest[:6] if _HASH.fullmatch(digest) else None


def format_record(rows: Iterable[tuple[str, str, str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def record_hash(chunks: Iterable[bytes], algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm)
    for chunk in chunks:
        digest.update(chunk)
    return f"{algorithm}=" + base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()

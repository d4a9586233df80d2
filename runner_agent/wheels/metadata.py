"""METADATA, WHEEL and RECORD. Headers are edited as bytes, so that all else stays exactly as it was."""

import base64
import csv
import hashlib
import io
import re
from collections.abc import Iterable, Sequence


def set_header(document: bytes, name: str, value: str) -> bytes:
    headers, description = _split(document)
    line = f"{name}: {value}".encode()
    headers, count = re.subn(rb"(?im)^%s:[^\r\n]*" % name.encode(), lambda _: line, headers, count=1)
    if not count:
        headers = headers.rstrip(b"\r\n") + _newline(document) + line + _newline(document)
    return headers + description


def rename_requirement(document: bytes, old: str, new: str) -> bytes:
    """An extra that includes another names its own project, and would install the old one over the new."""
    headers, description = _split(document)
    spellings = "[-_.]+".join(re.split("[-_.]+", old)).encode()
    pattern = rb"(?im)^(Requires-Dist:[ \t]*)%s(?![\w.-])" % spellings
    return re.sub(pattern, lambda match: match[1] + new.encode(), headers) + description


def _split(document: bytes) -> tuple[bytes, bytes]:
    """METADATA's headers, and the description below the first blank line, which is never edited."""
    blank = re.search(rb"\n\r?\n", document)
    end = blank.start() + 1 if blank else len(document)
    return document[:end], document[end:]


def set_tags(document: bytes, tags: Sequence[str]) -> bytes:
    """Replace the tags of WHEEL, including any that a faulty tool put below a blank line."""
    kept = [line for line in document.splitlines() if line.strip() and not line.lower().startswith(b"tag:")]
    return _newline(document).join([*kept, *(f"Tag: {tag}".encode() for tag in tags), b""])


def _newline(document: bytes) -> bytes:
    return b"\r\n" if document.partition(b"\n")[0].endswith(b"\r") else b"\n"


def parse_record(document: bytes) -> dict[str, tuple[str, str]]:
    """The hash and size by path, of the rows whose hash is well formed and of a kind that is allowed."""
    rows = csv.reader(io.StringIO(document.decode(errors="replace"), newline=""))
    try:
        return {
            row[0]: (row[1], row[2])
            for row in rows
            if len(row) == 3 and re.fullmatch(r"sha256=[\w-]{43}|sha384=[\w-]{64}|sha512=[\w-]{86}", row[1])
        }
    except csv.Error:
        return {}


def format_record(rows: Iterable[tuple[str, str, str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def record_hash(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()

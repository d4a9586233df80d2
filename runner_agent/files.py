"""Writing files whole or not at all, and locking them."""

import fcntl
import os
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def scratch_name(path: Path) -> Path:
    """An unused, hidden name beside `path`, from which a rename is atomic."""
    return path.with_name(f".{path.name[:40]}.{os.urandom(6).hex()}.part")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only if the block ends without an error."""
    scratch = scratch_name(path)
    try:
        with open(scratch, "xb") as file:
            yield file
        scratch.replace(path)
    except OSError as error:
        if error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_report(path: Path, text: str) -> None:
    """To a path that a user names, which may be a link, or a device such as /dev/stdout."""
    data, target = text.encode(errors="replace"), Path(os.path.realpath(path))
    if path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/"))):
        with open(path, "ab") as stream:
            stream.write(data)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(target) as file:
        file.write(data)


def write_script(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(os.fsencode(text))
    path.chmod(0o755)


def try_lock(fd: int, *, shared: bool = False) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(fd: int) -> None:
    # Closing is not enough: a child between fork and exec holds a copy of the descriptor.
    fcntl.flock(fd, fcntl.LOCK_UN)
    os.close(fd)


def is_readable(fd: int, seconds: float | None) -> bool:
    """Wait for data or the end of it. Unlike select, poll copes with descriptors above 1023."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(None if seconds is None else seconds * 1000))


def write_all(fd: int, data: bytes) -> None:
    """Write without a buffer, also to a descriptor that another program has made non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


@contextmanager
def temporary_folder(purpose: str) -> Iterator[Path]:
    """Inside a job it lies in the job's own folder, and so goes even if this process is killed."""
    import tempfile

    parent = os.environ.get("RUNNER_TEMP", "")
    with tempfile.TemporaryDirectory(
        prefix=f"gpu-runner-{purpose}-", dir=parent if os.path.isdir(parent) else None
    ) as folder:
        yield Path(folder).absolute()

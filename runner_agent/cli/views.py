"""The output of running jobs, as prefixed lines."""

import threading

from runner_agent.files import write_all
from runner_agent.jobs.results import JobResult


class PlainView:
    def __init__(self, fd: int) -> None:
        self._fd: int | None = fd
        self._lock = threading.Lock()
        self._unfinished: JobResult | None = None  # whose line the cursor is in

    def __call__(self, result: JobResult, data: bytes) -> None:
        prefix = f"[{result.name}] ".encode(errors="replace")
        if b"\r" in data:  # a progress bar would overwrite the prefix
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        text = memoryview(data.replace(b"\n", b"\n" + prefix))
        ends_line = data.endswith(b"\n")
        with self._lock:
            start = (
                b"" if self._unfinished is result else prefix if self._unfinished is None else b"\n" + prefix
            )
            self._unfinished = None if ends_line else result
            try:
                if self._fd is not None:
                    write_all(self._fd, start + (text[: -len(prefix)] if ends_line else text))
            except OSError:
                self._fd = None  # the reader has gone; the jobs go on, and so do their log files

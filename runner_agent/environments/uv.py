"""Running uv, the way that the rest of the machine is set up."""

import fcntl
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner_agent import process
from runner_agent.config.mirrors import pip_mirror_for_uv
from runner_agent.config.settings import Settings, make_private_dir, stall_seconds
from runner_agent.descriptors import try_lock, unlock_and_close
from runner_agent.scratch import remove_tree

# uv ignores pip's settings, but a machine that has only these still expects its mirror to be used.
_FROM_PIP = {
    "PIP_INDEX_URL": "UV_INDEX_URL",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_CERT": "SSL_CERT_FILE",
}
_FINDING = threading.Lock()


def run_uv(
    arguments: process.Argv, settings: Settings, *, env: Mapping[str, str] = os.environ, **options: Any
) -> bytes:
    defaults = pip_mirror_for_uv() | {
        ours: env[theirs] for theirs, ours in _FROM_PIP.items() if theirs in env
    }
    defaults["UV_CACHE_DIR"] = str(cache := make_private_dir(settings.cache_dir) / "uv")
    defaults["UV_HTTP_TIMEOUT"] = str(math.ceil(stall_seconds()))
    # With uv's hard links, a job that edits an installed file would edit the cache.
    defaults["UV_LINK_MODE"] = "copy"
    trust = {"SSL_CERT_FILE": str(settings.ca_bundle)} if settings.ca_bundle else {}
    with _using(cache):
        return process.run([_find_uv(), *arguments], env=defaults | dict(env) | trust, **options)


@contextmanager
def _using(cache: Path) -> Iterator[None]:
    """Whoever finds it unused clears away what a killed uv was unpacking or building in."""
    cache.mkdir(exist_ok=True)
    lock = os.open(cache / ".lock", os.O_RDWR | os.O_CREAT, 0o666)  # every uv holds it, shared
    try:
        if try_lock(lock):
            for leftover in (*cache.glob(".tmp*"), *cache.glob("builds-v*/.tmp*")):
                remove_tree(leftover)
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield
    finally:
        unlock_and_close(lock)


def _find_uv() -> Path:
    with _FINDING:  # it reads sysconfig, which Python 3.11 fills on first use without a lock
        from uv import find_uv_bin

        return Path(find_uv_bin())

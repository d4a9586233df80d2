"""Running uv, the way that the rest of the machine is set up."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner_agent import process
from runner_agent.config.settings import Settings, make_private_dir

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
    defaults = {ours: env[theirs] for theirs, ours in _FROM_PIP.items() if theirs in env}
    defaults["UV_CACHE_DIR"] = str(make_private_dir(settings.cache_dir) / "uv")
    # With uv's hard links, a job that edits an installed file would edit the cache.
    defaults["UV_LINK_MODE"] = "copy"
    if settings.ca_bundle:
        defaults["SSL_CERT_FILE"] = str(settings.ca_bundle)
    return process.run([_find_uv(), *arguments], env=defaults | dict(env), **options)


def _find_uv() -> Path:
    with _FINDING:  # it reads sysconfig, which Python 3.11 fills on first use without a lock
        from uv import find_uv_bin

        return Path(find_uv_bin())

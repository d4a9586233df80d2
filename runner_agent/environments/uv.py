"""Running uv, the way that the rest of the machine is set up."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner_agent import process
from runner_agent.config.settings import Settings, make_private_dir

# uv ignores pip's settings, but a machine that has only these still expects its mirror to be used.
_FROM_PIP = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_CERT": "SSL_CERT_FILE"}


def run_uv(
    arguments: process.Argv, settings: Settings, *, env: Mapping[str, str] = os.environ, **options: Any
) -> bytes:
    from uv import find_uv_bin

    defaults = {ours: env[theirs] for theirs, ours in _FROM_PIP.items() if theirs in env}
    defaults["UV_CACHE_DIR"] = str(make_private_dir(settings.cache_dir) / "uv")
    # With uv's hard links, a job that edits an installed file would edit the cache.
    defaults["UV_LINK_MODE"] = "copy"
    if settings.ca_bundle:
        defaults["SSL_CERT_FILE"] = str(settings.ca_bundle)
    return process.run([Path(find_uv_bin()), *arguments], env=defaults | dict(env), **options)

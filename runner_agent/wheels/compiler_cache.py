"""Putting ccache in front of a build's compilers."""

import shutil
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from runner_agent.config.settings import Settings, compiler_cache_dir, make_private_dir

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "x86_64-linux-gnu-gcc", "x86_64-linux-gnu-g++")


def with_ccache(env: Mapping[str, str], project: Path, log: Path, settings: Settings) -> dict[str, str]:
    """The build's variables; unchanged if there is no ccache. The caller's own settings win."""
    if not (ccache := shutil.which("ccache")):
        return dict(env)
    # The same folder each time, as a build tree remembers where its compiler was.
    links = make_private_dir(settings.cache_dir) / "compilers" / ccache.replace("/", "-").lstrip("-")
    links.mkdir(parents=True, exist_ok=True)
    for name in filter(shutil.which, _COMPILERS):
        with suppress(FileExistsError):
            (links / name).symlink_to(ccache)
    # Each job has its sources in another folder.
    ours = {
        "CCACHE_DIR": str(compiler_cache_dir(settings)),
        "CCACHE_BASEDIR": str(project),
        "CCACHE_NOHASHDIR": "1",
    }
    # nvcc gets no link, because builds find the rest of CUDA from where it is.
    ours["CMAKE_CUDA_COMPILER_LAUNCHER"] = ccache
    if nvcc := shutil.which("nvcc", path=f"{env['CUDA_HOME']}/bin" if env.get("CUDA_HOME") else None):
        ours["PYTORCH_NVCC"] = f"{ccache} {nvcc}"
    return ours | dict(env) | {"PATH": f"{links}:{env.get('PATH', '')}", "CCACHE_STATSLOG": str(log)}


def hits_and_misses(log: Path) -> dict[str, int] | None:
    """None if nothing went through the cache."""
    counts = Counter(log.read_text(errors="replace").splitlines() if log.exists() else ())
    found = {
        "hits": counts["direct_cache_hit"] + counts["preprocessed_cache_hit"],
        "misses": counts["cache_miss"],
    }
    return found if any(found.values()) else None

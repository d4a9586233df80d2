"""Installing conda packages, through py-rattler."""

import sys
from collections.abc import Sequence
from pathlib import Path

from runner_agent import process
from runner_agent.config.settings import Settings, make_private_dir
from runner_agent.environments.launcher import python_command
from runner_agent.errors import MachineError


def install_packages(
    prefix: Path,
    specs: Sequence[str],
    settings: Settings,
    stop: process.Stop,
    *,
    glibc: Sequence[str],
    platform: str = "native",
) -> None:
    """Install `specs` for the first of the `glibc` versions that has them."""
    cache = make_private_dir(settings.cache_dir) / "conda"
    # A process of its own can be stopped mid-download, and takes the solver's memory with it.
    process.run(
        [*python_command(__name__, "_install"), prefix, cache, ",".join(glibc), platform, *specs],
        what=f"install {' '.join(specs)} from conda packages",
        hint="check the version and the network, or set GPU_RUNNER_CONDA_CHANNEL to a mirror",
        stop=stop,
        error=MachineError,
    )


def _install() -> None:
    import asyncio
    import os

    import rattler
    from rattler.exceptions import SolverError

    from runner_agent.config.settings import load_settings

    prefix, cache, glibc_versions, platform, *specs = sys.argv[1:]
    subdir = rattler.Subdir.current() if platform == "native" else rattler.Subdir(platform)
    channel = load_settings().conda_channel  # from the environment: a mirror's URL may hold a password

    async def solve(glibc: str) -> list[rattler.RepoDataRecord]:
        overrides = rattler.VirtualPackageOverrides(libc=rattler.Override.string(glibc))
        return await rattler.solve(
            [channel],
            specs,
            platforms=[subdir, "noarch"],
            gateway=rattler.Gateway(cache_dir=Path(cache, "repodata")),
            virtual_packages=rattler.VirtualPackage.detect(overrides),
        )

    async def install() -> None:
        *older, newest = glibc_versions.split(",")
        for glibc in older:
            try:
                records = await solve(glibc)
                break
            except SolverError:
                continue
        else:
            records = await solve(newest)
        await rattler.install(
            records, prefix, platform=subdir, cache_dir=Path(cache, "packages"), show_progress=False
        )

    try:
        asyncio.run(install())
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's own threads can outlive the interpreter's shutdown


if __name__ == "__main__":  # as the build_tools role runs it
    _install()

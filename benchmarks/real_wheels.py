"""Repackages and checks every wheel in a folder, and compares what pip and uv then install.

Usage: .venv/bin/python -m benchmarks.real_wheels FOLDER
Fill it with `pip download --no-deps --only-binary=:all:`. What `check` finds is printed, to be looked at.
"""

import filecmp
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from runner_agent.wheels.archive import Wheel
from runner_agent.wheels.changes import Changes
from runner_agent.wheels.checks import Demands, check_wheels
from runner_agent.wheels.checks.pypi_zip import zip_faults
from runner_agent.wheels.repack import repack
from tests.support.wheels import validate

INSTALLERS = {
    "pip": [sys.executable, "-m", "pip", "install", "--no-compile", "--root-user-action=ignore"],
    "uv": [find_uv_bin(), "pip", "install", "--no-cache", f"--python={sys.executable}"],
}


def installed(command: list[str], wheel: Path, site: Path) -> dict[str, int]:
    """The files outside the dist-info, with their modes."""
    subprocess.run([*command, "--quiet", "--no-deps", "--no-index", f"--target={site}", wheel], check=True)
    files = (Path(folder, name) for folder, _, names in os.walk(site) for name in names)
    by_name = {str(file.relative_to(site)): file.stat().st_mode for file in files}
    return {name: mode for name, mode in by_name.items() if not name.partition("/")[0].endswith(".dist-info")}


def examine(wheel: Path, scratch: Path) -> list[str]:
    (done,) = repack([wheel], scratch, Changes(version="99.1+again"))
    validate(done.target)
    with closing(Wheel(done.target)) as written:
        faults = list(zip_faults(written))
    if parse_wheel_filename(wheel.name)[3] & set(sys_tags()):
        for name, command in INSTALLERS.items():
            old, new = scratch / f"{name}-old", scratch / f"{name}-new"
            files = installed(command, wheel, old)
            if files != installed(command, done.target, new) or any(
                filecmp.cmpfiles(old, new, files, False)[1:]
            ):
                faults.append(f"{name} installs other files")
    else:
        print(f"{wheel.name}: not for this machine, so not installed")
    return faults


if __name__ == "__main__":
    wheels, spoilt = sorted(Path(sys.argv[1]).glob("*.whl")), 0
    for path in wheels:
        for finding in check_wheels([path], Demands(for_pypi=True)).findings:
            if finding.status != "pass":
                print(f"{path.name}: {finding.status}: {finding.check}: {finding.actual[:400]}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if found := examine(path, Path(folder)):
                print(f"{path.name}: SPOILT: {'; '.join(found)}")
                spoilt += 1
    print(f"{len(wheels)} wheels, {spoilt} spoilt")
    sys.exit(bool(spoilt))

"""Building a wheel with the project's own back end."""

import shutil
from collections.abc import Callable
from pathlib import Path

from runner_agent.config.settings import Settings
from runner_agent.environments.pythons import chosen_python
from runner_agent.environments.uv import run_uv
from runner_agent.errors import InputError
from runner_agent.files import atomic_write, temporary_folder


def build_wheel(
    project: Path,
    out: Path,
    python: str | None,
    isolated: bool,
    settings: Settings,
    say: Callable[[str], None],
) -> Path:
    if not any((project / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise InputError(
            "there is no pyproject.toml or setup.py here", "name the project's folder", project.absolute()
        )
    for stale in project.glob("build/lib*"):
        say(f"warning: {stale} is from an earlier build, and setuptools packs all that is in it")
    out.mkdir(parents=True, exist_ok=True)
    with temporary_folder("build") as scratch:
        arguments: list[str | Path] = ["build", "--wheel", "--python", chosen_python(python, settings, say)]
        arguments += [] if isolated else ["--no-build-isolation"]
        run_uv(
            [*arguments, "--out-dir", scratch, project.absolute()],
            settings,
            what=f"build {project}",
            hint="the back end's own output is above",
            show_on=2,
        )
        (built,) = scratch.glob("*.whl")
        with open(built, "rb") as source, atomic_write(out / built.name) as target:
            shutil.copyfileobj(source, target)
    return out / built.name

"""Installing a wheel into a new environment, and seeing that it works there."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from runner_agent import process
from runner_agent.config.settings import Settings
from runner_agent.environments.pythons import chosen_python, create_environment
from runner_agent.environments.uv import run_uv
from runner_agent.errors import InputError
from runner_agent.files import temporary_folder
from runner_agent.wheels.archive import Wheel

_IMPORT = "import importlib, sys; importlib.import_module(sys.argv[1])"


class SmokeTest(NamedTuple):
    python: str | None = None
    requirements: Sequence[str] = ()
    imports: Sequence[str] = ()
    script: Path | None = None


def smoke(
    path: Path, test: SmokeTest, settings: Settings, say: Callable[[str], None], show_on: int
) -> list[str]:
    """Returns what was tested. Any failure is raised."""
    if test.script and not test.script.is_file():
        raise InputError("the smoke script does not exist", "check the path given to --script", test.script)
    with closing(Wheel(path)) as wheel:
        imports = test.imports or ([] if test.script else top_level_modules(wheel))
    if not imports and not test.script:
        raise InputError("the wheel has no module to import", "pass --import or --script", path)
    is_shell = test.script is not None and test.script.suffix == ".sh"
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    with temporary_folder("smoke") as scratch:
        environment, empty = Path(scratch, "environment"), Path(scratch, "empty")
        python = environment / "bin" / "python"
        empty.mkdir()
        create_environment(
            environment,
            chosen_python(test.python, settings, say),
            settings,
            process.Stop(),
            with_pip=is_shell,
        )
        properly_named = Path(scratch, wheel.name.file_name)
        properly_named.symlink_to(path.absolute())
        run_uv(
            ["pip", "install", "--no-config", "--python", python, "--", properly_named, *test.requirements],
            settings,
            env=env,
            what=f"install {path.name}",
            hint="uv's reason is above",
            show_on=2,
        )
        # With -I, neither the script's folder nor a variable can put the source tree ahead of the wheel.
        checks: dict[str, process.Argv] = {
            f"import {name}": [python, "-Iu", "-c", _IMPORT, name] for name in imports
        }
        if test.script:
            interpreter: process.Argv = ["bash", "-eo", "pipefail"] if is_shell else [python, "-Iu"]
            checks[f"pass {test.script}"] = [*interpreter, test.script.absolute()]
        env |= {"VIRTUAL_ENV": str(environment), "PATH": f"{python.parent}:{env.get('PATH', os.defpath)}"}
        for what, argv in checks.items():
            process.run(argv, what=what, hint="its output is above", env=env, cwd=empty, show_on=show_on)
    return [f"import {name}" for name in imports] + ([str(test.script)] if test.script else [])


def top_level_modules(wheel: Wheel) -> list[str]:
    """The outermost packages and modules, looking inside namespace packages. Private ones count if alone."""
    found: dict[str, None] = {}
    files = [_installed_path(name).split("/") for name in wheel.entries if name.endswith((".py", ".so"))]
    packages = {tuple(parts[:-1]) for parts in files if parts[-1].startswith("__init__.")}
    for parts in files:
        depth = next((size for size in range(1, len(parts)) if tuple(parts[:size]) in packages), len(parts))
        names = parts[:depth]
        if depth == len(parts):
            if parts[-1].startswith("lib") and parts[-1].endswith(".so") and parts[-1].count(".") == 1:
                continue  # a plain shared library
            names[-1] = names[-1].partition(".")[0]
        if all(name.isidentifier() for name in names) and names[-1] != "__main__":
            found[".".join(names)] = None
    public = [name for name in found if not name.startswith("_") and name not in ("test", "tests")]
    return sorted(public or found)


def _installed_path(name: str) -> str:
    top, _, rest = name.partition("/")
    scheme, _, inner = rest.partition("/")
    return inner if top.endswith(".data") and scheme in ("purelib", "platlib") else name

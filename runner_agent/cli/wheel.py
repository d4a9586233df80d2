"""`wheel build`, `wheel repack` and `wheel smoke`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from runner_agent.cli.options import Debug, Json
from runner_agent.cli.printing import print_json, print_line, say, text_fd
from runner_agent.config.values import format_size, parse_python_version

app = typer.Typer(help="Build, repackage and smoke-test wheels.", no_args_is_help=True)

Out = Annotated[Path, typer.Option(metavar="DIR", file_okay=False, help="Where the wheel goes.")]
Python = Annotated[
    str | None, typer.Option(metavar="X.Y", help="The Python version. By default, the first python3 on PATH.")
]


@app.command()
def build(
    out: Out,
    project: Annotated[Path, typer.Argument(metavar="[DIR]", help="The project's folder.")] = Path(),
    python: Python = None,
    no_isolation: Annotated[
        bool,
        typer.Option(
            "--no-isolation", help="Build with what is installed, not in an environment of its own."
        ),
    ] = False,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Build a wheel with the project's own back end.

    Example: gpu-runner wheel build --out dist
    """
    from runner_agent.config.settings import load_settings
    from runner_agent.wheels.build import build_wheel

    version = python and parse_python_version(python, "--python")
    wheel = build_wheel(project, out, version, not no_isolation, load_settings(), say)
    size = wheel.stat().st_size
    print_line(f"built {wheel} ({format_size(size)})")
    if json:
        print_json({"wheels": [{"path": str(wheel), "bytes": size}]})


@app.command()
def repack(
    wheels: Annotated[
        list[Path], typer.Argument(metavar="WHEEL...", help="The wheels. They are never changed.")
    ],
    out: Out,
    strip_local: Annotated[
        bool, typer.Option("--strip-local", help="Drop the local version, such as +cu126.")
    ] = False,
    version: Annotated[str | None, typer.Option(metavar="V", help="The new version.")] = None,
    name: Annotated[str | None, typer.Option(metavar="N", help="The new project name.")] = None,
    platform: Annotated[
        str | None,
        typer.Option(metavar="TAG|auto", help="The new platform tag, or the oldest true manylinux one."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Set the tag without looking at the binaries.")
    ] = False,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Give wheels another name, version or platform, without recompressing them.

    Example: gpu-runner wheel repack dist/*.whl --strip-local --platform auto --out release
    """
    from runner_agent.wheels.repack import Changes
    from runner_agent.wheels.repack import repack as repack_wheels

    documents = []
    for done in repack_wheels(wheels, out, Changes(name, version, strip_local, platform, force)):
        for warning in done.warnings:
            say(f"warning: {done.target.name}: {warning}")
        before, after = (
            f"{format_size(size)}, {size:,} bytes" for size in (done.source_bytes, done.target_bytes)
        )
        _notice("Repackaged", f"before: {done.source.name} ({before}); after: {done.target.name} ({after})")
        documents.append(
            {
                "path": str(done.target),
                "bytes": done.target_bytes,
                "source": str(done.source),
                "source_bytes": done.source_bytes,
                "warnings": done.warnings,
            }
        )
    if json:
        print_json({"wheels": documents})


@app.command()
def smoke(
    wheel: Annotated[Path, typer.Argument(help="The wheel.")],
    python: Python = None,
    requirements: Annotated[
        list[str] | None, typer.Option("--with", metavar="REQ", help="Install this as well. Repeatable.")
    ] = None,
    imports: Annotated[
        list[str] | None, typer.Option("--import", metavar="MODULE", help="Import this. Repeatable.")
    ] = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this Python or .sh script.")
    ] = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Install a wheel into a new environment and test it: by default, by importing its packages.

    Example: gpu-runner wheel smoke release/*.whl --with numpy --script smoke_test.py
    """
    from runner_agent.config.settings import load_settings
    from runner_agent.wheels.smoke import SmokeTest
    from runner_agent.wheels.smoke import smoke as smoke_test

    test = SmokeTest(
        python and parse_python_version(python, "--python"), requirements or [], imports or [], script
    )
    passed = smoke_test(wheel, test, load_settings(), say, text_fd())
    print_line(f"{wheel.name} passed: {', '.join(passed)}")
    if json:
        print_json({"status": "success", "wheel": str(wheel), "passed": passed})


def _notice(title: str, message: str) -> None:
    from runner_agent.jobs.log_syntax import github_command

    in_ci = os.environ.get("GPU_RUNNER_JOB") or os.environ.get("GITHUB_ACTIONS") == "true"
    print_line(github_command("notice", message, title) if in_ci else f"{title}: {message}")

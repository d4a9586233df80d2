"""`wheel build`, `wheel repack` and `wheel smoke`."""

import os
from pathlib import Path

import click

from runner_agent.cli.options import FOLDER, PATH, debug_option, json_option, parsed_by
from runner_agent.cli.printing import print_json, print_line, say, text_fd
from runner_agent.config.values import format_size, parse_python_version

_out_option = click.option("--out", type=FOLDER, required=True, help="Where the wheel goes.")
_python_option = click.option(
    "--python",
    metavar="X.Y",
    callback=parsed_by(parse_python_version),
    help="The Python version. By default, the first python3 on PATH.",
)


@click.group()
def wheel() -> None:
    """Build, repackage and smoke-test wheels."""


@wheel.command()
@click.argument("project", metavar="[DIR]", type=PATH, default=".")
@_out_option
@_python_option
@click.option("--no-isolation", is_flag=True, help="Build with what is installed, not in a new environment.")
@json_option
@debug_option
def build(project: Path, out: Path, python: str | None, no_isolation: bool, json: bool) -> None:
    """Build a wheel with the project's own back end.

    Example: gpu-runner wheel build --out dist
    """
    from runner_agent.config.settings import load_settings
    from runner_agent.wheels.build import build_wheel

    built = build_wheel(project, out, python, not no_isolation, load_settings(), say)
    size = built.stat().st_size
    print_line(f"built {built} ({format_size(size)})")
    if json:
        print_json({"wheels": [{"path": str(built), "bytes": size}]})


@wheel.command()
@click.argument("wheels", metavar="WHEEL...", type=PATH, nargs=-1, required=True)
@_out_option
@click.option("--strip-local", is_flag=True, help="Drop the local version, such as +cu126.")
@click.option("--version", metavar="V", help="The new version.")
@click.option("--name", metavar="N", help="The new project name.")
@click.option(
    "--platform", metavar="TAG|auto", help="The new platform tag, or the oldest true manylinux one."
)
@click.option("--force", is_flag=True, help="Set the tag without looking at the binaries.")
@json_option
@debug_option
def repack(
    wheels: tuple[Path, ...],
    out: Path,
    strip_local: bool,
    version: str | None,
    name: str | None,
    platform: str | None,
    force: bool,
    json: bool,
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


@wheel.command()
@click.argument("path", metavar="WHEEL", type=PATH)
@_python_option
@click.option(
    "--with", "requirements", metavar="REQ", multiple=True, help="Install this as well. Repeatable."
)
@click.option("--import", "imports", metavar="MODULE", multiple=True, help="Import this. Repeatable.")
@click.option("--script", metavar="FILE", type=PATH, help="Run this Python or .sh script.")
@json_option
@debug_option
def smoke(
    path: Path,
    python: str | None,
    requirements: tuple[str, ...],
    imports: tuple[str, ...],
    script: Path | None,
    json: bool,
) -> None:
    """Install a wheel into a new environment and test it: by default, by importing its packages.

    Example: gpu-runner wheel smoke release/*.whl --with numpy --script smoke_test.py
    """
    from runner_agent.config.settings import load_settings
    from runner_agent.wheels.smoke import SmokeTest
    from runner_agent.wheels.smoke import smoke as smoke_test

    passed = smoke_test(
        path, SmokeTest(python, requirements, imports, script), load_settings(), say, text_fd()
    )
    print_line(f"{path.name} passed: {', '.join(passed)}")
    if json:
        print_json({"status": "success", "wheel": str(path), "passed": passed})


def _notice(title: str, message: str) -> None:
    from runner_agent.jobs.log_syntax import github_command

    in_ci = os.environ.get("GPU_RUNNER_JOB") or os.environ.get("GITHUB_ACTIONS") == "true"
    print_line(github_command("notice", message, title) if in_ci else f"{title}: {message}")

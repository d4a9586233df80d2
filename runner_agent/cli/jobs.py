"""`run`, `exec` and `schema`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner_agent.cli import printing
from runner_agent.cli.options import Debug, Json, NoGpu, RequireIsolation
from runner_agent.config import values
from runner_agent.errors import InputError

if TYPE_CHECKING:
    from runner_agent.jobs.run import Run


def run(
    file: Annotated[Path, typer.Argument(help="The job file.")] = Path("gpu-runner.yml"),
    job: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Run this job and those that it needs. Repeatable.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Run only the matrix rows with this. Repeatable."),
    ] = None,
    list_only: Annotated[
        bool, typer.Option("--list", help="Check the file and list its jobs; run nothing.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where logs and artifacts go.")] = Path(
        "gpu-runner-out"
    ),
    event: Annotated[
        str | None, typer.Option(metavar="NAME", help="The event, for jobs with `events`.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Run at most N jobs at once.")
    ] = None,
    no_gpu: NoGpu = False,
    require_isolation: RequireIsolation = False,
    plain: Annotated[bool, typer.Option("--plain", help="Print every line, also on a terminal.")] = False,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write JUnit XML.")
    ] = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Run a job file.

    Example: gpu-runner run --job build --only python=3.12
    """
    from runner_agent.cli import reports
    from runner_agent.config.jobfile import load_job_file
    from runner_agent.config.settings import load_settings
    from runner_agent.jobs.artifacts import OutFolder
    from runner_agent.jobs.machine import Machine
    from runner_agent.jobs.plan import plan
    from runner_agent.jobs.run import Run

    job_file = load_job_file(file)
    machine = Machine(load_settings(), printing.say, no_gpu=no_gpu, require_isolation=require_isolation)
    this_run = Run(
        job_file, plan(job_file, job or [], only or [], event), machine, OutFolder(out), event, parallel
    )
    if not list_only:
        _execute_in_view(this_run, plain)
    if json:
        printing.print_json(reports.run_document(this_run))
    if list_only and not json:
        reports.print_plan(this_run)
    elif not list_only and not this_run.refusal:
        reports.print_results(this_run)
    if junit:
        from runner_agent.cli.junit import write_junit

        write_junit(junit, reports.run_document(this_run))
    raise this_run.refusal or typer.Exit(this_run.exit_code)


def _execute_in_view(this_run: "Run", plain: bool) -> None:
    fd = printing.text_fd()
    if plain or not printing.is_terminal(fd):
        from runner_agent.cli.views import PlainView

        this_run.execute(PlainView(fd))
        return
    from runner_agent.cli.live import LiveView

    with LiveView(this_run.results, fd) as view:
        this_run.machine.say = view.say
        this_run.execute(view)


def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its arguments.")
    ],
    gpus: Annotated[str, typer.Option(metavar="N", help="How many GPUs to lease, or `all`.")] = "0",
    image: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run in a container of this image.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="T", help="Minutes, or with a unit: 90s, 2h.")
    ] = None,
    cancel_timeout: Annotated[
        str, typer.Option(metavar="T", help="The grace before SIGKILL.")
    ] = f"{values.DEFAULT_GRACE_SECONDS:.0f}s",
    env: Annotated[
        list[str] | None,
        typer.Option(
            "--env", "-e", metavar="NAME[=VALUE]", help="Set a variable, or pass yours on. Repeatable."
        ),
    ] = None,
    shm_size: Annotated[str | None, typer.Option(metavar="SIZE", help="The container's /dev/shm.")] = None,
    no_gpu: NoGpu = False,
    require_isolation: RequireIsolation = False,
    debug: Debug = False,
) -> None:
    """Run one command under a lease, in this folder, with its streams and exit status unchanged.

    Example: gpu-runner exec --gpus 2 -- python train.py
    """
    from runner_agent.config.settings import load_settings
    from runner_agent.jobs.command import Command
    from runner_agent.jobs.machine import Machine

    raise typer.Exit(
        Command(
            Machine(load_settings(), printing.say, no_gpu=no_gpu, require_isolation=require_isolation),
            command,
            gpus=values.parse_gpu_count(gpus, "--gpus"),
            image=image and values.parse_image_name(image, "--image"),
            env=dict(map(_variable, env or [])),
            shm_bytes=values.parse_size(shm_size, "--shm-size") if shm_size else None,
            timeout_seconds=values.parse_duration(timeout, "--timeout") if timeout else None,
            grace_seconds=values.parse_duration(cancel_timeout, "--cancel-timeout", allow_zero=True),
        ).execute()
    )


def _variable(option: str) -> tuple[str, str]:
    name, equals, value = option.partition("=")
    values.parse_variable_name(name, "--env")
    if not equals and name not in os.environ:
        raise InputError(f"{name} is not set", f"export it, or write {name}=VALUE", "--env")
    return name, value if equals else os.environ[name]


def schema(debug: Debug = False) -> None:
    """Print the job file's JSON Schema, for editors.

    Example: gpu-runner schema > gpu-runner.schema.json
    """
    from runner_agent.config.schema import SCHEMA_TEXT

    printing.print_line(SCHEMA_TEXT.rstrip())

"""The command line. It parses and prints; each command imports its machinery only when it runs."""

import logging
import signal
import sys
from types import FrameType
from typing import Annotated

import typer

from runner_agent import __version__
from runner_agent.cli import gpus, jobs, wheel
from runner_agent.cli.options import Debug
from runner_agent.cli.printing import print_error, print_line
from runner_agent.errors import explain
from runner_agent.process import interrupt_signals

app = typer.Typer(
    name="gpu-runner",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command("run")(jobs.run)
app.command("exec", context_settings={"allow_interspersed_args": False})(jobs.execute)
app.command("gpus")(gpus.gpus)
app.command("schema")(jobs.schema)
app.add_typer(wheel.app, name="wheel")


def _print_version(wanted: bool) -> None:
    if wanted:
        print_line(f"gpu-runner {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
    debug: Debug = False,
) -> None:
    """Run GPU CI on your own machines."""


def _exit_on_signal(number: int, _: FrameType | None) -> None:
    sys.exit(128 + number)  # as an exception, so that temporary files and helpers are cleared away


def main() -> None:
    for number in interrupt_signals():
        signal.signal(number, _exit_on_signal)
    try:
        app(prog_name="gpu-runner")
    except Exception as error:
        logging.getLogger(__name__).debug("the command failed", exc_info=error)
        shown = explain(error)
        print_error(shown)
        sys.exit(shown.exit_code)

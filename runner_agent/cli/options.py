"""Options that several commands share."""

import logging
from typing import Annotated

import typer

from runner_agent.cli.printing import expect_json


def _enable_debug(wanted: bool) -> bool:
    if wanted:
        logging.basicConfig(format="debug: %(message)s")
        logging.getLogger("runner_agent").setLevel(logging.DEBUG)
    return wanted


def _enable_json(wanted: bool) -> bool:
    if wanted:
        expect_json()
    return wanted


Debug = Annotated[
    bool,
    typer.Option("--debug", help="Show tracebacks, and each program that starts.", callback=_enable_debug),
]
Json = Annotated[
    bool,
    typer.Option("--json", help="Print one JSON document; logs go to standard error.", callback=_enable_json),
]
NoGpu = Annotated[bool, typer.Option("--no-gpu", help="Run without GPUs, even where some are asked for.")]
RequireIsolation = Annotated[
    bool,
    typer.Option("--require-isolation", help="Refuse to run unless the kernel is seen to enforce the fence."),
]

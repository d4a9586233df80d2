"""A run's results as a table and as JSON. Secrets are masked again here, with all that the run has learnt."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner_agent.cli.printing import print_line, print_table
from runner_agent.config.values import format_duration, format_size
from runner_agent.files import append_whole
from runner_agent.jobs.results import JobResult
from runner_agent.jobs.run import Run

Mask = Callable[[str], str]


def run_document(run: Run) -> dict[str, Any]:
    mask = run.masker.mask_text
    return {
        "name": mask(run.job_file.name),
        "status": run.status,
        "no_gpu": run.machine.no_gpu,
        "out": str(run.out.root),
        "host": run.machine.host,
        "jobs": [_job_document(result, mask) for result in run.results],
    }


def _job_document(result: JobResult, mask: Mask) -> dict[str, Any]:
    return {
        "id": result.job.id,
        "name": mask(result.name),
        "matrix": _masked(result.job.matrix, mask),
        "status": result.status,
        "reason": mask(result.reason),
        "exit_code": result.exit_code,
        "image": result.job.image,
        "gpus_requested": result.job.gpus,
        "gpus": result.gpu.uuids,
        "no_gpu": result.gpu.no_gpu,
        "isolation": result.gpu.isolation,
        "peak_gpu_memory_bytes": result.gpu.peak_memory_bytes,
        "peak_gpu_utilization_percent": result.gpu.peak_utilization_percent,
        "seconds": round(result.seconds, 3),
        "steps": [
            step._replace(name=mask(step.name), seconds=round(step.seconds, 3))._asdict()
            for step in result.steps
        ],
        "annotations": [_masked(item._asdict(), mask) | {"level": item.level} for item in result.annotations],
        "outputs": {mask(name): mask(value) for name, value in result.outputs.items()},
        "summary": mask(result.summary),
        "artifacts": list(result.artifacts),
        "fingerprint": result.fingerprint,
        "log": result.log and str(result.log),
    }


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value


def print_plan(run: Run) -> None:
    mask = run.masker.mask_text
    rows = [
        [
            result.name,
            result.status,
            str(result.job.gpus),
            mask(result.job.image or "host"),
            ", ".join(result.job.needs) or "-",
            result.reason,
        ]
        for result in run.results
    ]
    print_table(["job", "status", "gpus", "where", "needs", "note"], rows)


def print_results(run: Run) -> None:
    mask = run.masker.mask_text
    print_line("")
    print_table(
        ["job", "status", "time", "gpus", "isolation", "peak memory", "peak use", "artifacts"],
        [[mask(result.name), *_cells(result)] for result in run.results],
    )
    notes = [f"{result.name}: {note}" for result in run.results for note in _notes(result)]
    if any(result.gpu.no_gpu for result in run.results):
        notes.append("--no-gpu: jobs that ask for GPUs ran without any")
    if any(result.artifacts for result in run.results):
        notes.append(f"artifacts: {_shortest(run.out.artifacts)}")
    if any(result.log for result in run.results):
        notes.append(f"logs: {_shortest(run.out.logs)}")
    if notes:
        print_line("\n" + mask("\n".join(notes)))


def tell_the_service(run: Run) -> None:
    """The agent has taken the job's annotations and summary, which the service would otherwise have seen."""
    from runner_agent.jobs.log_syntax import azure_issue, github_command

    for job in run_document(run)["jobs"]:
        for note in job["annotations"]:
            if os.environ.get("GITHUB_ACTIONS") == "true":
                place = {key: note[key] for key in ("file", "line") if note[key]}
                print_line(
                    github_command(note["level"], note["message"], note["title"] or job["name"], **place)
                )
            elif "TF_BUILD" in os.environ and note["level"] != "notice":
                print_line(azure_issue(note["level"], note["message"]))
        if job["summary"] and (path := os.environ.get("GITHUB_STEP_SUMMARY")):
            append_whole(Path(path), job["summary"])
    for file in run.out.reports.glob("*/summary.md") if "TF_BUILD" in os.environ else ():
        print_line(f"##vso[task.uploadsummary]{file}")


def _cells(result: JobResult) -> list[str]:
    use = result.gpu
    return [
        result.status,
        format_duration(result.seconds) if result.started else "-",
        "none (--no-gpu)" if use.no_gpu else ",".join(map(str, use.indices)) or "-",
        use.isolation if result.started else "-",
        "-" if use.peak_memory_bytes is None else format_size(use.peak_memory_bytes),
        "-" if use.peak_utilization_percent is None else f"{use.peak_utilization_percent}%",
        ", ".join(result.artifacts) or "-",
    ]


def _notes(result: JobResult) -> list[str]:
    notes = [str(annotation) for annotation in result.annotations]
    if result.reason:
        status = result.status.replace("_", " ")
        notes.append(result.reason if result.reason.startswith(status) else f"{status}: {result.reason}")
    return notes


def _shortest(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)

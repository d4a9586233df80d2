"""A snapshot of each host of an inventory."""

from runner_agent.audit.redaction import scrub
from runner_agent.audit.snapshot import Snapshot, parse_snapshot, unreached
from runner_agent.fleet.playbooks import Target, run_playbook


def take_snapshots(target: Target, deadline: float) -> list[Snapshot]:
    variables = {"gpu_runner_audit_seconds": deadline, "__audit_reports": False}
    outcomes, interrupted_by = run_playbook("audit", target, variables, lambda *_: None)
    if interrupted_by:
        raise SystemExit(128 + interrupted_by)
    return [
        parse_snapshot(item.answer, item.host)
        if item.answer
        else unreached(item.host, scrub(item.cause.removeprefix("Ask the agent: ")))
        for item in outcomes
    ]

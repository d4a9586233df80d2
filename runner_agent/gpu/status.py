"""The state of each GPU, for `gpus`. Looking takes no lease and clears nothing up."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, NamedTuple

from runner_agent.config.settings import Settings
from runner_agent.errors import InputError, MachineError
from runner_agent.findings import Finding
from runner_agent.gpu import nvml, visibility
from runner_agent.gpu.handback import objections
from runner_agent.gpu.health import check_health, failures
from runner_agent.gpu.lease_dir import prepare_lease_dir
from runner_agent.gpu.leases import describe_occupant
from runner_agent.gpu.locks import GpuLock, GpuState, Holder
from runner_agent.gpu.offer import find_offer


class GpuStatus(NamedTuple):
    gpu: nvml.Gpu
    offered: bool
    state: Literal["free", "leased", "occupied", "quarantined"]
    reason: str
    holder: Holder | None
    since: float | None
    used_bytes: int | None
    findings: list[Finding]


def gpu_statuses(settings: Settings, leftovers_of: Callable[[str], list[str]]) -> list[GpuStatus]:
    offered = find_offer(settings).gpus
    prepare_lease_dir(settings.lease_dir)
    return [_status(gpu, gpu in offered, settings, leftovers_of) for gpu in nvml.list_gpus()]


def _status(
    gpu: nvml.Gpu, offered: bool, settings: Settings, leftovers_of: Callable[[str], list[str]]
) -> GpuStatus:
    findings = check_health(gpu)
    used, pids = nvml.Occupancy(None, ())
    with suppress(nvml.GpuFault):
        used, pids = nvml.occupancy(gpu)
    state, held = GpuState(), False
    if gpu.uuid:
        with closing(GpuLock(settings.lease_dir, gpu.uuid)) as lock:
            held, state = lock.is_held(), lock.read()
    if held and state.holder and not state.quarantine:
        return GpuStatus(gpu, offered, "leased", "", state.holder, state.since, used, findings)
    reasons = failures(findings)
    if state.holder and not reasons:
        reasons = leftovers_of(state.holder.owner_id) or objections(gpu, state.idle_bytes, 0)
    if reasons:
        return GpuStatus(gpu, offered, "quarantined", "; ".join(reasons), None, None, used, findings)
    if occupant := describe_occupant(used, pids):
        return GpuStatus(
            gpu, offered, "occupied", f"outside gpu-runner: {occupant}", None, None, used, findings
        )
    return GpuStatus(gpu, offered, "free", "", None, None, used, findings)


def accept_memory_level(name: str, settings: Settings) -> None:
    """Take a GPU's present memory use as its idle level. Health and leftover processes still count."""
    gpus = nvml.list_gpus()
    picked = visibility.narrow([gpu.uuid for gpu in gpus], name)
    if len(picked) != 1 or not picked[0]:
        raise InputError(f'"{name}" does not name one GPU', "give its index or its UUID", "--accept-memory")
    prepare_lease_dir(settings.lease_dir)
    with closing(GpuLock(settings.lease_dir, picked[0])) as lock:
        if not lock.try_take():
            raise MachineError(f"GPU {name} is leased", "try again when its job has ended")
        lock.write(lock.read()._replace(idle_bytes=None))

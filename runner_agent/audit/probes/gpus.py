"""Each GPU, as NVML describes it."""

import os

from runner_agent.audit.host_reading import hardware
from runner_agent.audit.probes.seen import Seen
from runner_agent.gpu import nvml
from runner_agent.gpu.health import check_health


def probe(seen: Seen) -> None:
    if hardware()["gpus"] and not os.path.isdir("/sys/module/nvidia"):
        return  # starting NVML would load the module
    try:
        gpus = nvml.list_gpus()
    except nvml.NoDriver:
        return
    seen.note("gpu.driver", nvml.driver_version())
    seen.note("gpu.count", len(gpus))
    seen.readings["gpus"] = []
    for gpu in gpus:
        name = gpu.uuid or str(gpu)
        # MIG is a setting here, with a check of its own.
        health = [vars(found) for found in check_health(gpu) if found.check != "gpu.mig"]
        troubles = [found for found in health if found["status"] in ("warn", "fail")]
        seen.readings["gpus"].append({"gpu": gpu._asdict(), "troubles": troubles})
        seen.note(f"gpu.model:{name}", gpu.name)
        try:
            for check, value in nvml.configuration(gpu).items():
                seen.note(f"gpu.{check}:{name}", value)
        except nvml.GpuFault as fault:
            if not troubles:
                seen.unobserved["gpu"] = f"{gpu}: {fault}"

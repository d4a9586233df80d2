"""How leased GPUs get into a container, by the best way that the engine has."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from runner_agent.containers.engine import Engine
from runner_agent.errors import MachineError
from runner_agent.gpu.devices import Devices
from runner_agent.gpu.driver_files import DriverFiles, find_driver_files

Route = Literal["cdi", "runtime", "nodes"]

_CDI_KIND = "nvidia.com/gpu"
_LIBRARY_DIR = "/usr/local/nvidia/lib64"
_PROGRAM_DIR = "/usr/local/nvidia/bin"


class GpuAccess(NamedTuple):
    # "void" overrides the NVIDIA_VISIBLE_DEVICES=all of CUDA images, which NVIDIA's runtime would obey.
    env: Mapping[str, str] = {"NVIDIA_VISIBLE_DEVICES": "void"}
    requests: Sequence[dict[str, Any]] = ()
    nodes: Sequence[Path] = ()
    files: Mapping[str, Path] = {}  # mounted read-only, by their path in the container
    search_paths: Mapping[str, str] = {}  # added to the end of these variables

    def device_mappings(self) -> list[dict[str, str]]:
        return [
            {"PathOnHost": str(node), "PathInContainer": f"/dev/{node.name}", "CgroupPermissions": "rwm"}
            for node in self.nodes
        ]


def for_gpus(engine: Engine, uuids: Sequence[str], devices: Devices) -> GpuAccess:
    if not uuids:
        return GpuAccess()
    route = choose_route(engine.info, uuids)
    if route == "cdi":
        return through_cdi(uuids)
    if route == "runtime":
        return through_runtime(uuids, devices)
    return through_nodes(devices, find_driver_files())


def choose_route(info: Mapping[str, Any], uuids: Sequence[str]) -> Route:
    if _cdi_knows(info, uuids):
        return "cdi"
    # The engine's test for `--gpus` is this hook on its PATH, which its API does not show.
    if "nvidia" in (info.get("Runtimes") or {}) or shutil.which("nvidia-container-runtime-hook"):
        return "runtime"
    return "nodes"


def through_cdi(uuids: Sequence[str]) -> GpuAccess:
    return GpuAccess(requests=[{"Driver": "cdi", "DeviceIDs": [f"{_CDI_KIND}={uuid}" for uuid in uuids]}])


def through_runtime(uuids: Sequence[str], devices: Devices) -> GpuAccess:
    # runc forgets what only the hook granted, at the next `systemctl daemon-reload`; so name the nodes too.
    return GpuAccess(
        env={"NVIDIA_VISIBLE_DEVICES": ",".join(uuids), "NVIDIA_DRIVER_CAPABILITIES": "all"},
        requests=[{"Driver": "nvidia", "DeviceIDs": list(uuids), "Capabilities": [["gpu"]]}],
        nodes=_existing_nodes(devices),
    )


def through_nodes(devices: Devices, driver: DriverFiles) -> GpuAccess:
    files = {f"{_LIBRARY_DIR}/{name}": path for name, path in driver.libraries.items()}
    files |= {f"{_PROGRAM_DIR}/{name}": path for name, path in driver.programs.items()}
    search_paths = {"LD_LIBRARY_PATH": _LIBRARY_DIR, "PATH": _PROGRAM_DIR}
    return GpuAccess(nodes=_existing_nodes(devices), files=files, search_paths=search_paths)


def _existing_nodes(devices: Devices) -> list[Path]:
    missing = [str(node) for node in devices.leased if not node.is_char_device()]
    if missing or not devices.leased:
        raise MachineError(
            f"the leased GPU has no device node {', '.join(missing)}".rstrip(),
            "run nvidia-smi as root to create it, or set GPU_RUNNER_DEVICE_DIR to where the driver keeps it",
        )
    return [*devices.leased, *devices.shared]


def _cdi_knows(info: Mapping[str, Any], uuids: Sequence[str]) -> bool:
    """CDI is used only by UUID: an index in a file written before the last reboot may mean another GPU."""
    if discovered := info.get("DiscoveredDevices"):
        names = {device.get("ID") for device in discovered}
        return all(f"{_CDI_KIND}={uuid}" in names for uuid in uuids)
    # Engines before API 1.50 list only the folders.
    for folder in info.get("CDISpecDirs") or []:
        for spec in (*Path(folder).glob("*.yaml"), *Path(folder).glob("*.json")):
            try:
                text = spec.read_text(errors="replace")
            except OSError:
                continue
            if _CDI_KIND in text and all(uuid in text for uuid in uuids):
                return True
    return False

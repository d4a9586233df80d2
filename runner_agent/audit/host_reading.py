"""Everything that the roles decide by. The audit reads it too.

The collection links to this file, and runs it on hosts under Python 3.9 and later, without the agent.
"""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Runs a program, and gives what it printed; or nothing, if it is missing or fails.
Output = Callable[..., str]

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def read(path: str) -> str:
    try:
        return Path(path).read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""


def system() -> dict[str, Any]:
    release = {
        key: value.strip('"') for key, value in re.findall(r"(?m)^(\w+)=(.*)", read("/etc/os-release"))
    }
    name, version = release.get("ID"), release.get("VERSION_ID", "")
    return {
        "platform": f"{name}-{version if name == 'ubuntu' else version.split('.')[0]}",
        "codename": release.get("VERSION_CODENAME", ""),
        "architecture": os.uname().machine,
        "systemd": os.path.isdir("/run/systemd/system"),
        "container": os.path.exists("/run/systemd/container") or os.path.exists("/.dockerenv"),
        "cgroup_v2": os.path.exists("/sys/fs/cgroup/cgroup.controllers"),
        "secure_boot": read(_SECURE_BOOT).endswith("\x01"),
        "ec2": read("/sys/class/dmi/id/sys_vendor") == "Amazon EC2",
        "free_gib": round(min(shutil.disk_usage(path).free for path in ("/", "/opt", "/var")) / 2**30, 1),
    }


def hardware() -> dict[str, Any]:
    devices = [
        path for path in sorted(glob.glob("/sys/bus/pci/devices/*")) if read(f"{path}/vendor") == "0x10de"
    ]
    classes = {path: read(f"{path}/class")[2:6] for path in devices}
    return {
        "gpus": [
            {"id": read(f"{path}/device")[2:], "subsystem": read(f"{path}/subsystem_device")[2:]}
            for path in devices
            if classes[path] in ("0300", "0302")
        ],
        # By PCI class, because /proc/driver shows the switches only once the driver is loaded.
        "nvswitch": "0680" in classes.values() or bool(glob.glob("/proc/driver/nvidia-nvswitch/devices/*")),
    }


def packages(output: Output) -> dict[str, Any]:
    listed = output("dpkg-query", "-W", "-f", "${db:Status-Abbrev}\t${Package}\t${Version}\n")
    listed = listed or output("rpm", "-qa", "--qf", "ii \t%{NAME}\t%{VERSION}-%{RELEASE}\n")
    rows = [line.split("\t") for line in listed.splitlines()]
    versions: dict[str, set[str]] = {}
    for row in rows:
        if row[0][1] == "i":
            versions.setdefault(row[1], set()).add(row[-1])
    return {
        "packages": {name: " ".join(sorted(found)) for name, found in versions.items()},
        "held_packages": [row[1] for row in rows if row[0][0] == "h"],
        "unfinished_packages": [row[1] for row in rows if row[0][1] not in "inc"],
        "dpkg_interrupted": bool(glob.glob("/var/lib/dpkg/updates/[0-9]*")),
    }


def next_kernel(output: Output) -> str:
    installed = [path[len("/boot/vmlinuz-") :] for path in glob.glob("/boot/vmlinuz-[1-9]*")]
    installed.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)], reverse=True)
    defaults = "\n".join(map(read, ["/etc/default/grub", *sorted(glob.glob("/etc/default/grub.d/*.cfg"))]))
    chosen = "".join(re.findall(r"(?m)^GRUB_DEFAULT=(.*)", defaults)[-1:])
    if "saved" in chosen:
        chosen = "".join(re.findall(r"(?m)^saved_entry=(.*)", read("/boot/grub/grubenv")))
    chosen = output("grubby", "--default-kernel") or chosen
    return next((name for name in installed if name in chosen), "".join(installed[:1]))


def built_modules(output: Output, kernel: str) -> list[dict[str, str]]:
    found = []
    for folder in ("updates", "extra", "weak-updates", "kernel/nvidia*", "kernel/drivers/video"):
        for path in glob.glob(f"/lib/modules/{kernel}/{folder}/**/nvidia*.ko*", recursive=True):
            if re.fullmatch(r"nvidia(-current)?(-open)?", os.path.basename(path).partition(".ko")[0]):
                fields = dict(re.findall(r"(?m)^(\w+):\s*(.*)", output("modinfo", path)))
                flavour = "open" if "MIT" in fields.get("license", "") else "proprietary"
                found.append({"version": fields.get("version", ""), "flavour": flavour})
    return found


def driver(output: Output, in_container: bool) -> dict[str, Any]:
    # A container's running kernel and loaded modules are another machine's.
    kernels = sorted({next_kernel(output), "" if in_container else os.uname().release} - {""})
    loaded = "" if in_container else read("/sys/module/nvidia/version")
    logs = sorted(glob.glob("/var/lib/dkms/nvidia*/*/build/make.log"), key=os.path.getmtime)
    lines = read(logs[-1]).splitlines() if logs else []
    return {
        "kernels": {kernel: built_modules(output, kernel) for kernel in kernels},
        "loaded_version": loaded,
        "loaded_flavour": "proprietary" if "P" in read("/sys/module/nvidia/taint") else "open",
        "nouveau_loaded": not in_container and os.path.isdir("/sys/module/nouveau"),
        "module_options": "".join(
            re.findall(r"(?m)^options nvidia (.*)", read("/etc/modprobe.d/gpu-runner-nvidia.conf"))
        ),
        "driver_pinned": os.path.exists("/etc/apt/preferences.d/00-gpu-runner-nvidia-driver"),
        "options_pending": os.path.exists("/run/gpu-runner-reboot-needed"),
        "run_file_install": os.path.exists("/usr/bin/nvidia-uninstall")
        or os.path.exists("/var/lib/nvidia/log"),
        "build_log": "".join(logs[-1:]),
        "build_errors": list(
            dict.fromkeys(line.strip() for line in lines if "error" in line.lower().split(": "))
        )[:4]
        or [line.strip() for line in lines[-3:]],
    }


def docker_has_data() -> bool:
    patterns = (
        "containers/*",
        "volumes/*/",
        "image/*/imagedb/content/sha256/*",
        "../containerd/*content*/blobs/*/*",
    )
    return any(glob.glob(f"/var/lib/docker/{pattern}") for pattern in patterns)


def settings(load: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    return {
        "docker_data_root": load(Path("/etc/docker/daemon.json")).get("data-root", ""),
        "scratch_dir": load(Path("/etc/gpu-runner/scratch.json")).get("folder", ""),
        "has_pools": os.path.exists("/etc/gpu-runner/pools.json"),
        "has_audit_timer": os.path.exists("/etc/systemd/system/gpu-runner-audit.timer"),
        "own_programs": [
            os.path.basename(path)
            for path in glob.glob("/usr/local/bin/*")
            if not (os.path.islink(path) and os.readlink(path).startswith("/opt/gpu-runner/"))
        ],
    }


def kernel_settings(in_container: bool) -> dict[str, list[str]]:
    """What the kit set, and what holds now."""
    lines = "" if in_container else read("/etc/sysctl.d/80-gpu-runner.conf")
    return {
        name: [" ".join(text.split()) for text in (value, read(f"/proc/sys/{_as_path(name)}"))]
        for name, value in re.findall(r"(?m)^(\w\S*) = (.*)", lines)
    }


def _as_path(name: str) -> str:
    return name if re.match(r"[^.]*/", name) else name.translate(str.maketrans("./", "/."))


def read_host(output: Output, load: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    facts = {**system(), **hardware(), **packages(output), **settings(load)}
    return {
        **facts,
        **driver(output, facts["container"]),
        "docker_has_data": docker_has_data(),
        "kernel_settings": kernel_settings(facts["container"]),
    }

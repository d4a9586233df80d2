#!/usr/bin/python3
"""Mounts scratch space: the one that it made before, or else a new one on the disks that are blank.

Instance-store disks keep their data over a reboot, and come back blank after a stop and start.
"""

from __future__ import annotations

import glob
import json
import os
import subprocess
import sys
from pathlib import Path

LABEL = "gpu-scratch"
ARRAY = f"/dev/md/{LABEL}"
SAMPLE_BYTES = 1 << 20
SAMPLES = 64


def run(*argv: str) -> None:
    if subprocess.run(argv, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"{' '.join(argv)} failed")


def signature(device: str) -> dict[str, str]:
    probe = subprocess.run(["blkid", "--probe", "--output", "export", device], capture_output=True, text=True)
    if probe.returncode not in (0, 2):  # 2 means that nothing was found; 8, more than one thing
        return {"TYPE": "unknown"}
    return dict(line.split("=", 1) for line in probe.stdout.splitlines() if "=" in line)


def why_not_blank(device: str) -> str:
    if found := signature(device):
        return f"it holds {found.get('TYPE') or 'a partition table'}"
    try:
        fd = os.open(device, os.O_RDONLY | os.O_EXCL)
    except OSError as error:
        return f"it cannot be opened: {error.strerror}"
    try:
        # Raw data has no signature, so look at the start, the end and places between.
        last = max(os.lseek(fd, 0, os.SEEK_END) - SAMPLE_BYTES, 0)
        for step in range(SAMPLES + 1):
            sample = os.pread(fd, SAMPLE_BYTES, last * step // SAMPLES)
            if len(sample) not in (sample.count(0), sample.count(0xFF)):
                return "it holds data"
    finally:
        os.close(fd)
    return ""


def own_device(disks: list[str]) -> str:
    """The disk or array that an earlier run made, if there is one."""
    found_on = {disk: signature(disk) for disk in disks}
    # mdadm puts the host's name and a colon in front.
    ours = {disk: found for disk, found in found_on.items() if found.get("LABEL", "").split(":")[-1] == LABEL}
    members = [disk for disk, found in ours.items() if found.get("TYPE") == "linux_raid_member"]
    if not members:
        return next(iter(ours), "")
    # udev may have assembled it already, under any name.
    if holders := os.listdir(f"/sys/class/block/{os.path.basename(members[0])}/holders"):
        return f"/dev/{holders[0]}"
    run("mdadm", "--assemble", ARRAY, *members)
    return ARRAY


def new_device(disks: list[str]) -> str:
    blank = []
    for disk in disks:
        if reason := why_not_blank(disk):
            print(f"{disk} is left alone: {reason}")
        else:
            blank.append(disk)
    if len(blank) < 2:
        return "".join(blank)
    run(
        "mdadm",
        "--create",
        ARRAY,
        "--run",
        "--level=0",
        f"--name={LABEL}",
        f"--raid-devices={len(blank)}",
        *blank,
    )
    return ARRAY


def main() -> None:
    settings = json.loads(Path("/etc/gpu-runner/scratch.json").read_text())
    folder = settings["folder"]
    os.makedirs(folder, exist_ok=True)
    if os.path.ismount(folder):
        return
    subprocess.run("udevadm settle", shell=True, capture_output=True)
    paths = (path for pattern in settings["disks"] for path in glob.glob(pattern) if "-part" not in path)
    disks = sorted(set(map(os.path.realpath, paths)))
    if disks and os.listdir(folder):
        print(f"{folder} holds files that a mount would hide, so the disks are left alone")
        return
    if not (device := own_device(disks) or new_device(disks)):
        print(f"there is no blank disk, so {folder} stays on its parent's file system")
        return
    if not signature(device):
        run("mkfs.ext4", "-q", "-m", "0", "-L", LABEL, "-E", "nodiscard", device)
    run("mount", "-o", "noatime", device, folder)
    print(f"{device} is mounted on {folder}")


if __name__ == "__main__":
    main()

import os
from types import SimpleNamespace

import pytest

from runner_agent.containers import storage
from runner_agent.errors import MachineError


def test_a_disk_that_stays_full_ends_the_wait_and_one_that_recovers_is_remembered(monkeypatch):
    disk, clock = SimpleNamespace(f_blocks=1 << 20, f_frsize=4096), SimpleNamespace(now=0)
    monkeypatch.setattr(storage, "os", SimpleNamespace(statvfs=lambda _: disk, strerror=os.strerror))
    monkeypatch.setattr(storage, "time", SimpleNamespace(monotonic=lambda: clock.now))
    watch = storage.DiskWatch(["/data"], "build it")

    def look(at, free_mebibytes):
        clock.now, disk.f_bfree = at, free_mebibytes * 256
        watch.look()
        return watch.error and watch.error.message

    assert look(100, 33) is None
    assert (
        look(129, 16) == look(130, 500) == look(159, 16) == "/data: cannot build it: No space left on device"
    )
    with pytest.raises(MachineError):
        look(161, 16)

import json
import signal
import socket
from pathlib import Path

import pytest

from tests.support.kit import is_running, wait_for


def processes_naming(text):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] if text.encode() in path.read_bytes() else []
        except OSError:
            continue
    return list(filter(is_running, found))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_ansible_does_not_outlive_the_command(kit, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = {"ansible_host": "127.0.0.1", "ansible_port": silent.getsockname()[1], "ansible_timeout": 300}
        inventory = kit.write(json.dumps({"gpu_runners": {"hosts": {"a": host}}}), "inventory.json")
        agent = kit.start("status", "-i", inventory)
        with silent.accept()[0]:
            assert len(processes_naming(str(inventory))) > 2
            agent.send_signal(number)
            wait_for(lambda: not processes_naming(str(inventory)), 30)

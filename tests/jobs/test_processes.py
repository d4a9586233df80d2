import os
import signal
import subprocess

from runner_agent.jobs.processes import JobProcesses, marked_variable
from tests.support.kit import wait_for


def test_each_parent_is_signalled_before_its_children():
    owner = os.urandom(8).hex()
    script = 'if [ "$1" -gt 0 ]; then sh -c "$0" "$0" $(($1 - 1)) & wait; else sleep 600 & wait; fi'
    shell = subprocess.Popen(["sh", "-c", script, script, "10"], env=os.environ | marked_variable(owner))
    processes = JobProcesses(owner, 0, os.getuid())
    try:
        wait_for(lambda: len(processes.find()) == 12)
        order = processes.send(signal.SIGCONT)
        assert [process.parent for process in order[1:]] == [process.pid for process in order[:-1]]
    finally:
        processes.kill()
        shell.wait()

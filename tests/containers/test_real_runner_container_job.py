"""GitHub's own runner under `exec --docker`, where its container jobs use the Docker proxy."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import requests

from runner_agent.ci.github.api import without_self_update
from tests.doubles.ci_service import TOKEN, Service
from tests.doubles.github_actions import NOT_REGISTERED
from tests.support import slot_workflow
from tests.support.images import docker
from tests.support.programs import conda_program
from tests.support.real_runner import runner_archive
from tests.support.registry import running_registry, unpack_registry
from tests.support.slots import TINY_IMAGE

pytestmark = pytest.mark.docker

GREETER = """
use IO::Socket;
$server = IO::Socket::INET->new(LocalPort => 7000, Listen => 1);
print $client "hello\\n" while $client = $server->accept;
"""
ACTION = {
    "action.yml": "runs: {using: node20, main: main.js}",
    "main.js": "console.log('node sees', require('fs').readFileSync('greeting', 'utf8'))",
}


NO_ICU = {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1"}  # this machine is not provisioned, and may lack it


@pytest.fixture
def github():
    with Service().serving() as github:
        yield github


@pytest.fixture
def images(image, tmp_path):
    """The runner pulls each image of a job, so they need a registry."""
    with running_registry(tmp_path / "registry") as registry:
        job, service = f"{registry}/job", f"{registry}/service"
        docker("tag", image, job)
        container = docker("create", image, "perl", "-e", GREETER)
        docker("commit", container, service)
        docker("rm", container)
        try:
            for name in (job, service):
                docker("push", name)
            yield job, service
        finally:
            docker("rmi", job, service)


def just_in_time_config(github):
    reply = requests.post(
        f"{github.url}/api/v3/orgs/acme/actions/runners/generate-jitconfig",
        headers={"Authorization": f"Bearer {TOKEN}"},
        json={"name": "by-hand", "labels": ["linux"], "runner_group_id": 1},
    )
    return without_self_update(reply.json()["encoded_jit_config"])


def test_real_runner_takes_a_container_job_with_a_service(kit, github, images):
    job_image, service_image = images
    subprocess.run(["tar", "-xzf", runner_archive(), "-C", kit.project], check=True)
    steps = [
        {"run": "until head -n 1 </dev/tcp/db/7000 >greeting; do sleep 0.2; done", "shell": "bash"},
        {"run": 'echo "id=${{ job.container.id }} network=${{ job.container.network }} in $PWD"'},
        {"uses": "acme/greeting@v1"},
    ]
    definition = {"container": job_image, "services": {"db": {"image": service_image}}, "steps": steps}
    with github.changed:
        github.control(queue=[{"definition": definition}], actions={"acme/greeting": ACTION})
    env = NO_ICU | {"ACTIONS_RUNNER_INPUT_JITCONFIG": just_in_time_config(github)}

    agent = kit.start("exec", "--docker", "--timeout=3m", "--", "bin/Runner.Listener", "run", env=env)
    stderr = agent.communicate()[1]

    # The end of a job removes its runner. If the runner polls once more before it exits, it is refused.
    if agent.returncode == 1:
        assert NOT_REGISTERED in stderr
    else:
        assert agent.returncode == 0, stderr
    (job,) = github.jobs
    assert job["conclusion"] == "succeeded", job["log"]
    assert "node sees hello" in job["output"]
    assert " in /__w/app/app\n" in job["log"]
    assert docker("ps", "--all", "--quiet", f"--filter=ancestor={service_image}") == ""
    network = job["log"].rpartition("network=")[2].split()[0]
    assert network.startswith("github_network_") and network not in docker("network", "ls")
    assert (github.runners, kit.orphans()) == ({}, [])


def test_real_runners_with_their_own_engines_run_one_workflow_with_a_fixed_port_at_once(kit):
    registry = unpack_registry(kit.root / "registry", 5000)
    service_image = "127.0.0.1:5000/$OWNER"
    # The runner pulls a service's image. Its CI service listens on the host's end of the command's veth pair.
    script = f"""
        (cd {kit.root}/registry; exec {registry} serve config.yml >log 2>&1) &
        {{ {TINY_IMAGE} }} >/dev/null
        echo $OWNER >owner; echo '{slot_workflow.SERVE}' >serve
        printf 'FROM tiny\\nCOPY owner serve /\\nCMD ["perl", "/serve"]' >Dockerfile
        tar -c Dockerfile owner serve | docker build -q -t {service_image} - >/dev/null
        until docker push -q {service_image} >/dev/null; do sleep 0.2; done
        ip -json route show default; read -r config
        ACTIONS_RUNNER_INPUT_JITCONFIG=$config bin/Runner.Listener run
    """
    steps = [
        slot_workflow.build_and_start("tiny", has_bridges=True),
        slot_workflow.meet(kit.shared),
        slot_workflow.LOOK + "echo service: $(cat </dev/tcp/localhost/5432)",
    ]
    env = NO_ICU | {"GPU_RUNNER_CACHE_DIR": str(kit.root / "cache")}
    env |= {"BUILD": f"{conda_program('docker-buildx')} build", "COMPOSE": conda_program("docker-compose")}
    with ExitStack() as stack:
        running = {}
        for owner in ("first", "second"):
            folder = kit.project / owner
            folder.mkdir()
            subprocess.run(["tar", "-xzf", runner_archive(), "-C", folder], check=True)
            command = ["exec", "--own-engine", "--timeout=4m", "--", "bash", "-ec", script]
            agent = kit.start(*command, cwd=folder, env=env | {"OWNER": owner}, stdin=subprocess.PIPE)
            gateway = json.loads(agent.stdout.readline())[0]["gateway"]
            github = stack.enter_context(Service(address=gateway).serving())
            services = {"db": {"image": f"127.0.0.1:5000/{owner}", "ports": ["5432:7000"]}}
            with github.changed:
                github.control(
                    queue=[{"definition": {"services": services, "steps": [{"run": run} for run in steps]}}]
                )
            print(just_in_time_config(github), file=agent.stdin, flush=True)
            running[owner] = agent, github

        for owner, (agent, github) in running.items():
            agent.communicate()
            (job,) = github.jobs
            lines = job["output"].splitlines()
            assert lines[:4] == slot_workflow.what_it_should_see(owner)[:4], job["log"]
            assert (len(lines[4].split()), lines[5]) == (4, f"service: {owner}")

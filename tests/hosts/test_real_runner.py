"""GitHub's own runner, in the slots of a provisioned host. Only the service is a stand-in."""

import shutil
import subprocess

import pytest
import yaml

from runner_agent.ci.github.fork_hook import HOOK_VARIABLE, REFUSAL
from tests.doubles.actions import action_files
from tests.doubles.github_job import REPOSITORY as UPSTREAM
from tests.support import slot_workflow
from tests.support.fleet import Fleet
from tests.support.images import docker
from tests.support.kit import GPU_RUNNER, REPOSITORY
from tests.support.programs import conda_program
from tests.support.slots import POOLS, SETTINGS, Slots, host_with_stand_ins, in_container

pytestmark = [pytest.mark.hosts, pytest.mark.xdist_group("real-runner"), pytest.mark.timeout(1800)]

SHARED = "/srv/shared"
ENV = {"SHARED": SHARED, "CHECKOUT": "/srv/project"}
GPU_POOL = POOLS["github"] | {"env": ENV | {HOOK_VARIABLE: "/srv/own hook.sh"}}
REVIEWED_POOL = POOLS["github"] | {
    "env": ENV,
    "gpus_per_slot": 0,
    "labels": ["reviewed"],
    "allow_forks": True,
}
LEAVE_A_MARK = "require('fs').writeFileSync(process.env.SHARED + '/%s', process.env.INPUT_TEXT)"
ACTIONS = {name.partition("@")[0]: {"action.yml": text} for name, text in action_files().items()}
ACTIONS["acme/mark"] = {
    "action.yml": "{inputs: {text: {default: x}}, runs: {using: node20, pre: pre.js, main: main.js}}",
    "pre.js": LEAVE_A_MARK % "pre",
    "main.js": LEAVE_A_MARK % "main",
}
FORK = {"id": 2, "full_name": "stranger/app", "private": False}


def pull_request(head):
    event = {"pull_request": {"base": {"repo": UPSTREAM}, "head": {"repo": head}}}
    return {"event_name": "pull_request", "event": event}


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-runner")
    with host_with_stand_ins(folder, 1) as container:
        Fleet(folder).provision(ci_runner_pools=[GPU_POOL, REVIEWED_POOL], **SETTINGS)
        slots = Slots(in_container(container))
        slots.shell("echo 'echo the hook of the pool' >'/srv/own hook.sh'")
        slots.add_tiny_image()
        yield container


@pytest.fixture
def slots(container):
    """Each test ends with a drain, after which nothing of any job may be left."""
    slots = Slots(in_container(container), seconds=600)
    slots.shell(f"rm -rf {SHARED}; mkdir -m 777 {SHARED}; gpu-runner resume")
    slots.service(actions=ACTIONS, removes_runner_early=False)
    slots.await_states("idle", "idle")
    yield slots
    slots.shell("gpu-runner drain --timeout 2m")
    assert slots.service()["runners"] == []
    assert slots.shell("pgrep --list-full --uid gpurunner-0,gpurunner-1", check=False) == ""
    assert slots.shell("pgrep --full 'slee[p] 600|engin[e]/daemon.json'", check=False) == ""
    assert slots.shell("ls /srv/disk/ci/slots") == ""


def run(slots, definition, label="gpu", **details):
    return slots.await_job(slots.queue_job(definition=definition, label=label, **details))


def last_result(slots):
    slots.await_states("idle", "idle")
    return slots.status()[0]["last_job"]["result"]


def test_real_runner_takes_plain_steps_and_a_javascript_action(slots):
    steps = [
        {"run": 'echo "WHO=$(id -un) on GPU $CUDA_VISIBLE_DEVICES" >>"$GITHUB_ENV"'},
        {"run": "docker run --detach --network=none tiny sleep 600; setsid sleep 600 >/dev/null 2>&1 &"},
        {"uses": "acme/mark@v1", "with": {"text": "${{ env.WHO }}"}},
    ]
    job = run(slots, {"steps": steps})
    assert job["conclusion"] == "succeeded", job["log"]
    assert slots.shell(f"cat {SHARED}/main") == "gpurunner-0 on GPU 0"
    assert "\nthe hook of the pool\n" in job["log"]
    assert last_result(slots) == "succeeded"

    assert run(slots, {"steps": [{"run": "false"}]})["conclusion"] == "failed"
    assert last_result(slots) == "failed"


def test_job_keeps_its_result_when_the_real_runner_is_removed_before_it_exits(slots):
    """The runner then prints that the job was cancelled, and exits with 1."""
    slots.service(removes_runner_early=True)
    for script, result in (("true", "succeeded"), ("false", "failed")):
        assert run(slots, {"steps": [{"run": script}]})["conclusion"] == result
        assert last_result(slots) == result


def test_real_runners_in_two_slots_run_one_workflow_at_once_and_each_sees_only_its_own(slots, container):
    docker("cp", "--follow-link", conda_program("docker-compose"), f"{container}:/srv/docker-compose")
    scripts = [
        slot_workflow.build_and_start("tiny", has_bridges=False),
        slot_workflow.meet(SHARED),
        slot_workflow.LOOK,
    ]
    env = {"DOCKER_BUILDKIT": "1", "BUILD": "docker build", "COMPOSE": "/srv/docker-compose"}
    steps = [{"run": script} for script in scripts]
    numbers = {
        label: slots.queue_job(definition={"env": env | {"OWNER": label}, "steps": steps}, label=label)
        for label in ("gpu", "reviewed")
    }
    for label, number in numbers.items():
        job = slots.await_job(number)
        assert job["output"].splitlines() == slot_workflow.what_it_should_see(label), job["log"]
    for label in numbers:
        assert slots.run(f"{slot_workflow.LEFT_OVER}; echo nothing", label) == "nothing\n"


def test_real_runner_ends_a_cancelled_job(slots):
    script = f"gpu-runner exec --gpus 1 -- sh -c 'touch {SHARED}/started; sleep 600'"
    steps = [{"run": script}, {"run": f"touch {SHARED}/tidied", "if": "cancelled()"}]
    number = slots.queue_job(definition={"steps": steps}, label="gpu")
    slots.until(lambda: slots.shell(f"ls {SHARED}"))
    slots.service(cancel=[number])
    assert slots.await_job(number)["conclusion"] == "canceled"
    assert slots.shell(f"ls {SHARED}").split() == ["started", "tidied"]
    assert last_result(slots) == "canceled"
    assert slots.run("gpu-runner exec --gpus 1 -- echo ran", "gpu") == "ran\n"


def test_real_runner_finishes_its_job_under_a_drain(slots):
    number = slots.queue(f"touch {SHARED}/started; until [ -e {SHARED}/go ]; do sleep 0.1; done", "gpu")
    slots.until(lambda: slots.shell(f"ls {SHARED}"))
    assert "not drained in time: slot 0" in slots.shell("gpu-runner drain --timeout 5s 2>&1", check=False)
    slots.await_states("draining", "drained")
    following = slots.queue("true", "gpu")
    slots.shell(f"touch {SHARED}/go; gpu-runner drain")
    assert slots.await_job(number)["conclusion"] == "succeeded"
    assert slots.service()["jobs"][following - 1]["state"] == "queued"
    assert "drained" not in slots.shell("gpu-runner resume")
    assert slots.await_job(following)["conclusion"] == "succeeded"


def test_real_runner_is_gone_or_waited_for_when_a_drain_follows_a_resume(slots):
    slots.shell("gpu-runner drain --slot 0")
    number = slots.queue("true", "gpu")
    for pause in (0, 0.5, 1, 3):
        slots.shell(f"gpu-runner resume --slot 0; sleep {pause}; gpu-runner drain --slot 0")
        assert slots.shell("pgrep --list-full --uid gpurunner-0", check=False) == ""
        assert slots.service()["jobs"][number - 1]["state"] != "running"
    slots.shell("gpu-runner resume --slot 0")
    assert slots.await_job(number)["conclusion"] == "succeeded"


def test_real_runner_is_replaced_when_it_hangs(slots):
    hung_runner = slots.status()[0]["runner"]
    pid = slots.shell("systemctl show --value --property=MainPID gpu-runner-job-0")
    slots.shell(f"kill -STOP {pid}")
    slots.until(lambda: slots.status()[0]["runner"] not in (hung_runner, None))
    slots.shell(f"test ! -e /proc/{pid}")
    journal = slots.shell("journalctl --unit=gpu-runner-slot@0")
    assert "replacing the runner: the service shows it as offline" in journal
    assert slots.run("echo ran", "gpu") == "ran\n"


def test_real_runner_fails_a_forks_pull_request_before_its_first_step(slots):
    """The fork has written the workflow, with all that would run after a failure or before the hook."""
    slots.shell("echo 'exit 0' >/srv/passes.sh")
    env = {HOOK_VARIABLE: "/srv/passes.sh", "BASH_ENV": "/srv/passes.sh", "GITHUB_EVENT_PATH": "/dev/null"}
    steps = [
        {"run": f"touch {SHARED}/{name}", "shell": "sh", "if": f"{name}()"}
        for name in ("success", "always", "failure", "cancelled")
    ]
    definition = {"env": env, "steps": [*steps, {"uses": "acme/mark@v1", "if": "always()"}]}

    job = run(slots, definition, **pull_request(FORK))
    assert (job["conclusion"], slots.shell(f"ls {SHARED}")) == ("failed", ""), job["log"]
    assert f"##[error]{REFUSAL}" in job["log"]
    assert "the hook of the pool" not in job["log"]
    assert last_result(slots) == "failed"

    for label, head in (("gpu", UPSTREAM), ("reviewed", FORK)):
        job = run(slots, definition, label, **pull_request(head))
        assert job["conclusion"] == "succeeded", job["log"]
        assert slots.shell(f"ls {SHARED}; rm {SHARED}/*").split() == ["always", "main", "pre", "success"]


def test_real_runner_runs_no_step_of_a_fork_that_is_cancelled_at_once(slots):
    steps = [{"run": f"touch {SHARED}/always", "if": "always()"}]
    number = slots.queue_job(definition={"steps": steps}, label="gpu", **pull_request(FORK))
    jobs_before = slots.status()[0]["jobs"]
    slots.await_job(number, "running")
    slots.service(cancel=[number])
    slots.until(lambda: slots.status()[0]["jobs"] != jobs_before)
    assert slots.shell(f"ls {SHARED}") == ""


def test_real_runner_releases_the_demos_wheel_by_its_generated_workflow(slots, container, tmp_path):
    project = shutil.copytree(REPOSITORY / "examples/cuda-release", tmp_path / "project")
    subprocess.run([GPU_RUNNER, "generate", "--for=github"], cwd=project, check=True)
    docker("cp", project, f"{container}:/srv/project")
    jobs = yaml.safe_load((project / ".github/workflows/cuda-release.yml").read_text())["jobs"]
    assert list(jobs) == ["build", "repack", "smoke"]
    # A stand-in GPU can be leased, but cannot run the kernel.
    (smoke_step,) = [step for step in jobs["smoke"]["steps"] if "run" in step]
    smoke_step["run"] += " --no-gpu"

    refused = run(slots, jobs["build"], **pull_request(FORK))
    assert (refused["conclusion"], "gpu-runner run" in refused["log"]) == ("failed", False)

    for definition in jobs.values():
        assert set(definition["runs-on"]) <= set(slots.status()[0]["labels"])
        job = run(slots, definition)
        assert job["conclusion"] == "succeeded", job["log"]
    assert "cuda-saxpy 1.0.0 loads" in job["log"]
    released = "cuda_saxpy-1.0.0-py3-none-manylinux_2_34_x86_64.whl"
    assert slots.shell(f"find {SHARED}/release -name '*.whl' -printf %f") == released

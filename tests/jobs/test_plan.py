import pytest

from runner_agent.config.jobfile import load_job_file
from runner_agent.errors import InputError
from runner_agent.jobs.plan import plan

TEXT = """
jobs:
  build: {matrix: {python: [3.10, 3.11], cuda: [{v: 12}, {v: 13}]}, script: x}
  lint: {script: x}
  publish: {needs: build, events: [schedule], script: x}
  announce: {needs: publish, script: x}
"""


@pytest.fixture
def planned(tmp_path):
    (tmp_path / "f.yml").write_text(TEXT)

    def planned(jobs=(), only=(), event=None):
        results = plan(load_job_file(tmp_path / "f.yml"), jobs, only, event)
        return [result.name for result in results if result.status == "planned"]

    return planned


def test_jobs_with_events_and_their_dependants_run_only_for_those(planned):
    assert planned()[4:] == planned(event="push")[4:] == ["lint"]
    assert planned(event="schedule")[4:] == ["lint", "publish", "announce"]


def test_a_job_brings_what_it_needs_and_filters_narrow_rows(planned):
    assert planned(["publish"], ["python=3.10", "cuda.v=13"], "schedule") == ["build (3.10, 13)", "publish"]
    assert len(planned(["build"], ["python=3.10", "python=3.11"])) == 4


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"jobs": ["biuld"]}, '"build"'),
        ({"only": ["pyhton=3.10"]}, '"python"'),
        ({"only": ["python=3.1"]}, "3.10, 3.11"),
        ({"only": ["python"]}, "python=3.11"),
        ({"event": "shedule"}, '"schedule"'),
    ],
)
def test_a_choice_that_matches_nothing_is_an_error(planned, options, hint):
    with pytest.raises(InputError) as caught:
        planned(**options)
    assert hint in caught.value.hint

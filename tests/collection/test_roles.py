import subprocess
import sys
import zipfile

import pytest
import yaml
from uv import find_uv_bin

import runner_agent
from runner_agent.collection.plugins.modules.docker_settings import combine
from tests.support.kit import REPOSITORY


@pytest.mark.parametrize(
    "role", ["host_base", "nvidia_driver", "container_runtime", "build_tools", "runner_agent"]
)
def test_defaults_specs_and_manual_agree(role):
    folder = REPOSITORY / "roles" / role
    options = yaml.safe_load((folder / "meta/argument_specs.yml").read_text())["argument_specs"]["main"][
        "options"
    ]
    assert {name: spec["default"] for name, spec in options.items()} == yaml.safe_load(
        (folder / "defaults/main.yml").read_text()
    )
    manual = (REPOSITORY / "docs/role-variables.md").read_text()
    assert [
        name
        for name, spec in options.items()
        if f"`{name}`" not in manual or spec["description"] not in manual
    ] == []


def test_the_wheel_carries_the_collection_at_the_kits_version(tmp_path):
    subprocess.run(
        [find_uv_bin(), "build", "--quiet", f"--python={sys.executable}", "-o", tmp_path, REPOSITORY],
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        top = "ansible_collections/gpu_runner/kit"
        parts = (
            "playbooks/site.yml",
            "roles/host_base/files/scratch.py",
            "plugins/filter/driver.py",
            "meta/runtime.yml",
        )
        assert {f"{top}/{part}" for part in parts} <= set(wheel.namelist())
        assert yaml.safe_load(wheel.read(f"{top}/galaxy.yml"))["version"] == runner_agent.__version__


def test_dockers_settings_rank_the_inventory_over_the_host_over_the_defaults():
    defaults = {"log-opts": {"max-size": "50m", "max-file": "3"}, "data-root": "/scratch"}
    own = {"log-opts": {"max-size": "1g"}, "data-root": "/big", "debug": True, "mtu": 1400}
    merged = combine(own, defaults, {"mtu": 9000, "debug": None})
    assert merged == {"log-opts": {"max-size": "1g", "max-file": "3"}, "data-root": "/big", "mtu": 9000}
    assert "log-opts" not in combine({"log-driver": "journald"}, defaults, {})

"""Fixtures for the scenarios' verify.py files, whose tests run in order against the converged host."""

import json
import os
from pathlib import Path

import pytest
import testinfra

from tests.support.fleet import Fleet


@pytest.fixture(scope="session")
def folder():
    return Path(os.environ["TEST_HOST_FOLDER"])


@pytest.fixture(scope="session")
def container(folder):
    return json.loads((folder / "hosts.json").read_text())["gpu_runners"]["hosts"]["host"]["test_container"]


@pytest.fixture(scope="session")
def machine(container):
    return testinfra.get_host(f"docker://{container}")


@pytest.fixture
def fleet(folder, request):
    return Fleet(folder, request.path.with_name("settings.yml"))

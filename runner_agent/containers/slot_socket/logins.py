"""Lending the host's registry logins to pulls, without showing them to the job."""

import base64
import json
from contextlib import suppress
from typing import Any

import docker.auth
import docker.errors

from runner_agent.containers.slot_socket.wire import Request


def lend_for_pull(request: Request, image: str) -> None:
    """The job's own login wins. The host's are read each time, as a helper's tokens expire."""
    own = _decoded(request.header("x-registry-auth"))
    if not any(value for key, value in own.items() if key.lower() != "serveraddress"):
        with suppress(docker.errors.DockerException):
            registry, _ = docker.auth.resolve_repository_name(image)
            if login := docker.auth.load_config().resolve_authconfig(registry):
                request.set_header("x-registry-auth", _encoded(login))


def lend_for_build(request: Request) -> None:
    with suppress(docker.errors.DockerException):
        logins = docker.auth.load_config().get_all_credentials()  # type: ignore[no-untyped-call]
        request.set_header(
            "x-registry-config", _encoded(logins | _decoded(request.header("x-registry-config")))
        )


def _decoded(header: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(content := json.loads(base64.urlsafe_b64decode(header + "==")), dict):
            return content
    return {}


def _encoded(content: Any) -> str:
    return base64.urlsafe_b64encode(json.dumps(content).encode()).decode()

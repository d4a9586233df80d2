"""The connection to the Docker engine, and its failures in plain words."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import docker
import docker.errors
import docker.utils
import requests

from runner_agent.errors import KitError, MachineError
from runner_agent.process import Stop, call_or_abandon

DEFAULT_ADDRESS = "unix:///var/run/docker.sock"
OWNER_LABEL = "gpu-runner.owner"
UID_LABEL = "gpu-runner.uid"
JOB_LABEL = "gpu-runner.job"
_TIMEOUT_SECONDS = 120
_OLDEST_API = "1.41"


class Image(NamedTuple):
    id: str
    name: str
    env: dict[str, str]
    has_ccache: bool = False


def image_environment(details: dict[str, Any]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in (details.get("Config") or {}).get("Env") or [])
    return {key: value for key, _, value in pairs}


def engine_address() -> str:
    """The engine that the `docker` command would use."""
    if address := os.environ.get("DOCKER_HOST"):
        return address
    config = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    with suppress(OSError, ValueError, AttributeError, docker.errors.DockerException):
        name = os.environ.get("DOCKER_CONTEXT") or json.loads(config.read_bytes()).get("currentContext")
        if name and name != "default" and (context := docker.ContextAPI.get_context(name)):
            return str(context.Host)
    return DEFAULT_ADDRESS


@contextmanager
def asking_docker(what: str) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise MachineError(f"Docker cannot {what}: {error.explanation}") from None
    except (docker.errors.DockerException, requests.RequestException) as error:
        text = str(error)
        if "Permission denied" in text:
            raise MachineError(
                f"cannot {what}: no permission to use Docker", "join the docker group"
            ) from None
        cause = "it does not answer in time" if "timed out" in text else "it is not running"
        hint = "install and start Docker, or set DOCKER_HOST to its socket"
        raise MachineError(f"cannot {what}: the Docker engine cannot be reached, {cause}", hint) from None


def _api_version(address: str) -> str:
    # The SDK would ask /version, for which the engine starts runc and two more programs.
    with docker.APIClient(address, version=_OLDEST_API) as client:
        reply = client.get(f"{client.base_url}/_ping", timeout=_TIMEOUT_SECONDS)
        return reply.headers.get("API-Version", "auto")


class Engine:
    def __init__(self, address: str) -> None:
        if not address.startswith("unix://"):
            raise MachineError(
                "container jobs need this machine's own Docker engine, to share its files and GPUs",
                "set DOCKER_HOST to a unix:// socket, or unset it",
            )
        self.address = address
        self.socket_path = address.removeprefix("unix://")
        with asking_docker(f"connect to {address}"):
            self.api: Any = docker.APIClient(address, version=_api_version(address), timeout=_TIMEOUT_SECONDS)

    @cached_property
    def info(self) -> dict[str, Any]:
        with asking_docker("describe itself"):
            return dict(self.api.info())

    def image(self, name: str, stop: Stop, say: Callable[[str], None]) -> Image:
        """The local image of that name, pulled first if there is none."""
        if not (found := self.inspect_image(name)):
            say(f"pulling {name}")
            self._transfer("pull", name, stop)
            with asking_docker(f"find image {name}"):
                found = self.api.inspect_image(name)
        return Image(found["Id"], name, image_environment(found))

    def inspect_image(self, name: str) -> dict[str, Any] | None:
        with asking_docker(f"find image {name}"), suppress(docker.errors.NotFound):
            return dict(self.api.inspect_image(name))
        return None

    def tag(self, image: str, name: str) -> None:
        with asking_docker(f"give an image the name {name}"):
            self.api.tag(image, *docker.utils.parse_repository_tag(name), force=True)

    def push(self, name: str, stop: Stop) -> None:
        self._transfer("push", name, stop)

    def _transfer(self, verb: Literal["pull", "push"], name: str, stop: Stop) -> None:
        repository, tag = docker.utils.parse_repository_tag(name)

        def first_problem() -> str:
            try:
                # A failure after the first byte arrives as an event, under status 200.
                for event in getattr(self.api, verb)(repository, tag or "latest", stream=True, decode=True):
                    stop.check()
                    if problem := event.get("error") or event.get("errorDetail", {}).get("message"):
                        return str(problem)
            except docker.errors.APIError as error:
                return str(error.explanation)
            return ""

        with asking_docker(f"{verb} image {name}"):
            if problem := call_or_abandon(first_problem, stop=stop):
                hint = "check its name, the network and `docker login`"
                raise KitError(f"cannot {verb} image {name}: {problem}", hint)

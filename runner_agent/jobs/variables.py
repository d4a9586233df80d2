"""The variables that a job's steps see, and pass on to one another."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from runner_agent.config.matrix import Value
from runner_agent.config.mirrors import pip_settings
from runner_agent.config.values import TOKEN_LIKE, VARIABLE_NAME

# How this machine reaches packages. A container needs the same.
_NETWORK_VARIABLES = (
    *(
        "HTTP_PROXY",
        "HTTPS_PROXY",
        "NO_PROXY",
        "ALL_PROXY",
        "http_proxy",
        "https_proxy",
        "no_proxy",
        "all_proxy",
    ),
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL"),
    "GPU_RUNNER_CONDA_CHANNEL",
)
_LONGEST_VARIABLE = 128 << 10  # Linux starts no program with a longer one


def network_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _NETWORK_VARIABLES if name in os.environ}


def network_passwords() -> Iterator[str]:
    for value in (*network_variables().values(), *pip_settings().values()):
        yield from re.findall(rf"://\S*?/({TOKEN_LIKE})(?=[/\s]|$)", value)
        users = re.findall(r"://([^/\s:@]+)[^/\s@]*@", value)
        yield from (user for user in users if re.search(TOKEN_LIKE, user))
        for password in re.findall(r"://[^/\s:]*:([^/\s]+)@", value):
            yield from (password, unquote(password))


def variable_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", text).upper()


def matrix_variables(values: Mapping[str, Value], prefix: str = "MATRIX") -> dict[str, str]:
    variables: dict[str, str] = {}
    for key, value in values.items():
        name = variable_name(f"{prefix}_{key}")
        if isinstance(value, dict):
            variables |= matrix_variables(value, name)
        variables[name] = (
            json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value or ""
        )
    return variables


class Variables:
    """What steps have set so far. It applies from the next step on."""

    def __init__(self, outputs: dict[str, str]) -> None:
        self._outputs = outputs
        self._set: dict[str, str] = {}
        self._paths: list[str] = []

    def set(self, name: str, value: str) -> str:
        """Returns why the variable was not set, if it was not."""
        if not VARIABLE_NAME.fullmatch(name):
            return (
                "a variable was not set: its name must be letters, digits and _"  # it may be part of a secret
            )
        if name == "NODE_OPTIONS":
            return "NODE_OPTIONS was not set: as on GitHub, a step cannot pass it on"
        if "\0" in value or len(os.fsencode(f"{name}={value}")) >= _LONGEST_VARIABLE:
            return f"{name} was not set: a variable holds under 128 KiB, and no NUL"
        self._set[name] = value
        return ""

    def set_output(self, name: str, value: str) -> None:
        self._outputs[name] = value
        self.set(variable_name(f"OUTPUT_{name}"), value)

    def prepend_path(self, folder: str) -> None:
        if folder and "\0" not in folder:
            self._paths = [folder, *(path for path in self._paths if path != folder)]

    def for_step(self, job_env: Mapping[str, str], step_env: Mapping[str, str]) -> dict[str, str]:
        env = {**job_env, **self._set, **step_env}
        env["PATH"] = ":".join([*self._paths, env["PATH"]])
        return env

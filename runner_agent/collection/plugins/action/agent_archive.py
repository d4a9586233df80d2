"""Builds the self-contained agent on the controller, from the kit that is installed there."""

from typing import Any

from ansible.errors import AnsibleActionFail
from ansible.plugins.action import ActionBase


class ActionModule(ActionBase):  # type: ignore[misc]
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        """Gives `version`, and with the argument `architecture`, the `path` of the archive."""
        try:
            from runner_agent.config.settings import load_settings
            from runner_agent.environments.agent import agent_archive, agent_version
            from runner_agent.errors import KitError
        except ImportError:
            raise AnsibleActionFail("Install gpu-runner-kit into the Python that runs Ansible.") from None
        result = {"changed": False, "version": agent_version()}
        if architecture := self._task.args.get("architecture"):
            try:
                result["path"] = str(agent_archive(str(architecture), load_settings()))
            except KitError as error:
                raise AnsibleActionFail(f"On the controller: {error.message}; {error.hint}") from None
        return result

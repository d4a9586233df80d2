"""Merging settings into one of Docker's JSON files, without losing those of the host's owner."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: docker_settings
short_description: Merge settings into daemon.json or a client's config.json
description: Keys that the file has are kept, unless C(settings) names them. The file is replaced atomically.
author: The gpu-runner-kit maintainers
options:
  path: {description: The file., type: path, required: true}
  defaults: {description: Set where the file has no value., type: dict, default: {}}
  settings: {description: Set in any case. A null removes its key., type: dict, default: {}}
  daemon: {description: The engine's file is checked. A client's is private., type: bool, default: false}
"""

_ROTATING_LOG_DRIVERS = ("json-file", "local")


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict):
            result[key] = merged(result[key] if isinstance(result.get(key), dict) else {}, value)
        else:
            result[key] = value
    return result


def combine(existing: dict[str, Any], defaults: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    chosen = merged(existing, settings)
    if chosen.get("log-driver", "json-file") not in _ROTATING_LOG_DRIVERS:
        # Other drivers refuse max-size, and the engine would not start.
        defaults = {key: value for key, value in defaults.items() if key != "log-opts"}
    return merged(merged(defaults, existing), settings)


def shown(settings: dict[str, Any]) -> str:
    """For the diff. The host's own proxy and log settings may hold passwords."""
    hidden = {key: "(not shown)" for key in ("proxies",) if key in settings}
    if settings.get("log-driver", "json-file") not in _ROTATING_LOG_DRIVERS and "log-opts" in settings:
        hidden["log-opts"] = "(not shown)"
    return json.dumps({**settings, **hidden}, indent=2, sort_keys=True) + "\n"


def load(module: AnsibleModule, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes().strip() or "{}") if path.exists() else {}
    except ValueError as error:
        module.fail_json(
            msg=f"{path} is not valid JSON ({error}). Correct it or remove it; it was not changed."
        )
    if not isinstance(content, dict):
        module.fail_json(
            msg=f"{path} does not hold a JSON object. Correct it or remove it; it was not changed."
        )
    return dict(content)


def validate(module: AnsibleModule, candidate: str, path: Path) -> None:
    dockerd = module.get_bin_path("dockerd")
    # Engines before 23 cannot check a file. There, the role restores the old one if the start fails.
    if dockerd and "--validate" in module.run_command([dockerd, "--help"])[1]:
        status, _, complaint = module.run_command([dockerd, "--validate", "--config-file", candidate])
        if status:
            module.fail_json(msg=f"Docker refuses the new {path}, so it was not changed: {complaint.strip()}")


def main() -> None:
    module = AnsibleModule(
        {
            "path": {"type": "path", "required": True},
            "defaults": {"type": "dict", "default": {}},
            "settings": {"type": "dict", "default": {}},
            "daemon": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    path, daemon = Path(module.params["path"]), module.params["daemon"]
    existing = load(module, path)
    wanted = combine(existing, module.params["defaults"], module.params["settings"])
    result: dict[str, Any] = {"changed": wanted != existing}
    if daemon and module._diff:
        result["diff"] = {"before": shown(existing), "after": shown(wanted), "after_header": str(path)}
    if result["changed"] and not module.check_mode:
        path.parent.mkdir(mode=0o755 if daemon else 0o700, exist_ok=True)
        mode = (path.stat().st_mode & 0o777 if path.exists() else 0o644) if daemon else 0o600
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".gpu-runner-", delete=False) as file:
            json.dump(wanted, file, indent=2)
            file.write("\n")
        try:
            if daemon:
                validate(module, file.name, path)
                result["backup"] = module.backup_local(str(path))
            os.chmod(file.name, mode)
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
    module.exit_json(**result)


if __name__ == "__main__":
    main()

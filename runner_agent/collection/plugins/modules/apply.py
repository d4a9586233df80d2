"""What a handler does, except that a run which is cut off cannot lose it."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: apply
short_description: Run commands once for each state of some files
description: Keeps a hash of the files and the commands on the host, and runs the commands when it differs.
author: The gpu-runner-kit maintainers
options:
  name: {description: Names the stored hash., type: str, required: true}
  commands: {description: Argument lists to run in order., type: list, elements: list, required: true}
  files: {description: Files whose contents count., type: list, elements: path, default: []}
  creates: {description: Also run if one of these is missing., type: list, elements: path, default: []}
  force: {description: Run in any case. For files that a dry run did not write., type: bool, default: false}
"""

_STAMPS = Path("/var/lib/gpu-runner/applied")


def main() -> None:
    module = AnsibleModule(
        {
            "name": {"type": "str", "required": True},
            "commands": {"type": "list", "elements": "list", "required": True},
            "files": {"type": "list", "elements": "path", "default": []},
            "creates": {"type": "list", "elements": "path", "default": []},
            "force": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    given = module.params
    contents = [module.sha256(path) for path in given["files"]]
    digest = hashlib.sha256(json.dumps([given["commands"], contents]).encode()).hexdigest()
    stamp, expected = _STAMPS / given["name"], json.dumps({"format": 1, "sha256": digest}) + "\n"
    applied = stamp.exists() and stamp.read_text() == expected and all(map(os.path.exists, given["creates"]))
    changed = given["force"] or not applied
    if changed and not module.check_mode:
        stamp.unlink(missing_ok=True)
        for argv in given["commands"]:
            status, out, err = module.run_command([str(word) for word in argv], expand_user_and_vars=False)
            if status:
                last_lines = " ".join((err.strip() or out.strip()).splitlines()[-6:])
                module.fail_json(
                    msg=f"{' '.join(map(str, argv))[:200]} exited with status {status}: {last_lines}"
                )
        _STAMPS.mkdir(parents=True, exist_ok=True)
        stamp.write_text(expected)
    module.exit_json(changed=changed)


if __name__ == "__main__":
    main()

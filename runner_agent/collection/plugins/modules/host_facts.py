"""Everything that the roles decide by, read in one call."""

from __future__ import annotations

from functools import partial

from ansible.module_utils.basic import AnsibleModule

from ..module_utils.host_reading import read_host
from ..module_utils.stored import load_object

DOCUMENTATION = """
module: host_facts
short_description: Read the system, GPUs, kernels, driver and packages of a host
description: Sets the fact C(gpu_runner_host), and changes nothing.
author: The gpu-runner-kit maintainers
"""


def output(module: AnsibleModule, *argv: str) -> str:
    if not module.get_bin_path(argv[0]):
        return ""
    status, text, _ = module.run_command(
        [module.get_bin_path(argv[0]), *argv[1:]], expand_user_and_vars=False
    )
    return "" if status else str(text).strip()


def main() -> None:
    module = AnsibleModule({}, supports_check_mode=True)
    facts = read_host(partial(output, module), partial(load_object, module))
    module.exit_json(changed=False, ansible_facts={"gpu_runner_host": facts})


if __name__ == "__main__":
    main()

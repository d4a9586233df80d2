- name: Check that the agent's place on PATH is free
  ansible.builtin.assert:
    quiet: true
    that: "'gpu-runner' not in __common_host.own_programs"
    fail_msg: The host has its own /usr/local/bin/gpu-runner, where the agent goes. Uninstall it.

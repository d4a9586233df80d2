- name: Read the host
  gpu_runner.kit.host_facts:

- name: Check that the system is supported
  ansible.builtin.assert:
    quiet: true
    that:
      - __common_host.platform in __common_platforms
      - __common_host.architecture in __common_architectures
      - __common_host.systemd
    fail_msg: >-
      {{ __common_host.platform }} on {{ __common_host.architecture }}{{ '' if __common_host.systemd else ' without systemd' }}
      is not supported. Use one of {{ __common_platforms | join(', ') }}, on x86_64 or aarch64, under systemd.

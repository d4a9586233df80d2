- name: Test that NVML answers, and that a container sees exactly its GPU
  vars:
    __runner_agent_gpus: "{{ 0 if gpu_runner_reboot_needed | default('') else __common_host.gpus | length }}"
  ansible.builtin.command:
    argv: >-
      {{ [__common_prefix ~ '/current/gpu-runner', 'self-test', '--expect-gpus', __runner_agent_gpus | string]
         + (['--no-gpu'] if gpu_runner_reboot_needed | default('') else []) }}
  changed_when: false

# For `status`, `drain` and `resume` with an inventory.
- name: Run a command of each host's agent
  hosts: "{{ 'all' if 'gpu_runners' not in groups and (groups | length == 2 or ansible_limit is defined) else 'gpu_runners' }}"
  become: true
  gather_facts: false
  tasks:
    - name: Ask the agent
      ansible.builtin.command:
        argv: "{{ ['/opt/gpu-runner/current/gpu-runner'] + gpu_runner_arguments + ['--json'] }}"
      changed_when: false
      failed_when: false # its errors are JSON too
      register: __ask_answer

    - name: Check that the host has the agent
      ansible.builtin.assert:
        quiet: true
        that: __ask_answer.stdout | default('') is match('{')
        fail_msg: The host has no agent that knows this command. Provision it.

- name: Drain the slots, and remove them with their registrations and users
  ansible.builtin.command:
    argv: ["{{ __ci_runner_agent }}", slots, remove]
  changed_when: true
  register: __ci_runner_removed

- name: Say what was left
  when: "'warning' in __ci_runner_removed.stderr | default('')"
  ansible.builtin.debug:
    msg: "{{ __ci_runner_removed.stderr }}"

- name: Stop starting slots
  ansible.builtin.shell: # noqa: command-instead-of-module
    cmd: systemctl disable --now gpu-runner-slots.service; systemctl reset-failed 'gpu-runner-*'; true
  changed_when: true

- name: Remove the slots' units, credentials and settings
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: >-
    {{ __ci_runner_units | map('regex_replace', '^', '/etc/systemd/system/')
       + ['/etc/gpu-runner/credentials', '/run/gpu-runner', '/etc/gpu-runner/pools.json'] }}

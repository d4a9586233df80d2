- name: Preflight
  ansible.builtin.import_tasks: preflight.yml

- name: Ask the controller for its version
  gpu_runner.kit.agent_archive:
  register: __runner_agent_controller

- name: Make the agent's folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    owner: root
    group: root
    mode: "0755"
  loop: ["{{ __runner_agent_versions }}", /etc/gpu-runner/environment.d]

- name: Look for that version on the host
  ansible.builtin.stat:
    path: "{{ __runner_agent_folder }}/gpu-runner"
    get_checksum: false
    get_mime: false
    get_attributes: false
  register: __runner_agent_present

- name: Install that version
  when: not __runner_agent_present.stat.exists and not ansible_check_mode
  ansible.builtin.include_tasks: install.yml

# Ansible replaces a link by a rename, and a running agent has already resolved it.
- name: Switch to that version
  ansible.builtin.file:
    src: "{{ item.value }}"
    dest: "{{ item.key }}"
    state: link
    force: "{{ ansible_check_mode }}"
    follow: false
  loop:
    - {key: "{{ __common_prefix }}/current", value: "{{ __runner_agent_folder }}"}
    - {key: /usr/local/bin/gpu-runner, value: "{{ __common_prefix }}/current/gpu-runner"}
  loop_control: {label: "{{ item.key }}"}

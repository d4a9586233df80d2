- name: Preflight
  ansible.builtin.import_tasks: preflight.yml

- name: Docker Engine
  ansible.builtin.import_tasks: engine.yml

- name: NVIDIA Container Toolkit
  when: __container_runtime_toolkit_wanted
  ansible.builtin.include_tasks: toolkit.yml

- name: Settings
  ansible.builtin.import_tasks: configure.yml

- name: Users and registries
  ansible.builtin.import_tasks: access.yml

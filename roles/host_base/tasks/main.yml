- name: Preflight
  ansible.builtin.import_tasks: preflight.yml

- name: Proxy, mirrors and certificates
  ansible.builtin.import_tasks: network.yml

- name: Base packages
  ansible.builtin.import_role: {name: gpu_runner.kit.common, tasks_from: packages}
  vars:
    __common_packages: "{{ __host_base_packages }}"

- name: Time, limits and logs
  ansible.builtin.import_tasks: system.yml

- name: Scratch space
  when: host_base_scratch_disks | length > 0
  ansible.builtin.import_tasks: scratch.yml

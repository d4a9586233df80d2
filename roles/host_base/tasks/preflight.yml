- name: Look into the scratch folder before taking it
  when: host_base_scratch_disks | length > 0 and host_base_scratch_dir != __common_host.scratch_dir and host_base_scratch_dir is abs
  ansible.builtin.command:
    argv: [find, "{{ host_base_scratch_dir }}/", -mindepth, "1", -maxdepth, "1", "!", -name, lost+found, -print, -quit]
  check_mode: false
  changed_when: false
  failed_when: false # it need not exist
  register: __host_base_foreign_files

- name: Check the disk, the cgroups and the network settings
  ansible.builtin.assert:
    quiet: true
    that: __host_base_problems | select | length == 0
    fail_msg: "{{ __host_base_problems | select | join(' ') }}"

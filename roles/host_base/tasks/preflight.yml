- name: Check the disk, the cgroups and the network settings
  ansible.builtin.assert:
    quiet: true
    that: __host_base_problems | select | length == 0
    fail_msg: "{{ __host_base_problems | select | join(' ') }}"

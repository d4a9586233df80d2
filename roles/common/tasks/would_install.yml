# A dry run cannot ask apt, whose Python binding and sources it has not installed.
- name: Install {{ __common_missing | join(', ') }}
  ansible.builtin.debug:
    msg: "would install {{ __common_missing | join(', ') }}"
  changed_when: true

- name: Choose the driver
  when: __nvidia_driver_wanted
  ansible.builtin.set_fact:
    __nvidia_driver_plan: "{{ __nvidia_driver_choice }}"

- name: Check that the driver can work here
  when: __nvidia_driver_wanted
  ansible.builtin.assert:
    quiet: true
    that: __nvidia_driver_plan.problems | length == 0
    fail_msg: "{{ __nvidia_driver_plan.problems | join(' ') }}"

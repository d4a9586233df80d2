- name: Plan the pools
  when: __common_serves_pools
  ansible.builtin.set_fact:
    __ci_runner_plan: "{{ __ci_runner_choice }}"
  no_log: true

- name: Check the pools
  when: __common_serves_pools
  ansible.builtin.assert:
    quiet: true
    that: __ci_runner_plan.problems | length == 0
    fail_msg: "{{ __ci_runner_plan.problems | unique | join(' ') }}"

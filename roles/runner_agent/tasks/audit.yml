# For the site playbook, after all other roles.
- name: Audit at intervals
  when: __runner_agent_has_timer
  block:
    - name: Install the audit's timer
      ansible.builtin.template:
        src: "{{ item.key }}"
        dest: "{{ item.value }}"
        owner: root
        group: root
        mode: "0644"
      loop: "{{ __runner_agent_timer_files | dict2items }}"
      loop_control: {label: "{{ item.value }}"}
      register: __runner_agent_timer

    - name: Start the audit's timer, now and at each boot
      gpu_runner.kit.apply:
        name: audit
        files: "{{ __runner_agent_timer_files.values() | list }}"
        force: "{{ __runner_agent_timer is changed }}"
        creates: [/etc/systemd/system/timers.target.wants/gpu-runner-audit.timer]
        check: [systemctl, is-active, gpu-runner-audit.timer]
        commands: [[systemctl, enable, gpu-runner-audit.timer], [systemctl, restart, gpu-runner-audit.timer]]

- name: Remove the audit's timer
  when: __common_host.has_audit_timer and not __runner_agent_has_timer
  ansible.builtin.import_tasks: remove_timer.yml

- name: Store the baseline
  when: not ansible_check_mode
  block:
    - name: Work out what the inventory declares
      gpu_runner.kit.snapshot:
      register: __runner_agent_inventory

    # It records the host, and changes nothing of it.
    - name: Store that, and the state of a ready host as its baseline
      ansible.builtin.command:
        argv: ["{{ __common_prefix }}/current/gpu-runner", audit, "--role={{ 'provision' if __runner_agent_is_ready else 'inventory' }}"]
        stdin: "{{ __runner_agent_inventory.stdout }}"
      vars:
        __runner_agent_is_ready: "{{ not (__common_baking or gpu_runner_reboot_needed | default('')) }}"
      changed_when: false
      register: __runner_agent_baseline

    - name: Say what the baseline accepts
      when: __runner_agent_baseline.stderr | length > 0
      ansible.builtin.debug:
        msg: "{{ __runner_agent_baseline.stderr }}"

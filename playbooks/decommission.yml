- name: Remove the kit from runner hosts
  hosts: "{{ 'gpu_runners' if 'gpu_runners' in groups else 'all' }}"
  become: true
  gather_facts: false
  tasks:
    - name: Remove the registry logins
      ansible.builtin.import_role: {name: gpu_runner.kit.container_runtime, tasks_from: remove_logins}

    - name: Find the kit's services
      ansible.builtin.find:
        paths: [/etc/systemd/system]
        patterns: ["gpu-runner-*.service"]
      register: __decommission_units

    - name: Stop the kit's services
      ansible.builtin.systemd_service:
        name: "{{ item | basename }}"
        state: stopped
        enabled: false
      loop: "{{ __decommission_units.files | map(attribute='path') }}"

    - name: Delete the data
      when: gpu_runner_purge | default(false) | bool
      ansible.builtin.include_tasks: tasks/purge.yml

    - name: Find the kit's links on PATH
      ansible.builtin.command:
        argv: [find, /usr/local/bin, -maxdepth, "1", -lname, "{{ __common_prefix }}/*"]
      check_mode: false
      changed_when: false
      register: __decommission_links

    - name: Remove the kit's programs and settings
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop: "{{ __decommission_units.files | map(attribute='path') + __decommission_links.stdout_lines + __decommission_paths }}"
      vars:
        __decommission_paths:
          - "{{ __common_prefix }}"
          - /etc/gpu-runner/environment.d # scratch.json stays, to tell a later purge where the data is
          - /etc/profile.d/gpu-runner-conda.sh
          - /usr/local/sbin/gpu-runner-scratch
          - /var/lib/gpu-runner/applied

    - name: Have systemd forget the services
      when: __decommission_units.matched > 0
      ansible.builtin.systemd_service:
        daemon_reload: true

- name: See whether there is a scratch disk
  when: __container_runtime_scratch | length > 0
  ansible.builtin.command:
    argv: [mountpoint, --quiet, "{{ __container_runtime_scratch }}"]
  check_mode: false
  changed_when: false
  failed_when: false
  register: __container_runtime_scratch_mount

- name: Merge the settings into daemon.json
  gpu_runner.kit.docker_settings:
    path: /etc/docker/daemon.json
    daemon: true
    defaults: "{{ __container_runtime_defaults }}"
    settings: "{{ __container_runtime_settings }}"
  register: __container_runtime_merged

- name: Make the folder for Docker's service settings
  ansible.builtin.file:
    path: "{{ __container_runtime_drop_in | dirname }}"
    state: directory
    owner: root
    group: root
    mode: "0755"

- name: Set Docker's proxy
  ansible.builtin.template:
    src: docker-drop-in.j2
    dest: "{{ __container_runtime_drop_in }}"
    owner: root
    group: root
    mode: "0644"
  register: __container_runtime_proxy

- name: See whether Docker runs with these settings
  gpu_runner.kit.apply: &restart
    name: docker
    files: [/etc/docker/daemon.json, "{{ __container_runtime_drop_in }}", "{{ __common_platform.ca_dir }}/gpu-runner.crt"]
    force: "{{ __container_runtime_merged is changed or __container_runtime_proxy is changed }}"
    commands:
      - [systemctl, daemon-reload]
      - [sh, -c, "systemctl reset-failed docker.service docker.socket; systemctl restart docker"]
  check_mode: true
  register: __container_runtime_restart

- name: Restart Docker
  when: __container_runtime_restart is changed and not ansible_check_mode
  block:
    - name: List the containers that a restart would stop
      ansible.builtin.shell: # noqa: risky-shell-pipe
        cmd: docker info | grep -q 'Live Restore Enabled. true' || docker ps --quiet || true
      changed_when: false
      register: __container_runtime_running

    - name: Check that no container would be stopped
      ansible.builtin.assert:
        quiet: true
        that: container_runtime_stop_containers or __container_runtime_running.stdout_lines | length == 0
        fail_msg: >-
          Docker must restart for its new settings, which would stop {{ __container_runtime_running.stdout_lines | length }}
          containers. Run again when they have ended, or set container_runtime_stop_containers.

    - name: Restart Docker, or go back to its old settings
      block:
        - name: Restart Docker with the new settings
          gpu_runner.kit.apply: *restart
      rescue:
        - name: Read why Docker did not start
          ansible.builtin.command:
            argv: [journalctl, --identifier=dockerd, --lines=2, --output=cat, --no-pager]
          changed_when: false
          register: __container_runtime_journal

        - name: Restore the old daemon.json
          when: __container_runtime_merged is changed # noqa: no-handler
          ansible.builtin.shell:
            cmd: >-
              {{ 'mv ' ~ __container_runtime_merged.backup | quote if __container_runtime_merged.backup else 'rm' }} /etc/docker/daemon.json;
              systemctl reset-failed docker.service docker.socket; systemctl restart docker
          changed_when: true

        - name: Report why Docker did not start
          ansible.builtin.fail:
            msg: >-
              Docker does not start{{ ' with the new settings, so the old ones are back' if __container_runtime_merged is changed else '' }}:
              {{ __container_runtime_journal.stdout_lines | join(' ') }}. Check container_runtime_daemon_settings and /etc/docker/daemon.json.

- name: Run Docker, now and at each boot
  when: __container_runtime_installed
  ansible.builtin.systemd_service:
    name: docker
    enabled: true
    state: started

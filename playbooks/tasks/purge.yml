# The folder was new or empty when the kit took it.
- name: Delete the scratch space's contents
  when: __common_host.scratch_dir | length > 0
  ansible.builtin.shell:
    cmd: |
      set -e
      folder={{ __common_host.scratch_dir | quote }}
      if [ -d "$folder/docker" ]; then systemctl stop docker.socket docker; fi
      find "$folder" -xdev -mindepth 1 -delete
    removes: "{{ __common_host.scratch_dir }}"
  retries: 2 # another run may be deleting the same folder

- name: Delete the leases and the host's state
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  retries: 2 # another run may be deleting the same folder
  loop: [/etc/gpu-runner, /var/lib/gpu-runner, /var/tmp/gpu-runner-leases, /var/log/gpu-runner-driver-build.log]

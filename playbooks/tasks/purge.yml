- name: Read where the scratch space is
  ansible.builtin.slurp:
    src: /etc/gpu-runner/scratch.json
  failed_when: false
  register: __decommission_scratch

- name: Delete the scratch space's contents
  when: __decommission_scratch.content is defined
  vars:
    __decommission_folder: "{{ (__decommission_scratch.content | b64decode | from_json).folder }}"
  ansible.builtin.shell:
    cmd: |
      set -e
      folder={{ __decommission_folder | quote }}
      if [ -d "$folder/docker" ]; then systemctl stop docker.socket docker; fi
      find "$folder" -xdev -mindepth 1 -delete
    removes: "{{ __decommission_folder }}"

- name: Delete the leases and the host's state
  ansible.builtin.file:
    path: "{{ item }}"
    state: absent
  loop: [/etc/gpu-runner, /var/lib/gpu-runner, /var/tmp/gpu-runner-leases, /var/log/gpu-runner-driver-build.log]

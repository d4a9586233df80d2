gpu_runners:
  hosts:
    builder:
      ansible_host: "{{ lookup('env', 'BUILDER') }}"
      ansible_user: admin
      ansible_ssh_private_key_file: "{{ lookup('env', 'BUILDER_FILES') }}/key"
      ansible_ssh_common_args: "-o UserKnownHostsFile={{ lookup('env', 'BUILDER_FILES') }}/known_hosts"
      nvidia_driver_pci_ids: ["2237"] # the A10G of g5
      container_runtime_users: [admin]

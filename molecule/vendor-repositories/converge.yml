- name: Converge two roles alone, as from a user's own playbook
  hosts: gpu_runners
  become: true
  gather_facts: false
  roles:
    - gpu_runner.kit.nvidia_driver
    - gpu_runner.kit.container_runtime

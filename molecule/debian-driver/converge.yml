- name: Converge one role alone, as from a user's own playbook
  hosts: gpu_runners
  become: true
  gather_facts: false
  roles:
    - gpu_runner.kit.nvidia_driver

- name: Converge two roles alone, as from a user's own playbook
  hosts: gpu_runners
  become: true
  gather_facts: false
  roles:
    - gpu_runner.kit.container_runtime
    - gpu_runner.kit.ci_runner

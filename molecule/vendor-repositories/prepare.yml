- name: Prepare
  hosts: gpu_runners
  gather_facts: false
  tasks:
    - name: Serve the stand-in repositories
      delegate_to: localhost
      connection: local
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.doubles.repositories, "{{ test_container }}"]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true

- name: Create the test host
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Create its container
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.support.hosts, create, "{{ molecule_ephemeral_directory }}", "{{ test_host_kind }}"]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true

- name: Destroy the test host
  hosts: localhost
  gather_facts: false
  tasks:
    - name: Destroy its container
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.support.hosts, destroy, "{{ molecule_ephemeral_directory }}", "{{ test_host_kind }}"]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true

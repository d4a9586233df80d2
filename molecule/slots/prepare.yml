- name: Prepare
  hosts: gpu_runners
  gather_facts: false
  tasks:
    - name: Install the stand-ins
      delegate_to: localhost
      connection: local
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, tests.support.slots, "{{ test_container }}", "4"]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: true

- name: Verify
  hosts: localhost
  gather_facts: false
  tasks:
    # pytest fails when it finds no test, and the host is named, so it cannot be skipped for an empty group.
    - name: Run the scenario's testinfra tests
      environment:
        TEST_HOST_FOLDER: "{{ molecule_ephemeral_directory }}"
      ansible.builtin.command:
        argv: ["{{ ansible_playbook_python }}", -m, pytest, --exitfirst, --tb=short, --durations=5, "{{ molecule_scenario_directory }}/verify.py"]
        chdir: "{{ playbook_dir }}/../.."
      changed_when: false
      register: verified

    - name: Show the results
      ansible.builtin.debug:
        var: verified.stdout_lines

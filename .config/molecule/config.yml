# What all scenarios share. `scripts/test hosts` runs them, and sets ANSIBLE_COLLECTIONS_PATH.
prerun: false
ansible:
  env:
    ANSIBLE_PIPELINING: "true"
  executor:
    backend: ansible-playbook
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_EPHEMERAL_DIRECTORY}/hosts.json
        - --inventory=${MOLECULE_SCENARIO_DIRECTORY}/settings.yml
  playbooks:
    create: ../common/create.yml
    destroy: ../common/destroy.yml
    verify: ../common/verify.yml
scenario:
  test_sequence: [create, prepare, check, converge, idempotence, verify, destroy]

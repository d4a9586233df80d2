- name: Let the users run containers
  when: __container_runtime_installed
  ansible.builtin.user:
    name: "{{ item }}"
    groups: [docker]
    append: true
  loop: "{{ container_runtime_users }}"

- name: Give root and the users the registry settings
  when: __container_runtime_installed and (container_runtime_credential_helpers | length > 0 or __container_runtime_logins | length > 0)
  vars:
    __container_runtime_logins: "{{ [] if __common_baking else container_runtime_registry_logins }}"
    __container_runtime_auths: >-
      {{ dict(__container_runtime_logins | map(attribute='registry') | zip(
           __container_runtime_logins | map(attribute='username') | zip(__container_runtime_logins | map(attribute='password'))
           | map('join', ':') | map('b64encode') | map('regex_replace', '^(.*)$', '{"auth": "\1"}') | map('from_json'))) }}
  become: true
  become_user: "{{ item }}"
  gpu_runner.kit.docker_settings:
    path: "~{{ item }}/.docker/config.json"
    settings:
      auths: "{{ __container_runtime_auths }}"
      credHelpers: "{{ container_runtime_credential_helpers }}"
  loop: "{{ ['root'] + container_runtime_users }}"
  no_log: true

- name: Look for the registry settings of root and the users
  ansible.builtin.stat:
    path: "~{{ item }}/.docker/config.json"
  loop: "{{ ['root'] + container_runtime_users }}"
  register: __container_runtime_configs

- name: Remove the registry logins
  vars:
    __container_runtime_registries: "{{ container_runtime_registry_logins | map(attribute='registry') }}"
  become: true
  become_user: "{{ item }}"
  gpu_runner.kit.docker_settings:
    path: "~{{ item }}/.docker/config.json"
    # An image must hold no login at all. Otherwise those that the host's owner made are kept.
    settings:
      auths: "{{ none if __common_baking else dict(__container_runtime_registries | product([none])) }}"
  loop: "{{ __container_runtime_configs.results | selectattr('stat.exists') | map(attribute='item') }}"

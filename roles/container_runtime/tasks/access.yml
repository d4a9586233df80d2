- name: Give the users Docker, and them and root the registry settings
  gpu_runner.kit.docker_access:
    users: "{{ container_runtime_users }}"
    logins: "{{ omit if __common_baking else container_runtime_registry_logins | to_json | b64encode }}"
    helpers: "{{ container_runtime_credential_helpers }}"
    forget_all_logins: "{{ __common_baking }}"

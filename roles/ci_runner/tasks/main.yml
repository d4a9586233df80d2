- name: Preflight
  ansible.builtin.import_tasks: preflight.yml

- name: Serve the pools
  when: __common_serves_pools
  ansible.builtin.include_tasks: serve.yml

- name: Stop serving
  when: not __common_serves_pools and __common_host.has_pools
  ansible.builtin.include_tasks: remove.yml

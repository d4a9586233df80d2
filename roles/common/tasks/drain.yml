- name: Drain the slots
  when: __common_host.has_pools
  gpu_runner.kit.apply:
    name: drain
    force: true
    drain: true
    commands: []

galaxy_info:
  author: The gpu-runner-kit maintainers
  description: The controller's own version of the self-contained agent
  license: Apache-2.0
  min_ansible_version: '2.19'
dependencies:
  - gpu_runner.kit.common

galaxy_info:
  author: The gpu-runner-kit maintainers
  description: The facts, tables and package tasks that the other roles share
  license: Apache-2.0
  min_ansible_version: '2.19'
dependencies: []

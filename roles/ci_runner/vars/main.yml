__ci_runner_settings: >-
  {{ dict(__ci_runner_names | zip(query('ansible.builtin.vars', *__ci_runner_names))) }}
__ci_runner_specs: "{{ (lookup('ansible.builtin.file', role_path ~ '/meta/argument_specs.yml') | from_yaml).argument_specs.main.options }}"
__ci_runner_names: "{{ __ci_runner_specs | list }}"
__ci_runner_agent: "{{ __common_prefix }}/current/gpu-runner"
__ci_runner_units:
  - gpurunner.slice
  - gpu-runner-slots.service
  - gpu-runner-slot@.service
  - gpu-runner-docker@.socket
  - gpu-runner-docker@.service

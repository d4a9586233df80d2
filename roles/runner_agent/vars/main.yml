__runner_agent_versions: "{{ __common_prefix }}/versions"
__runner_agent_folder: "{{ __runner_agent_versions }}/{{ __runner_agent_controller.version }}"

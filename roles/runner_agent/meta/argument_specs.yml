argument_specs:
  main:
    short_description: The controller's own version of the self-contained agent
    options:
      runner_agent_keep_versions:
        type: int
        default: 3
        description: How many versions stay, for jobs that still run an old one. At least 2.
      runner_agent_self_test:
        type: bool
        default: true
        description: End the site playbook with gpu-runner self-test.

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
      runner_agent_audit_minutes:
        type: int
        default: 0
        description: How often each host audits itself. 0 is never.
      runner_agent_audit_drain_on:
        type: list
        elements: str
        default: []
        description: Checks, or patterns of them, whose failure in that audit takes slots out of service.
      runner_agent_audit_waivers:
        type: str
        default: ''
        description: A file of waivers on the controller.
      runner_agent_audit_pool:
        type: str
        default: ''
        description: Hosts with the same name here are compared. By default, those with the same pools and labels.

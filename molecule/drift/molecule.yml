# A whole host, with stand-ins for the GPUs, the vendors' repositories and the service, and drift planted on it.
prerun: false
scenario:
  test_sequence: [create, prepare, converge, verify, destroy]

# A minimal Debian server without a GPU. TEST_HOST_SUITE or TEST_HOST_IMAGE chooses another system.
scenario:
  test_sequence: [create, check, converge, idempotence, verify, destroy]

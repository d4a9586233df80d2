# Debian 12's real NVIDIA driver, compiled by DKMS for Debian's real kernel.
scenario:
  test_sequence: [create, check, converge, idempotence, verify, destroy]

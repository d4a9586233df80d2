#!/bin/bash
# Put your benchmark in place of the loop. This one only times shared memory.
set -euo pipefail
echo "devices: $DEVICES"
for ((round = 1; round <= ROUNDS; round++)); do
    dd if=/dev/zero of=/dev/shm/block bs=1M count=128 2>&1 | tail -n 1
done

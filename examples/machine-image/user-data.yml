#cloud-config
# For the launch template of an autoscaler. The image holds no secret, so the instance's role fetches one.
runcmd:
  - |
    set -e
    aws ssm get-parameter --name /ci/registry-token --with-decryption --query Parameter.Value --output text |
      runuser -u admin -- docker login --username ci --password-stdin registry.example.com
    gpu-runner self-test --expect-gpus 1
    # Start the autoscaler's own runner here, so that a sick machine takes no job.

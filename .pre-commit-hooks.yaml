- id: gpu-runner-generate
  name: Workflows are in step with their job file
  entry: gpu-runner generate --check
  args: [--for, github]
  language: python
  pass_filenames: false
  always_run: true

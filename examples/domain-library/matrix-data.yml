index-url: https://download.pytorch.org/whl
channels:
  nightly: {python: [3.12], cuda: [12.6]}
images: {cpu: cpu, cuda: cudaCUDA, cpu-aarch64: cpu, cuda-aarch64: cudaCUDA}

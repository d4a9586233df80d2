namespace: gpu_runner
name: kit
version: 0.1.0
readme: README.md
authors: [The gpu-runner-kit maintainers]
description: Turns a bare NVIDIA machine into a build-ready runner host
license: [Apache-2.0]
tags: [infrastructure, linux]

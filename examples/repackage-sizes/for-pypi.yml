# How PyTorch prepared torch 1.13.1+cu117.with.pypi.cudnn for PyPI:
#   gpu-runner wheel repack URL --recipe for-pypi.yml --out release
strip-local: true
remove: [caffe2, torch/lib/libnvrtc*]
require:
  - nvidia-cuda-runtime-cu11==11.7.99
  - nvidia-cuda-nvrtc-cu11==11.7.99; platform_system == "Linux"
replace-text:
  - {files: torch/version.py, old: -with-pypi-cudnn, new: ""}
rpath:
  torch/*.so*:
    - $ORIGIN/../../nvidia/cublas/lib
    - $ORIGIN/../../nvidia/cudnn/lib
    - $ORIGIN/../../nvidia/cuda_nvrtc/lib
    - $ORIGIN
    - $ORIGIN/lib
  torch/lib/*.so*:
    - $ORIGIN/../../nvidia/cublas/lib
    - $ORIGIN/../../nvidia/cudnn/lib
    - $ORIGIN/../../nvidia/cuda_nvrtc/lib
    - $ORIGIN
replace-needed:
  libnvrtc-d833c4f3.so.11.2: libnvrtc.so.11.2

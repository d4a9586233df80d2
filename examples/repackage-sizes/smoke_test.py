import os

import numpy
import PIL
import torch

print(f"torch {torch.__version__}, numpy {numpy.__version__}, pillow {PIL.__version__}")
assert "pypi" not in torch.__version__
if os.environ.get("GPU_RUNNER_GPUS"):
    assert torch.ones(4, device="cuda").sum().item() == 4
else:
    print("::warning::The job has no GPU, so CUDA was not tried")

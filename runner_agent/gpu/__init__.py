"""What NVML says about the GPUs, and who may use them."""

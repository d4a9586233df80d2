"""CUDA base images: their definitions, and building, locking, verifying and pushing them."""

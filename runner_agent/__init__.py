"""The agent behind the `gpu-runner` command."""

__version__ = "0.1.0"

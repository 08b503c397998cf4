"""Checks and times the CUDA path, with no network: `make gpu-check`."""

"""Checks and measures the GPU path on a real card: `make gpu-check`."""

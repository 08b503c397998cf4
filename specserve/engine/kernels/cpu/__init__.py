"""Numba kernels, compiled for the processor that runs them."""

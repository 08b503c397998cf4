"""Triton kernels, cuBLAS through torch, and CUDA graphs."""

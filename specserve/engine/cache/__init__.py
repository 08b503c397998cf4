"""The paged KV cache: who holds which page. Its tensors belong to the kernels."""

"""The layer on Triton kernels."""

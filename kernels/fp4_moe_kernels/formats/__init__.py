"""Codes, scales and layouts in plain PyTorch: the specification that the Triton kernels must equal."""

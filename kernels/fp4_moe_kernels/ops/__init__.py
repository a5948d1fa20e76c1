"""The Triton kernels that every target shares, one op to a file."""

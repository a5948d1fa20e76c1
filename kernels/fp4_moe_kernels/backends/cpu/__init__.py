"""The layer on a CPU's integer dot products, in Python that Numba compiles."""

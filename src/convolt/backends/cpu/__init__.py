"""Runs steps on the CPU with NumPy and its BLAS, on a pool of threads."""

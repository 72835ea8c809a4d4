"""Checks and timings: of the cases of ggml's tests, of whole networks, and of rival kernels."""

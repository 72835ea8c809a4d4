"""Checks and times three things: the cases of ggml's tests, whole networks, and rival kernels."""

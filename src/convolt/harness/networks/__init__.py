"""Checks whole networks against PyTorch and times them beside it, for `convolt perf --models`."""

"""Tests, times and queries single ops, named by the case strings of ggml's `test-backend-ops`."""

"""Looks into a program, to explain it, profile it, or check it against the CPU."""

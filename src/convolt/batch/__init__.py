"""Runs one model over many files: finds them, names their results, and spreads the work."""

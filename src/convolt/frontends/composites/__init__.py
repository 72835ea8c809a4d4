"""Ops that importers share, and that `convolt.ops` does not offer. Each is built from the graph's own."""

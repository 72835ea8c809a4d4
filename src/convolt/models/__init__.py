"""Defines networks over `convolt.ops`, and loads them from the files that people have."""

"""Runs a function that does not fit on its device in tiles, with the result that it would give whole."""

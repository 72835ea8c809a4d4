"""Reads and writes animated GIF, PNG and WebP files, a frame at a time."""

"""Reads and writes video files, through PyAV."""

"""The Python process that a plugin starts, and to which it hands its program's graphs."""

"""The library that ggml loads into a program: its C source, its build, and where to find it."""

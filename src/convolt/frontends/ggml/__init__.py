"""convolt as a backend of ggml: a plugin in the program, and a worker that compiles its graphs."""

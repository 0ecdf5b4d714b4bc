"""Vision towers as llama.cpp stores them: in a second GGUF, the `mmproj` file, with names and keys of its own."""

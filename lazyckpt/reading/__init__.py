"""Jobs that read a model and write no files: `verify`, `diff` and `load_into`."""

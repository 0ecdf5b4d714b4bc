"""Jobs that read a model and write no files: `verify` and `load_into`."""

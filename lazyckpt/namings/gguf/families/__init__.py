"""The GGUF records of model types, in a module for each family. `namings/gguf/table.py` gathers them."""

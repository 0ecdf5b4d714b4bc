"""Scripts that generate the tables of `lazyckpt/architectures/`. Run one as `python -m tools.NAME`."""

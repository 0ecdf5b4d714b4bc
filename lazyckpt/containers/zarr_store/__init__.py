"""lazyckpt's own zarr store: a zarr 3 group with an array for each tensor and side file."""

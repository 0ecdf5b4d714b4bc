"""NeMo's archives and folders, and the Megatron checkpoints inside them."""

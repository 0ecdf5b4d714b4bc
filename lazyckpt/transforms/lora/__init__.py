"""Merging LoRA adapters into a checkpoint."""

from lazyckpt.transforms.lora.merge import lora_merge

__all__ = ["lora_merge"]

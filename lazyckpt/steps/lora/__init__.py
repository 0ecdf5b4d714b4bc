"""Merging LoRA adapters into a checkpoint."""

from lazyckpt.steps.lora.merge import lora_merge

__all__ = ["lora_merge"]

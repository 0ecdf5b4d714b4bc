"""`extract_lora`: the difference between a tuned model and its base, as a PEFT adapter."""

from lazyckpt.steps.extract.step import extract_lora

__all__ = ["extract_lora"]

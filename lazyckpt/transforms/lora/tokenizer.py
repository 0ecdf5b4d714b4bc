"""The part of a LoRA merge that gives the model its adapter's tokenizer."""

from collections.abc import Mapping

from lazyckpt.model import Model
from lazyckpt.model.text import OTHER_FILES, USUAL_FILES
from lazyckpt.storage.source import ByteSource
from lazyckpt.transforms import adoption

__all__ = ["OTHER_FILES", "USUAL_FILES", "adopt"]


def adopt(model: Model, files: Mapping[str, ByteSource], resized: bool, needs_padding: bool) -> adoption.Adoption:
    return adoption.adopt(model, files, resized=resized, needs_padding=needs_padding)

"""Pure functions from one model to another. Weights, configs and side files change together."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lazyckpt.steps import calibrate, dequantize, draft, extract, lora, merge, quantize
    from lazyckpt.steps.edit import building, edits, functions, layers, rename, resize_vocab, text_only

__all__ = ["building", "edits", "functions", "layers", "rename", "resize_vocab", "text_only"]
_EDITS = tuple(__all__)
__all__ += ["calibrate", "dequantize", "draft", "extract", "lora", "merge", "quantize"]


def _import_on_first_use(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.edit.{name}" if name in _EDITS else f"{__name__}.{name}")


if not TYPE_CHECKING:
    __getattr__ = _import_on_first_use

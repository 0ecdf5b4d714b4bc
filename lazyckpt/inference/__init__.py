"""Runs a transformers model's own forward pass one layer at a time, to calibrate, quantize and evaluate.

Its modules import torch, so call `require_libraries` before importing one.
"""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from lazyckpt.engine.progress import stage
from lazyckpt.errors import import_extra

Data: TypeAlias = str | os.PathLike[str] | Sequence[Any]
"""A file of texts, chats or token ids, a list of them, or "builtin"."""


def require_libraries(purpose: str) -> None:
    for module in ("torch", "transformers"):
        with stage(f"Importing {module}"):
            import_extra(module, "calibrate", purpose)

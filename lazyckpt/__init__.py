"""Convert model checkpoints far larger than the machine, under a memory cap that holds."""

import importlib
from typing import TYPE_CHECKING, Any

from lazyckpt.errors import JobError, LazyCkptError, LazyCkptWarning, RefusedError
from lazyckpt.version import __version__

if TYPE_CHECKING:
    from lazyckpt.checkpoint import Checkpoint
    from lazyckpt.comparison import Comparison
    from lazyckpt.engine.report import Plan, Report
    from lazyckpt.tensor import LazyTensor

__all__ = [
    "Checkpoint",
    "Comparison",
    "JobError",
    "LazyCkptError",
    "LazyCkptWarning",
    "LazyTensor",
    "Plan",
    "RefusedError",
    "Report",
    "__version__",
]

# Loaded on first use, so that the command can set itself up before NumPy starts.
_HOMES = {
    "Checkpoint": "checkpoint",
    "Comparison": "comparison",
    "LazyTensor": "tensor",
    "Plan": "engine.report",
    "Report": "engine.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lazyckpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lazyckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""Convert model checkpoints far larger than the machine, under a memory cap that holds."""

import importlib
from typing import TYPE_CHECKING, Any

from lazyckpt.engine.options import RunOptions, SaveOptions
from lazyckpt.engine.progress import showing_progress
from lazyckpt.errors import JobError, LazyCkptError, LazyCkptWarning, RefusedError
from lazyckpt.hazards import HazardError
from lazyckpt.version import __version__

if TYPE_CHECKING:
    from lazyckpt.api.calibration import Calibration
    from lazyckpt.api.checkpoint import Checkpoint
    from lazyckpt.api.description import Description
    from lazyckpt.api.evaluation import Evaluation, Evaluations
    from lazyckpt.api.functions import evaluate_all, save_all, verify_checksums
    from lazyckpt.api.release.results import Release, ReleasePlan
    from lazyckpt.api.tensor import LazyTensor
    from lazyckpt.engine.audit import Audit
    from lazyckpt.engine.report import Plan, Report
    from lazyckpt.loaders.check import Check
    from lazyckpt.reading.comparison import Comparison
    from lazyckpt.reading.diff.result import Diff
    from lazyckpt.storage.watchdog import process_limits

__all__ = [
    "Audit",
    "Calibration",
    "Check",
    "Checkpoint",
    "Comparison",
    "Description",
    "Diff",
    "Evaluation",
    "Evaluations",
    "HazardError",
    "JobError",
    "LazyCkptError",
    "LazyCkptWarning",
    "LazyTensor",
    "Plan",
    "RefusedError",
    "Release",
    "ReleasePlan",
    "Report",
    "RunOptions",
    "SaveOptions",
    "__version__",
    "evaluate_all",
    "process_limits",
    "save_all",
    "showing_progress",
    "verify_checksums",
]

# Loaded on first use, so that the command can set itself up before NumPy starts.
_HOMES = {
    "Audit": "engine.audit",
    "Calibration": "api.calibration",
    "Check": "loaders.check",
    "Checkpoint": "api.checkpoint",
    "Comparison": "reading.comparison",
    "Description": "api.description",
    "Diff": "reading.diff.result",
    "Evaluation": "api.evaluation",
    "Evaluations": "api.evaluation",
    "LazyTensor": "api.tensor",
    "Plan": "engine.report",
    "Release": "api.release.results",
    "ReleasePlan": "api.release.results",
    "Report": "engine.report",
    "evaluate_all": "api.functions",
    "process_limits": "storage.watchdog",
    "save_all": "api.functions",
    "verify_checksums": "api.functions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lazyckpt' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lazyckpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

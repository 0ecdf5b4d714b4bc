"""Chooses what computes a job."""

from lazyckpt.engine.budget import Limits, make_budget
from lazyckpt.engine.chunking import Survey
from lazyckpt.engine.cpu import CpuExecutor
from lazyckpt.engine.executor import Executor
from lazyckpt.errors import RefusedError


def choose_executor(survey: Survey, limits: Limits, reserved: int = 0) -> Executor:
    """`reserved` is the memory that the caller itself needs under the cap."""
    if limits.device not in ("auto", "cpu"):
        raise RefusedError(f"Unknown device {limits.device!r}. Choose auto or cpu.")
    return CpuExecutor(survey, make_budget(survey, limits, reserved), "as requested")

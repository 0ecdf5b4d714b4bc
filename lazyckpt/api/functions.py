"""The public functions that are no methods of `Checkpoint`. Like those, each imports what it needs."""

from collections.abc import Mapping
from typing import TypeVar, Unpack

import lazyckpt
from lazyckpt.api.checkpoint import Checkpoint, Location, evaluate_checkpoints
from lazyckpt.engine.options import RunOptions, SaveOptions, lists_options, with_defaults
from lazyckpt.engine.progress import showing_progress
from lazyckpt.errors import RefusedError
from lazyckpt.inference import Data
from lazyckpt.storage.locate import locate

_Name = TypeVar("_Name")
_Location = TypeVar("_Location", bound=Location)


@lists_options(RunOptions)
def verify_checksums(
    src: Location,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    **options: Unpack[RunOptions],
) -> "lazyckpt.Audit":
    """Checks a copy of lazyckpt's output against the sizes and checksums recorded with it.

    This is no method of `Checkpoint`, because a damaged copy may not open.
    """
    from lazyckpt.engine.audit import audit
    from lazyckpt.engine.budget import run_limits

    options = with_defaults(RunOptions, options, "verify_checksums")
    limits = run_limits(options)
    folder, entry = locate(src, revision, subfolder, token=token)
    return audit(folder, entry, limits, options["progress"])


@lists_options(SaveOptions)
def save_all(
    outputs: Mapping[_Location, Checkpoint], **options: Unpack[SaveOptions]
) -> "dict[_Location, lazyckpt.Report]":
    """Saves each checkpoint to its destination, with the bytes that its own `save` would give.

    The outputs share one read of their sources, the steps that they have in common, and one memory cap. Each is whole
    or absent, and calling again resumes those that are not. An option of one container goes to the outputs in it.
    """
    from lazyckpt.api.saving import save_together

    is_mapping = isinstance(outputs, Mapping) and not isinstance(outputs, Checkpoint)
    if not (is_mapping and outputs and all(isinstance(value, Checkpoint) for value in outputs.values())):
        raise RefusedError('save_all: expected a mapping of destinations to checkpoints, such as {"out": checkpoint}.')
    with showing_progress(options.get("progress"), "Planning"):
        return save_together(outputs, options)


@lists_options(RunOptions)
def evaluate_all(
    candidates: Mapping[_Name, Checkpoint | Location],
    reference: Checkpoint | Location,
    data: Data,
    *,
    samples: int | None = None,
    length: int | None = None,
    device: str = "auto",
    max_device_memory: int | str | None = None,
    token: str | bool | None = None,
    **options: Unpack[RunOptions],
) -> "lazyckpt.Evaluations[_Name]":
    """Evaluates several models against one pass of a reference. Returns a dict of their `Evaluation`s, by name.

    Each equals that of the model's own `evaluate`. `token` opens those that are given as Hub repos.
    """
    from lazyckpt.engine.budget import on_device, run_limits

    options = with_defaults(RunOptions, options, "evaluate_all")
    if not isinstance(candidates, Mapping) or isinstance(candidates, Checkpoint) or not candidates:
        raise RefusedError("candidates: expected a dict of at least one checkpoint or location, by name.")
    limits = on_device(run_limits(options), device, max_device_memory)
    return evaluate_checkpoints(candidates, reference, data, samples, length, limits, options, token=token)

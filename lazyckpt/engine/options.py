"""Checks the options of a save, and plans it."""

import os
from dataclasses import fields
from typing import Any

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.job import Job
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
from lazyckpt.options import SaveOptions
from lazyckpt.storage.sizes import parse_size


def make_limits(
    max_memory: int | str | None,
    threads: int | None = None,
    device: object = "cpu",
    max_device_memory: int | str | None = None,
    whole_process: bool = False,
) -> Limits:
    if threads is not None and (type(threads) is not int or threads < 1):
        raise RefusedError(f"threads: expected a whole number from 1 up, found {threads!r}.")
    return Limits(
        None if max_memory is None else parse_size(max_memory, "max_memory"),
        threads,
        str(device).strip().lower(),
        None if max_device_memory is None else parse_size(max_device_memory, "max_device_memory"),
        whole_process,
    )


def plan_job(
    model: Model,
    location: str | os.PathLike[str],
    whole_process: bool,
    /,
    *,
    max_shard_size: int | str = "5GB",
    max_memory: int | str | None = None,
    device: object = "auto",
    threads: int | None = None,
    container: str | None = None,
    scheduler: Any = None,
    max_device_memory: int | str | None = None,
    **target_options: Any,
) -> Job:
    if unknown := target_options.keys() - {field.name for field in fields(SaveOptions)}:
        raise RefusedError(f"save has no option {some(sorted(unknown))}.")
    limits = make_limits(max_memory, threads, device, max_device_memory, whole_process)
    options = SaveOptions(
        parse_size(max_shard_size, "max_shard_size"),
        limits.max_memory,
        threads,
        limits.device,
        limits.max_device_memory,
        container,
        scheduler=scheduler,
        whole_process=whole_process,
        **target_options,
    )
    return Job(model, location, options)

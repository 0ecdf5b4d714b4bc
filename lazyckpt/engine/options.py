"""Checks the options of a save, and plans it."""

import os
from dataclasses import fields
from typing import Any

from lazyckpt.containers.layout import Target
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.job import Job
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import Model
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
    if unknown := target_options.keys() - {field.name for field in fields(Target)}:
        raise RefusedError(f"save has no option {some(sorted(unknown))}.")
    target = Target(location, parse_size(max_shard_size, "max_shard_size"), **target_options)
    if not target.on_hub and (target.create_pr or target.commit_message):
        raise RefusedError(f"create_pr and commit_message are for the Hub, but {location} does not start with hf://.")
    limits = make_limits(max_memory, threads, device, max_device_memory, whole_process)
    return Job(model, target, limits, container, scheduler)

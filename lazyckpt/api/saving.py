"""The work of `save_all` and `release`: planning and writing several outputs from one read of what they share."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from lazyckpt.containers.writers import unusable_options
from lazyckpt.engine.budget import CapError, save_limits
from lazyckpt.engine.job import Job
from lazyckpt.engine.job_group import JobGroup
from lazyckpt.engine.options import SaveOptions, with_defaults
from lazyckpt.engine.report import Report
from lazyckpt.errors import RefusedError, prefixed_errors
from lazyckpt.graph.collector import collector_paused
from lazyckpt.hazards import give_warnings
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.destination import Destination

if TYPE_CHECKING:
    from lazyckpt.api.checkpoint import Checkpoint, Location

_Location = TypeVar("_Location", bound="Location")


def save_together(outputs: Mapping[_Location, "Checkpoint"], options: SaveOptions) -> dict[_Location, Report]:
    """Runs the first pass of any `fit`, and then writes and publishes all outputs."""
    started = time.monotonic()
    jobs, group = plan_together(outputs, options)
    if any(checkpoint._unsettled for checkpoint in outputs.values()):
        if not all(work.was_finished() for job in jobs.values() for work in job.earlier):
            group.check()  # Before the first pass of `fit`, which may take hours.
        own = _options_of_each(outputs, options)
        settled = {dst: checkpoint._settled_for(dst, **own[dst]) for dst, checkpoint in outputs.items()}
        del jobs, group
        jobs, group = plan_together(settled, options)
    for dst, job in jobs.items():
        job.started = started
        give_warnings(outputs[dst]._new_warnings(job.plan), stacklevel=4)
    reports = group.run(options.get("progress"))
    for report in reports.values():
        give_warnings(report.later_warnings, stacklevel=4)
    return {dst: reports[job] for dst, job in jobs.items()}


def plan_together(
    outputs: Mapping[_Location, "Checkpoint"], options: SaveOptions
) -> tuple[dict[_Location, Job], JobGroup]:
    """Lays every output out, and refuses a set that cannot be saved together. Reads no weight."""
    filled = with_defaults(SaveOptions, options, "save_all")
    if filled["scheduler"] is not None:
        raise RefusedError("On a cluster, outputs share nothing. Save them one by one, or leave out scheduler.")
    limits = save_limits(filled)
    try:
        jobs = _plan_each(outputs, options)
    except CapError:
        # Together they need more than the one that was refused, and the advice has to work at the first try.
        group = JobGroup(list(_plan_each(outputs, {**options, "max_memory": None}).values()), limits)
        group.check()
        raise
    return jobs, JobGroup(list(jobs.values()), limits)


def _plan_each(outputs: Mapping[_Location, "Checkpoint"], options: SaveOptions) -> dict[_Location, Job]:
    jobs = {}
    with collector_paused():
        for dst, own in _options_of_each(outputs, options).items():
            with prefixed_errors(without_credentials(dst)):
                jobs[dst] = outputs[dst]._plan(dst, len(outputs), **own)
    return jobs


def _options_of_each(outputs: Mapping[_Location, "Checkpoint"], options: SaveOptions) -> dict[_Location, SaveOptions]:
    """Takes from each output the options that it would refuse, unless no output has a use for them."""
    unusable = {}
    for dst in outputs:
        with prefixed_errors(without_credentials(dst)):
            unusable[dst] = unusable_options(Destination(dst), options.get("container"))
    refused_by_all = set.intersection(*unusable.values()) if unusable else set()
    return {
        dst: cast(SaveOptions, {name: value for name, value in options.items() if name not in own - refused_by_all})
        for dst, own in unusable.items()
    }

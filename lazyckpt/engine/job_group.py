"""Several saves that run side by side under one cap, and share one read of what they have in common."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from lazyckpt.engine import sharing
from lazyckpt.engine.budget import Limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.job import Job
from lazyckpt.engine.output import planned_beside
from lazyckpt.engine.progress import Progress
from lazyckpt.engine.report import Report
from lazyckpt.engine.writing import write_files
from lazyckpt.errors import LazyCkptError, RefusedError, prefixed_errors, some
from lazyckpt.storage import scratch
from lazyckpt.storage.local import checks


@dataclass(frozen=True)
class GroupNeeds:
    """What writing several outputs together takes. Sizes are in bytes."""

    unfinished: Sequence[Job]
    download_bytes: int
    disk_bytes: int
    """The most that is in use on this machine at one time, local outputs included."""
    max_memory: int
    min_memory: int
    expected_memory: int
    operations: float
    """An estimate of the floating-point operations of calibration and GPTQ."""


class JobGroup:
    """Some jobs, each with its own destination, journal and report, whose files one computation fills."""

    def __init__(self, jobs: Sequence[Job], limits: Limits) -> None:
        for first, second in itertools.permutations(jobs, 2):
            if second.output.destination.holds(first.output.destination):
                raise RefusedError(
                    f"{first.output.store.label} would be written over or into {second.output.store.label}. "
                    "Give each output a place of its own."
                )
            first.output.protect_inputs_of(second.output.model)
        self._jobs = jobs
        self._limits = limits

    def check(self) -> GroupNeeds:
        """Refuses destinations, a cap or a disk that cannot take the outputs. Plans those that are not finished."""
        jobs = [job for job in self._jobs if job.check()]
        computation = self._plan(jobs)
        shared = sharing.Sharing([(job.output.layout.files, {}) for job in jobs], computation.budget)
        # A GPU's threads read for themselves. And no whole block is fetched for a single reader.
        download = computation.download_bytes - computation.work_download_bytes
        download = min(download, shared.download_bytes) if computation.device == "cpu" else download
        budget, budgets = computation.budget, computation.work_budgets.values()
        spare = sum(job.output.store_needs.spare for job in jobs)
        return GroupNeeds(
            unfinished=jobs,
            download_bytes=download + computation.work_download_bytes,
            disk_bytes=sum(size for _, size in _disk_needs(jobs, computation)) + shared.disk_bytes,
            max_memory=max([budget.cap, *(each.cap for each in budgets)]),
            min_memory=max([budget.least - spare, *(each.least for each in budgets)]),
            expected_memory=max([budget.peak - sharing.LEAST_MEMORY + shared.memory, *(one.peak for one in budgets)]),
            operations=sum(work.needs.operations for work in computation.work_budgets),
        )

    def run(self, progress: Progress) -> dict[Job, Report]:
        """Writes every output that is not finished, and then publishes each.

        A failure while writing stops them all, and keeps all progress. One that cannot be published stops no other.
        """
        reports = {job: report for job in self._jobs if (report := job.find_finished(progress))}
        if jobs := [job for job in self._jobs if job not in reports]:
            computation = self._plan(jobs)
            with ExitStack() as stack:
                done = sum(stack.enter_context(job.staged()) for job in jobs)
                total = sum(job.total_bytes for job in jobs)
                with computation.tracking(progress, "Writing", total, done) as advance:
                    write_files([job.start_writing(advance) for job in jobs], computation)
                reports |= _publish_each(jobs)
        for job in self._jobs:
            job.release_works()
        return reports

    def _plan(self, jobs: Sequence[Job]) -> Computation:
        def plan() -> Computation:
            nodes = (node for job in jobs for node in job.nodes())
            reserved = sharing.LEAST_MEMORY + sum(job.reserved_memory for job in jobs)
            earlier = [work for job in jobs for work in job.earlier]
            return Computation(nodes, self._limits, reserved, resumable=True, earlier=earlier)

        try:
            computation = planned_beside([job.output for job in jobs], plan)
        except RefusedError as refusal:
            refusal.args = (f"{refusal} That is for {len(jobs)} outputs at once, and fewer need less.",)
            raise
        _refuse_short_disks(list(_disk_needs(jobs, computation)))
        return computation


def _publish_each(jobs: Sequence[Job]) -> dict[Job, Report]:
    reports = {}
    failures: dict[str, LazyCkptError] = {}
    for job in jobs:
        try:
            with prefixed_errors(job.output.store.label):
                reports[job] = job.publish()
        except LazyCkptError as error:
            failures[job.output.store.label] = error
    if failures:
        first = next(iter(failures.values()))
        others = f"All outputs but {some(failures)} are saved." if len(failures) < len(jobs) else "None was saved."
        first.args = (f"{first} {others}",)
        raise first
    return reports


def _disk_needs(jobs: Sequence[Job], computation: Computation) -> Iterator[tuple[Path, int]]:
    """Yields each folder on this machine that the jobs must add to, with the bytes."""
    budgets = computation.work_budgets
    spilled = max((budget.disk for budget in budgets.values()), default=0)
    results = sum(work.size - work.kept_bytes() for work in budgets)
    yield scratch.scratch_root(), results + max(spilled, computation.disk_bytes)
    for output in (job.output for job in jobs):
        yield output.store.pending_disk(output.layout) or (scratch.scratch_root(), output.store_needs.disk)


def _refuse_short_disks(needs: Sequence[tuple[Path, int]]) -> None:
    for folder, own in needs:
        if own > 0:
            size = sum(size for other, size in needs if checks.share_a_disk(folder.absolute(), other))
            checks.refuse_too_large(folder.absolute(), size, f"Writing the outputs in {folder.parent}")

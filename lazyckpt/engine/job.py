"""A save: planned in full, then written, resumed if it was interrupted, and published."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.engine.budget import refuse_planning_beyond, save_limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.conclusions import Conclusions, JournalKeys, conclude
from lazyckpt.engine.options import SaveOptions
from lazyckpt.engine.output import Output, planned_beside
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.report import Plan, Report
from lazyckpt.engine.work import Work
from lazyckpt.engine.work_disk import WorkDisk
from lazyckpt.engine.writing import Delivery, Listener, write_files, write_ranges
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.graph.node import Node
from lazyckpt.hazards import HazardError, refuse_hazards
from lazyckpt.model import Model
from lazyckpt.storage import log, system, watchdog
from lazyckpt.storage.identity import UNREPEATABLE
from lazyckpt.storage.null_store import NullStore
from lazyckpt.storage.sink import Receipt, Spans
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.staging import Staging, earlier_decision, was_finished
from lazyckpt.storage.store import OccupiedError

_BYTES_PER_TENSOR = 300  # What planning takes for it, and later its task while its file is written.


class _MismatchError(JobError):
    """Raised when a recomputed file's checksum differs from that of an earlier run, to end the comparison."""


class Job:
    """One save of a checkpoint: the constructor only plans it, and `run` computes, writes and publishes the files."""

    def __init__(
        self,
        model: Model,
        location: str | os.PathLike[str],
        options: SaveOptions,
        earlier: Sequence[Work] = (),
        group_size: int = 1,
    ) -> None:
        """With `earlier`, the model is provisional: it stands for one that can be built once those works have run.

        `group_size` is the number of jobs that are written together, this one included.
        """
        self.started = time.monotonic()
        self.earlier = earlier
        self._limits = save_limits(options)
        refuse_planning_beyond(self._limits, _BYTES_PER_TENSOR * model.tensor_count)
        self._scheduler = options["scheduler"]
        self.output = Output(model, location, options, self._limits, group_size)  # The budget counts its memory.
        self._works = [source for source in dict.fromkeys(self.output.model.sources) if isinstance(source, Work)]
        if self._works and self._scheduler is not None:
            raise RefusedError(
                f"A cluster cannot run {self._works[0].label}. Leave out the scheduler (--scheduler), "
                "or search with a calibration that was saved."
            )
        self._computation = planned_beside([self.output], self._plan_computation)
        self._disk = WorkDisk(self._works, self.output, self._computation, may_free=group_size == 1)
        self.output.store.reclaimable_disk = self._disk.reclaimable_bytes()
        self.plan = self._describe()
        self._resumed: list[str] = []
        self._keeps_progress = True

    def check(self) -> bool:
        """Refuses a destination that cannot take the output, and tells whether it has yet to be written."""
        output = self.output
        watchdog.stop()
        try:
            output.check()
        except OccupiedError:
            if not (earlier_decision if self.earlier else was_finished)(output.store, output.identity):
                raise
            self.plan._risks.append(
                f"This job has already written {output.store.label}. Running it checks that output, and writes nothing."
            )
            return False
        self._disk.refuse_short_disk()
        self.plan._risks.extend(self._disk.warnings())
        return True

    def run_earlier(self, progress: Progress) -> Any:
        """Runs only the earlier works. First it refuses what the save would, and meanwhile it holds the destination.

        If a job with the same steps wrote the destination, it runs nothing, and returns that job's `Step.decision`.
        """
        output = self.output
        watchdog.stop()
        try:
            output.check()
        except OccupiedError:
            if decision := earlier_decision(output.store, output.identity):
                return decision
            raise
        self._disk.refuse_short_disk()
        try:
            output.store.claim(output.identity.key, output.layout)
            for work in self.earlier:
                work.run(self._limits, progress, resumable=True)
        finally:
            output.store.release(published=False, keep_progress=True)
        return None

    def run(self, progress: Progress) -> Report:
        """Writes the output files that no interrupted earlier run finished, and publishes the checkpoint."""
        if not (report := self.find_finished(progress)):
            with self.staged() as done:
                try:
                    # Any works run here, with the destination claimed, since they may take days.
                    with self._computation.tracking(progress, "Writing", self.total_bytes, done) as advance:
                        self._write(self.start_writing(advance))
                except RefusedError:
                    # The same job would meet the same bad data. But the output may hold GPTQ's only results.
                    self._keeps_progress = self._disk.has_freed
                    raise
                report = self.publish()
        self.release_works()
        return report

    # The stages of `run`, in order. A `JobGroup` takes several jobs through them side by side.

    def find_finished(self, progress: Progress) -> Report | None:
        """Refuses a destination that cannot be written. If it holds this job's output already, gives the report."""
        output = self.output
        watchdog.stop()  # Nothing may be cut short between two statements from here on.
        self._staging = staging = Staging(
            output.store, output.layout, output.identity, partial(self._computes_same_bytes, progress)
        )
        try:
            output.check()
        except OccupiedError as refusal:
            with closing(self._disk):
                staging.accept_existing(refusal)
                log.inform(f"Nothing to do: an earlier run of this job wrote {output.store.label}, and it is intact.")
                self._resumed = list(output.layout.sizes)
                return self.publish()
        return None

    @contextmanager
    def staged(self) -> Iterator[int]:
        """Holds the destination, and keeps what an interrupted run wrote. Yields the size of its finished files."""
        output, staging = self.output, self._staging
        if output.identity.key is None:
            log.inform(f"If this job stops it will start again, since {UNREPEATABLE}.")
        self._disk.refuse_short_disk()
        with closing(self._disk):
            try:
                labels = [work.label for work in self._works]
                staging.begin(with_ranges=self._takes_ranges, nondeterministic_inputs=labels)
                self._disk.resume(staging.receipts())
                self._resumed = [path for path in output.layout.sizes if path in staging.files]
                if self._resumed or staging.ranges:
                    log.inform(self._describe_resuming(self._resumed, staging.ranges))
                yield sum(output.layout.sizes[path] for path in self._resumed)
            finally:
                staging.close(keep_progress=self._keeps_progress)

    def start_writing(self, advance: Callable[[int], None]) -> Delivery:
        """Has the store copy the files that it can, and returns the others. Any works must have run."""
        store, staging = self.output.store, self._staging
        self._disk.start_writing(staging.receipts())
        listener = Listener(self._record, advance)
        pending = []
        for file in self.output.layout.files:
            if file.path in staging.files:
                continue
            if file.original and (receipt := store.copy_on_server(file.path, file.original)):
                listener.record(receipt)
                listener.advance(file.size)
            else:
                pending.append(file)
        # Without ranges, none of GPTQ's results could be freed before its file is whole.
        with_ranges = self._takes_ranges or self._disk.is_freeing
        return Delivery(pending, store, listener, staging.ranges if with_ranges else None)

    def publish(self) -> Report:
        """Refuses any hazard that the values have shown, and then makes the written files visible."""
        output, was_published = self.output, self._staging.is_published
        try:
            conclusions = self._conclude(self._staging.files)
        except HazardError as refusal:
            # The work is kept if a later run can recognise it, so that allowing the hazard costs no second run.
            self._keeps_progress = output.identity.key is not None
            if self._keeps_progress and not was_published:
                kept = f"The finished work is kept in {output.store.kept_at}, so that run only has to publish it."
                refusal.args = (f"{refusal.args[0]} {kept}",)
            raise
        return Report(
            self.plan,
            destination=self._staging.publish(output.layout.conclude),
            resumed_files=tuple(path for path in self._resumed if path in self.plan.files),
            seconds=time.monotonic() - self.started,
            peak_memory=system.peak_resident_bytes(),
            warnings=[*self.plan.warnings, *conclusions.warnings],
            measurements=conclusions.measurements,
            _was_finished=was_published,
        )

    def release_works(self) -> None:
        """Lets the results of calibration and GPTQ be deleted, now that no run needs them for resuming."""
        for work in self._works:
            work.release()

    @property
    def total_bytes(self) -> int:
        return sum(self.output.layout.sizes.values())

    @property
    def reserved_memory(self) -> int:
        """What the store, the container and the tasks hold under the cap, beside the computation's own buffers."""
        return self.output.store_needs.memory + self.output.layout.memory + self._tensor_memory()

    def nodes(self) -> Iterator[Node]:
        return (node for file in self.output.layout.files for node in file.nodes())

    @property
    def _takes_ranges(self) -> bool:
        """Whether parts of files are recorded for resuming. A cluster's worker reports only whole files."""
        return self.output.identity.key is not None and self._scheduler is None

    def _plan_computation(self) -> Computation:
        nodes, reserved = self.nodes(), self.reserved_memory
        if self._scheduler is None:
            return Computation(nodes, self._limits, reserved, resumable=True, earlier=self.earlier)
        # The workers find their own devices and compile their own kernels. This machine may have neither.
        return Computation(nodes, replace(self._limits, device="cpu"), reserved, count_compiler=False)

    def _tensor_memory(self) -> int:
        output = self.output
        if not self._limits.whole_process:
            return _BYTES_PER_TENSOR * output.model.tensor_count
        # What planning took is in the process's size by now, and only the files in hand have tasks.
        counts = (file.tensor_count for file in output.layout.files)
        return _BYTES_PER_TENSOR * sum(heapq.nlargest(output.store.files_at_once, counts))

    def _describe(self) -> Plan:
        output = self.output
        computation = self._computation
        budget = computation.budget
        budgets = computation.work_budgets.values()
        kept = dict.fromkeys(output.store.keeps(output.layout.sizes), "the destination's own stays without overwrite")
        return Plan(
            output.model,
            list(output.warnings),
            loaders=output.loaders,
            destination=output.store.label,
            files={path: size for path, size in output.layout.sizes.items() if path not in kept},
            left_behind={**output.model.left_behind, **output.layout.left_behind, **kept},
            download_bytes=computation.download_bytes,
            disk_bytes=self._disk.least_bytes(output.store_needs.disk),
            disk_stages=computation.disk_stages,
            _unfinished_at=output.store.kept_at if output.store.has_unfinished_work() else None,
            max_memory=max([budget.cap, *(each.cap for each in budgets)]),
            min_memory=max([budget.least - output.store_needs.spare, *(each.least for each in budgets)]),
            expected_memory=max([budget.peak, *(each.peak for each in budgets)]),
            operations=sum(work.needs.operations for work in computation.work_budgets),
            _cpu_operations=sum(work.needs.cpu_operations for work in computation.work_budgets),
            threads=budget.threads,
            device=computation.device,
            device_reason=computation.device_reason,
        )

    def _describe_resuming(self, finished: Sequence[str], ranges: Mapping[str, Sequence[Receipt]]) -> str:
        files = f"{len(finished)} of {len(self.output.layout.files)} files"
        if not ranges:
            return f"Resuming: {files} were finished by an earlier run."
        written = format_size(sum(receipt.size for receipts in ranges.values() for receipt in receipts))
        if not finished:
            return f"Resuming: {written} were written by an earlier run."
        return f"Resuming: {files}, and {written} of the rest, were written by an earlier run."

    def _write(self, delivery: Delivery) -> None:
        if self._scheduler is not None:
            from lazyckpt.engine.cluster import write_on_cluster

            write_on_cluster(delivery.files, delivery.store, self._limits, self._scheduler, delivery.listener)
        elif delivery.files:
            write_files([delivery], self._computation)

    def _computes_same_bytes(self, progress: Progress, receipts: Sequence[Receipt]) -> bool:
        """Recomputes the files and byte ranges that an earlier run wrote, and says whether their CRC32s still match."""
        # A file without a checksum was copied on the Hub, from a commit that cannot have changed.
        receipts = [receipt for receipt in self._disk.to_compare(receipts) if receipt.crc32 is not None]
        expected = {(receipt.path, receipt.spans): receipt.crc32 for receipt in receipts}
        spans_by_path: defaultdict[str, set[Spans]] = defaultdict(set)
        for receipt in receipts:
            if receipt.spans:
                spans_by_path[receipt.path].add(receipt.spans)

        def compare(receipt: Receipt) -> None:
            if receipt.crc32 != expected[receipt.path, receipt.spans]:
                raise _MismatchError(receipt.path)

        files = self.output.layout.files
        whole = [file for file in files if (file.path, ()) in expected]
        in_part = {file: spans_by_path[file.path] for file in files if file.path in spans_by_path}
        # A function that follows the job's progress would see it run to the end twice.
        shown = False if callable(progress) else progress
        self._computation.run_works(progress)
        with tracking(shown, "Comparing", sum(receipt.size for receipt in receipts)) as advance:
            listener = Listener(compare, advance)
            try:
                write_ranges(in_part, NullStore(), self._computation, listener)
                self._write(Delivery(whole, NullStore(), listener))
            except _MismatchError:
                return False
        return True

    def _record(self, receipt: Receipt) -> None:
        """Adds a written file or byte range to the resume journal, after refusing any hazard found in its values."""
        findings = Findings()
        findings.absorb(receipt.findings)
        refuse_hazards(sorted(findings.hazards), self._limits.allowed)
        self._disk.note([receipt])
        recorded = JournalKeys(self.output.model).to_journal(receipt.findings)
        self._staging.record(replace(receipt, findings=recorded))
        self._disk.free([receipt])

    def _conclude(self, receipts: Mapping[str, Receipt]) -> Conclusions:
        findings, keys = Findings(), JournalKeys(self.output.model)
        for path in self.output.layout.sizes:
            findings.absorb(keys.from_journal(receipts[path].findings))
        return conclude(self.output.model, findings, self._limits.allowed)

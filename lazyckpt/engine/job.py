"""A save: planned in full, then written, resumed if it was interrupted, and published."""

import heapq
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine.budget import refuse_planning_beyond, save_limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.conclusions import Conclusions, conclude
from lazyckpt.engine.options import SaveOptions
from lazyckpt.engine.output import Output
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.report import Plan, Report
from lazyckpt.engine.work import Work
from lazyckpt.engine.work_disk import WorkDisk
from lazyckpt.engine.writing import Listener, write_files, write_ranges
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.hazards import HazardError, refuse_hazards
from lazyckpt.model import Model
from lazyckpt.storage import log, system, watchdog
from lazyckpt.storage.identity import UNREPEATABLE
from lazyckpt.storage.null_store import NullStore
from lazyckpt.storage.sink import Receipt, Spans
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.staging import Staging, earlier_decision, was_finished
from lazyckpt.storage.store import OccupiedError, Store

_BYTES_PER_TENSOR = 300  # What planning takes for it, and later its task while its file is written.


class _MismatchError(JobError):
    """Raised when a recomputed file's checksum differs from that of an earlier run, to end the comparison."""


class Job:
    """One save of a checkpoint: the constructor only plans it, and `run` computes, writes and publishes the files."""

    def __init__(
        self, model: Model, location: str | os.PathLike[str], options: SaveOptions, earlier: Sequence[Work] = ()
    ) -> None:
        """With `earlier`, the model is provisional: it stands for one that can be built once those works have run."""
        self.started = time.monotonic()
        self._earlier = earlier
        self._limits = save_limits(options)
        refuse_planning_beyond(self._limits, _BYTES_PER_TENSOR * model.tensor_count)
        self._scheduler = options["scheduler"]
        self._output = Output(model, location, options, self._limits)  # Before the budget, which counts its memory.
        self._works = [source for source in dict.fromkeys(self._output.model.sources) if isinstance(source, Work)]
        if self._works and self._scheduler is not None:
            raise RefusedError(
                f"A cluster cannot run {self._works[0].label}. Leave out the scheduler (--scheduler), "
                "or search with a calibration that was saved."
            )
        self._computation = self._plan_computation()
        self._disk = WorkDisk(self._works, self._output, self._computation)
        self._output.store.reclaimable_disk = self._disk.reclaimable_bytes()
        self.plan = self._describe()

    def check(self) -> None:
        """Refuses a destination that cannot take the output. Changes nothing."""
        output = self._output
        watchdog.stop()
        try:
            output.check()
        except OccupiedError:
            if not (earlier_decision if self._earlier else was_finished)(output.store, output.identity):
                raise
            self.plan._risks.append(
                f"This job has already written {output.store.label}. Running it checks that output, and writes nothing."
            )
        else:
            self._disk.refuse_short_disk()
            self.plan._risks.extend(self._disk.warnings())

    def run_earlier(self, progress: Progress) -> Any:
        """Runs only the earlier works. First it refuses what the save would, and meanwhile it holds the destination.

        If a job with the same steps wrote the destination, it runs nothing, and returns that job's `Step.decision`.
        """
        output = self._output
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
            for work in self._earlier:
                work.run(self._limits, progress, resumable=True)
        finally:
            output.store.release(published=False, keep_progress=True)
        return None

    def run(self, progress: Progress) -> Report:
        """Writes the output files that no interrupted earlier run finished, and publishes the checkpoint."""
        with closing(self._disk):
            return self._run(progress)

    def _run(self, progress: Progress) -> Report:
        output = self._output
        watchdog.stop()  # Nothing may be cut short between two statements from here on.
        identity = output.identity
        staging = Staging(output.store, output.layout, identity, partial(self._computes_same_bytes, progress))
        try:
            output.check()
        except OccupiedError as refusal:
            staging.accept_existing(refusal)
            log.inform(f"Nothing to do: an earlier run of this job wrote {output.store.label}, and it is intact.")
            conclusions = self._conclude(staging.files)
            return self._finish(staging.publish(output.layout.conclude), conclusions, list(output.layout.sizes))
        if identity.key is None:
            log.inform(f"If this job stops it will start again, since {UNREPEATABLE}.")
        self._disk.refuse_short_disk()
        # A cluster's worker reports only whole files.
        with_ranges = identity.key is not None and self._scheduler is None
        keep_progress = True
        try:
            staging.begin(with_ranges=with_ranges, nondeterministic_inputs=[work.label for work in self._works])
            self._disk.resume(staging.receipts())
            resumed = [path for path in output.layout.sizes if path in staging.files]
            if resumed or staging.ranges:
                log.inform(self._describe_resuming(resumed, staging.ranges))
            total = sum(output.layout.sizes.values())
            done = sum(output.layout.sizes[path] for path in resumed)
            try:
                # Any works run here, with the destination claimed, since they may take days.
                with self._computation.tracking(progress, "Writing", total, done) as advance:
                    self._disk.start_writing(staging.receipts())
                    with_ranges |= self._disk.is_freeing  # Or nothing could be freed before its file is whole.
                    self._write(staging, Listener(partial(self._record, staging), advance), with_ranges=with_ranges)
            except RefusedError:
                # The same job would meet the same bad data. But the output may hold the only copy of GPTQ's results.
                keep_progress = self._disk.has_freed
                raise
            try:
                conclusions = self._conclude(staging.files)
            except HazardError as refusal:
                # The work is kept if a later run can recognise it, so that allowing the hazard costs no second run.
                keep_progress = identity.key is not None
                if keep_progress:
                    kept = f"The finished work is kept in {output.store.kept_at}, so that run only has to publish it."
                    refusal.args = (f"{refusal.args[0]} {kept}",)
                raise
            location = staging.publish(output.layout.conclude)
        finally:
            staging.close(keep_progress=keep_progress)
        return self._finish(location, conclusions, resumed)

    def _plan_computation(self) -> Computation:
        output = self._output
        reserved = output.store_needs.memory + output.layout.memory + self._tensor_memory()
        nodes = (node for file in output.layout.files for node in file.nodes())
        if self._scheduler is None:
            return Computation(nodes, self._limits, reserved, resumable=True, earlier=self._earlier)
        # The workers find their own devices and compile their own kernels. This machine may have neither.
        return Computation(nodes, replace(self._limits, device="cpu"), reserved, count_compiler=False)

    def _tensor_memory(self) -> int:
        output = self._output
        if not self._limits.whole_process:
            return _BYTES_PER_TENSOR * output.model.tensor_count
        # What planning took is in the process's size by now, and only the files in hand have tasks.
        counts = (file.tensor_count for file in output.layout.files)
        return _BYTES_PER_TENSOR * sum(heapq.nlargest(output.store.files_at_once, counts))

    def _describe(self) -> Plan:
        output = self._output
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
            max_memory=max([budget.cap, *(each.cap for each in budgets)]),
            min_memory=max([budget.least - output.store_needs.spare, *(each.least for each in budgets)]),
            expected_memory=max([budget.peak, *(each.peak for each in budgets)]),
            operations=sum(work.needs.operations for work in computation.work_budgets),
            threads=budget.threads,
            device=computation.device,
            device_reason=computation.device_reason,
        )

    def _describe_resuming(self, finished: Sequence[str], ranges: Mapping[str, Sequence[Receipt]]) -> str:
        files = f"{len(finished)} of {len(self._output.layout.files)} files"
        if not ranges:
            return f"Resuming: {files} were finished by an earlier run."
        written = format_size(sum(receipt.size for receipts in ranges.values() for receipt in receipts))
        if not finished:
            return f"Resuming: {written} were written by an earlier run."
        return f"Resuming: {files}, and {written} of the rest, were written by an earlier run."

    def _write(self, staging: Staging, listener: Listener, *, with_ranges: bool) -> None:
        output = self._output
        pending = []
        for file in output.layout.files:
            if file.path in staging.files:
                continue
            if file.original and (receipt := output.store.copy_on_server(file.path, file.original)):
                listener.record(receipt)
                listener.advance(file.size)
            else:
                pending.append(file)
        self._write_files(pending, output.store, listener, staging.ranges if with_ranges else None)

    def _write_files(
        self,
        files: Sequence[OutputFile],
        store: Store,
        listener: Listener,
        earlier_ranges: Mapping[str, Sequence[Receipt]] | None = None,
    ) -> None:
        if self._scheduler is not None:
            from lazyckpt.engine.cluster import write_on_cluster

            write_on_cluster(files, store, self._limits, self._scheduler, listener)
        elif files:
            write_files(files, store, self._computation, listener, earlier_ranges)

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

        files = self._output.layout.files
        whole = [file for file in files if (file.path, ()) in expected]
        in_part = {file: spans_by_path[file.path] for file in files if file.path in spans_by_path}
        # A function that follows the job's progress would see it run to the end twice.
        shown = False if callable(progress) else progress
        self._computation.run_works(progress)
        with tracking(shown, "Comparing", sum(receipt.size for receipt in receipts)) as advance:
            listener = Listener(compare, advance)
            try:
                write_ranges(in_part, NullStore(), self._computation, listener)
                self._write_files(whole, NullStore(), listener)
            except _MismatchError:
                return False
        return True

    def _record(self, staging: Staging, receipt: Receipt) -> None:
        """Adds a written file or byte range to the resume journal, after refusing any hazard found in its values."""
        findings = Findings()
        findings.absorb(receipt.findings)
        refuse_hazards(sorted(findings.hazards), self._limits.allowed)
        self._disk.note([receipt])
        staging.record(receipt)
        self._disk.free([receipt])

    def _conclude(self, receipts: Mapping[str, Receipt]) -> Conclusions:
        findings = Findings()
        for path in self._output.layout.sizes:
            findings.absorb(receipts[path].findings)
        return conclude(self._output.model, findings, self._limits.allowed)

    def _finish(self, location: str, conclusions: Conclusions, resumed: Sequence[str]) -> Report:
        for work in self._works:
            work.release()
        return Report(
            self.plan,
            destination=location,
            resumed_files=tuple(path for path in resumed if path in self.plan.files),
            seconds=time.monotonic() - self.started,
            peak_memory=system.peak_resident_bytes(),
            warnings=[*self.plan.warnings, *conclusions.warnings],
            measurements=conclusions.measurements,
        )

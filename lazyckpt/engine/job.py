"""A save: planned in full, then written, resumed if it was interrupted, and published."""

import heapq
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.containers import writer_for
from lazyckpt.containers.checks import MAX_BYTES
from lazyckpt.containers.layout import OutputFile, Writer
from lazyckpt.engine import disclosure
from lazyckpt.engine.budget import default_cap, refuse_planning_beyond, save_limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.conclusions import Conclusions, conclude
from lazyckpt.engine.options import USUAL_SHARD_SIZE, SaveOptions
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import job_identity, job_key, provenance
from lazyckpt.engine.recomputing import computes_alike
from lazyckpt.engine.report import Plan, Report
from lazyckpt.engine.work import LIBRARY_BYTES, Room, refuse_short_disk, run_works, works_of
from lazyckpt.engine.writing import Listener, write_files
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.hazards import HazardError, refuse_hazards
from lazyckpt.loaders.output import Judgement, judge_output, with_ignored_head_compared
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage import ceiling, log, system
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.identity import UNREPEATABLE, JobIdentity
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.sizes import format_size, parse_size
from lazyckpt.storage.staging import Staging, was_finished
from lazyckpt.storage.store import Demand, OccupiedError, Store

_BYTES_PER_TENSOR = 300  # What planning takes for it, and later its task while its file is written.


class Job:
    """Making one plans it: that reads no weight and changes nothing."""

    def __init__(self, model: Model, location: str | os.PathLike[str], options: SaveOptions) -> None:
        self._started = time.monotonic()
        self._limits = save_limits(options)
        refuse_planning_beyond(self._limits, _BYTES_PER_TENSOR * _tensor_count(model))
        self._scheduler = options["scheduler"]
        max_shard_size = parse_size(options["max_shard_size"], "max_shard_size")
        destination = Destination(
            location,
            overwrite=options["overwrite"],
            token=options["token"],
            private=options["private"],
            create_pr=options["create_pr"],
            commit_message=options["commit_message"],
        )
        writer = writer_for(model, destination, options["container"], max_shard_size, options["compression"])
        if options["max_shard_size"] is USUAL_SHARD_SIZE and not writer.splits_unasked:
            writer.max_shard_size = MAX_BYTES
        self._settings: dict[str, Any] = {"container": writer.container, "compression": options["compression"]}

        self._store = destination.open_store(writer.needs, writer.single_file)
        self._store.protect(model.sources)
        model = self._fit_to_share(model, writer, disclosure.copy_patterns(options["copy"]))
        # A loader takes a folder, in which the config lies beside the weights.
        is_for_loaders = writer.container == "safetensors" and not writer.single_file
        model = with_ignored_head_compared(model) if is_for_loaders else model
        model = writer.prepare(model, options["pre_tokenizer"])
        self._model = replace(model, files=self._store.side_files(model.files, model.origin))
        self._layout = writer.lay_out(self._model, Redactor(writer.private_repos).data(provenance(self._model)))

        self._store.scale_to(self._limits.max_memory or default_cap())
        demand = self._store.demand(self._layout.sizes)
        risks, loaders = self._judge(is_for_loaders)  # Before the budget, which counts the memory that this takes.
        self._works = works_of(model)
        if self._works and self._scheduler is not None:
            raise RefusedError(
                f"A cluster cannot run {self._works[0].label}. Leave out the scheduler (--scheduler), "
                "or search with a calibration that was saved."
            )
        self._rooms = {work: Room.settle(work.needs, self._limits) for work in self._works if not work.is_done}
        self._computation = self._plan_computation(demand)
        self.plan = self._describe(demand, risks, loaders)

    def check(self) -> None:
        """Refuses a destination that cannot take the output. Changes nothing."""
        ceiling.lift()
        try:
            self._store.check(self._model.local_inputs, self._layout)
        except OccupiedError:
            if not was_finished(self._store, self._identity()):
                raise
            self.plan._risks.append(
                f"This job has already written {self._store.label}. Running it checks that output, and writes nothing."
            )
        else:
            self._refuse_short_disk()

    def run(self, progress: Progress) -> Report:
        """Writes what no earlier run has, and publishes."""
        ceiling.lift()  # Nothing may be cut short between two statements from here on.
        identity = self._identity()
        staging = Staging(self._store, self._layout, identity, partial(self._computes_alike, progress))
        try:
            self._store.check(self._model.local_inputs, self._layout)
        except OccupiedError as refusal:
            staging.take_over(refusal)
            log.inform(f"Nothing to do: an earlier run of this job wrote {self._store.label}, and it is intact.")
            conclusions = self._conclude(staging.files)
            return self._finish(staging.publish(self._layout.conclude), conclusions, list(self._layout.sizes))
        if identity.key is None:
            log.inform(f"If this job stops it will start again, since {UNREPEATABLE}.")
        self._refuse_short_disk()
        # A cluster's worker reports only whole files.
        with_ranges = identity.key is not None and self._scheduler is None
        keep_progress = True
        try:
            staging.begin(with_ranges, unsteady=[work.label for work in self._works])
            resumed = [path for path in self._layout.sizes if path in staging.files]
            if resumed or staging.ranges:
                log.inform(self._describe_resuming(resumed, staging.ranges))
            total = sum(self._layout.sizes.values())
            done = sum(self._layout.sizes[path] for path in resumed)
            try:
                # With the destination claimed, since this may take days.
                run_works(self._model, self._limits, progress, for_job=True)
                with tracking(progress, "Writing", total, done) as advance:
                    self._write(staging, Listener(partial(self._record, staging), advance), with_ranges)
            except RefusedError:
                keep_progress = False  # The same job would meet the same bad data.
                raise
            try:
                conclusions = self._conclude(staging.files)
            except HazardError as refusal:
                # The work is kept if a later run can recognise it, so that allowing the hazard costs no second run.
                keep_progress = identity.key is not None
                if keep_progress:
                    kept = f"The finished work is kept in {self._store.kept_at}, so that run only has to publish it."
                    refusal.args = (f"{refusal.args[0]} {kept}",)
                raise
            location = staging.publish(self._layout.conclude)
        finally:
            staging.close(keep_progress)
        return self._finish(location, conclusions, resumed)

    def _fit_to_share(self, model: Model, writer: Writer, copy: Sequence[str]) -> Model:
        """The model with the side files that the output takes, naming nothing that its readers must not see."""
        if copy and not writer.takes_side_files:
            raise RefusedError(f"copy: {self._store.label} is one file, and takes no others. Write a folder.")
        model = disclosure.with_copies(model, copy)
        if not writer.takes_side_files:
            return model
        model = disclosure.without_outside_links(model, copy)
        hidden = self._store.private_repos(disclosure.input_repos(model), disclosure.mentioned_repos(model))
        if hidden:  # What an earlier run wrote for a private destination must not be reused.
            self._settings["private_repos"] = writer.private_repos = sorted(hidden)
        return disclosure.redacted(model, hidden)

    def _refuse_short_disk(self) -> None:
        if self._rooms:
            refuse_short_disk(self._rooms, self._computation.disk_bytes, self._store.pending_disk(self._layout))

    def _plan_computation(self, demand: Demand) -> Computation:
        reserved = demand.memory + self._layout.memory + self._tensor_memory()
        if self._rooms:
            reserved += LIBRARY_BYTES
        nodes = (node for file in self._layout.files for node in file.nodes())
        if self._scheduler is None:
            return Computation(nodes, self._limits, reserved)
        # The workers find their own devices and compile their own kernels. This machine may have neither.
        return Computation(nodes, replace(self._limits, device="cpu"), reserved, count_compiler=False)

    def _tensor_memory(self) -> int:
        if not self._limits.whole_process:
            return _BYTES_PER_TENSOR * _tensor_count(self._model)
        # What planning took is in the process's size by now, and only the files in hand have tasks.
        counts = (file.tensor_count for file in self._layout.files)
        return _BYTES_PER_TENSOR * sum(heapq.nlargest(self._store.files_at_once, counts))

    def _judge(self, is_for_loaders: bool) -> tuple[list[str], Mapping[str, str]]:
        """Refuses the hazards that headers reveal. Returns the warnings, and what each loader will do."""
        judgement = judge_output(self._model) if is_for_loaders else Judgement({}, [], [])
        allowed = refuse_hazards([*self._model.hazards, *judgement.hazards], self._limits.allowed)
        return [*allowed, *judgement.warnings, *self._store.cautions(self._layout)], judgement.loaders

    def _describe(self, demand: Demand, risks: list[str], loaders: Mapping[str, str]) -> Plan:
        computation = self._computation
        budget = computation.budget
        rooms = self._rooms.values()
        work_disk = sum(work.size for work in self._rooms) + max((room.disk for room in rooms), default=0)
        kept = dict.fromkeys(self._store.keeps(self._layout.sizes), "the destination's own stays without overwrite")
        return Plan(
            self._model,
            risks,
            loaders=loaders,
            destination=self._store.label,
            files={path: size for path, size in self._layout.sizes.items() if path not in kept},
            left_behind={**self._model.left_behind, **self._layout.left_behind, **kept},
            download_bytes=computation.download_bytes,
            disk_bytes=demand.disk + computation.disk_bytes + work_disk,
            disk_stages=computation.disk_stages,
            max_memory=max([budget.cap, *(room.cap for room in rooms)]),
            min_memory=max([budget.least - demand.spare, *(room.least for room in rooms)]),
            expected_memory=max([budget.peak, *(room.peak for room in rooms)]),
            operations=sum(work.needs.operations for work in self._rooms),
            threads=budget.threads,
            device=computation.device,
            device_reason=computation.device_reason,
        )

    def _describe_resuming(self, finished: Sequence[str], ranges: Mapping[str, Sequence[Receipt]]) -> str:
        files = f"{len(finished)} of {len(self._layout.files)} files"
        if not ranges:
            return f"Resuming: {files} were finished by an earlier run."
        written = format_size(sum(receipt.size for receipts in ranges.values() for receipt in receipts))
        if not finished:
            return f"Resuming: {written} were written by an earlier run."
        return f"Resuming: {files}, and {written} of the rest, were written by an earlier run."

    def _write(self, staging: Staging, listener: Listener, with_ranges: bool) -> None:
        pending = []
        for file in self._layout.files:
            if file.path in staging.files:
                continue
            if file.original and (receipt := self._store.adopt(file.path, file.original)):
                listener.record(receipt)
                listener.advance(file.size)
            else:
                pending.append(file)
        self._write_files(pending, self._store, listener, staging.ranges if with_ranges else None)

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

    def _identity(self) -> JobIdentity:
        key = job_key(self._model, self._layout.files, self._settings)
        return job_identity(self._model, self._layout.files, self._settings, key)

    def _computes_alike(self, progress: Progress, receipts: Sequence[Receipt]) -> bool:
        run_works(self._model, self._limits, progress, for_job=True)
        return computes_alike(receipts, self._layout.files, self._computation, self._write_files, progress)

    def _record(self, staging: Staging, receipt: Receipt) -> None:
        """Journals a file or a range. A hazard in its values stops the job now, and not when all is written."""
        findings = Findings()
        findings.absorb(receipt.findings)
        refuse_hazards(sorted(findings.hazards), self._limits.allowed)
        staging.record(receipt)

    def _conclude(self, receipts: Mapping[str, Receipt]) -> Conclusions:
        findings = Findings()
        for path in self._layout.sizes:
            findings.absorb(receipts[path].findings)
        return conclude(self._model, findings, self._limits.allowed)

    def _finish(self, location: str, conclusions: Conclusions, resumed: Sequence[str]) -> Report:
        for work in self._works:
            work.release()
        return Report(
            self.plan,
            conclusions,
            destination=location,
            resumed_files=tuple(path for path in resumed if path in self.plan.files),
            seconds=time.monotonic() - self._started,
            peak_memory=system.peak_resident_bytes(),
        )


def _tensor_count(model: Model) -> int:
    return sum(len(component.tensors) for component in model.components.values())

"""A save: planned in full, then written, resumed if it was interrupted, and published."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from lazyckpt.containers import writer_for
from lazyckpt.engine.budget import default_cap, save_limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.options import SaveOptions
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import job_key, provenance
from lazyckpt.engine.report import Plan, Report
from lazyckpt.engine.writing import Listener, write_files
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.loaders.check import Check, cautions
from lazyckpt.model import Model
from lazyckpt.storage import system
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.sizes import format_size, parse_size
from lazyckpt.storage.staging import Staging
from lazyckpt.storage.store import Demand

_BYTES_PER_TENSOR = 300  # Its place in a shard, and its task while that shard is written.


class Job:
    """Making one plans it: that reads no weight and changes nothing."""

    def __init__(self, model: Model, location: str | os.PathLike[str], options: SaveOptions) -> None:
        self._started = time.monotonic()
        self._limits = save_limits(options)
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
        self._settings = {"container": writer.container, "compression": options["compression"]}

        self._store = destination.open_store(writer.needs, writer.single_file)
        self._store.protect(model.sources)
        self._model = replace(model, files=self._store.side_files(model.files, model.origin))
        self._layout = writer.lay_out(self._model, provenance(self._model))

        self._store.scale_to(self._limits.max_memory or default_cap())
        demand = self._store.demand(self._layout.sizes)
        self._computation = self._plan_computation(demand)
        # A loader takes a folder, in which the config lies beside the weights.
        self.plan = self._describe(demand, is_for_loaders=writer.container == "safetensors" and not writer.single_file)

    def check(self) -> None:
        """Refuses a destination that cannot take the output. Changes nothing."""
        self._store.check(self._model.local_inputs)

    def run(self, progress: Progress, announce: Callable[[str], None] = lambda message: None) -> Report:
        """Writes what no earlier run has, and publishes. `announce` is told when work is reused."""
        key = job_key(self._model, self._layout.files, self._settings)
        self.check()
        staging = Staging(self._store, self._layout)
        # A cluster's worker reports only whole files.
        with_ranges = key is not None and self._scheduler is None
        keep_progress = True
        try:
            staging.begin(key, with_ranges)
            resumed = [path for path in self._layout.sizes if path in staging.files]
            if resumed or staging.ranges:
                announce(self._describe_resuming(resumed, staging.ranges))
            total = sum(self._layout.sizes.values())
            done = sum(self._layout.sizes[path] for path in resumed)
            with tracking(progress, "Writing", total, done) as advance:
                try:
                    self._write(staging, Listener(staging.record, advance), with_ranges)
                except RefusedError:
                    keep_progress = False  # The same job would meet the same bad data.
                    raise
            location = staging.publish(self._layout.conclude)
        finally:
            staging.close(keep_progress)
        return self._report(location, staging.files, resumed)

    def _plan_computation(self, demand: Demand) -> Computation:
        tensor_count = sum(len(component.tensors) for component in self._model.components.values())
        reserved = demand.memory + self._layout.memory + _BYTES_PER_TENSOR * tensor_count
        nodes = (node for file in self._layout.files for node in file.nodes())
        if self._scheduler is None:
            return Computation(nodes, self._limits, reserved)
        # The workers find their own devices and compile their own kernels. This machine may have neither.
        return Computation(nodes, replace(self._limits, device="cpu"), reserved, count_compiler=False)

    def _describe(self, demand: Demand, is_for_loaders: bool) -> Plan:
        model = self._model
        check = Check(model, None) if is_for_loaders else None
        risks = [] if check is None else [*check.contradictions, *cautions(model, model.target)]
        computation = self._computation
        budget = computation.budget
        return Plan(
            model,
            risks,
            loaders={} if check is None else check.loaders,
            destination=self._store.label,
            files=dict(self._layout.sizes),
            left_behind={**self._model.left_behind, **self._layout.left_behind},
            download_bytes=computation.download_bytes,
            disk_bytes=demand.disk + computation.disk_bytes,
            disk_stages=computation.disk_stages,
            max_memory=budget.cap,
            min_memory=budget.least - demand.spare,
            expected_memory=budget.peak,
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
        if self._scheduler is not None:
            from lazyckpt.engine.cluster import write_on_cluster

            write_on_cluster(pending, self._store, self._limits, self._scheduler, listener)
        elif pending:
            earlier_ranges = staging.ranges if with_ranges else None
            write_files(pending, self._store, self._computation, listener, earlier_ranges)

    def _report(self, location: str, receipts: Mapping[str, Receipt], resumed: Sequence[str]) -> Report:
        findings = Findings()
        for path in self._layout.sizes:
            findings.absorb(receipts[path].findings)
        return Report(
            self.plan,
            findings,
            destination=location,
            resumed_files=tuple(resumed),
            seconds=time.monotonic() - self._started,
            peak_memory=system.peak_resident_bytes(),
        )

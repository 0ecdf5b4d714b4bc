"""A save: planned in full, then written, resumed if it was interrupted, and published."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from lazyckpt.containers import writer_for
from lazyckpt.containers.folder_model import MANIFEST
from lazyckpt.containers.layout import OutputFile, Target
from lazyckpt.engine.budget import default_cap, save_limits
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.options import SaveOptions
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import job_key, manifest, provenance
from lazyckpt.engine.report import Plan, Report
from lazyckpt.engine.writing import write_files
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.model import Model
from lazyckpt.storage import system
from lazyckpt.storage.destination import Receipt
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.sizes import parse_size

_BYTES_PER_TENSOR = 300  # Its place in a shard, and its task while that shard is written.


class Job:
    """Making one plans it: that reads no weight and changes nothing."""

    def __init__(self, model: Model, location: str | os.PathLike[str], options: SaveOptions) -> None:
        target = Target(
            location,
            parse_size(options["max_shard_size"], "max_shard_size"),
            options["overwrite"],
            options["token"],
            options["private"],
            options["create_pr"],
            options["commit_message"],
            options["compression"],
        )
        if not target.on_hub and (target.create_pr or target.commit_message):
            raise RefusedError(
                f"create_pr and commit_message are for the Hub, but {location} does not start with hf://."
            )
        limits = save_limits(options)
        container, scheduler = options["container"], options["scheduler"]
        self._started = time.monotonic()
        self._target, self._limits, self._scheduler = target, limits, scheduler
        writer = writer_for(target, container, model)
        self._container = writer.container
        self.destination = writer.destination()
        self.destination.protect(model.sources)
        self._model = model = replace(model, files=self.destination.side_files(model.files, model.origin))
        self._layout = layout = writer.lay_out(model, provenance(model))
        self._sizes = {file.path: file.size for file in layout.files}
        if len(self._sizes) < len(layout.files):
            paths = [file.path for file in layout.files]
            twice = next(path for path in paths if paths.count(path) > 1)
            raise RefusedError(f"{twice} is both a side file of the source and a file that this job writes.")

        self.destination.scale_to(limits.max_memory or default_cap())
        demand = self.destination.demand(self._sizes)
        tensor_count = sum(len(component.tensors) for component in model.components.values())
        reserved = demand.memory + layout.memory + _BYTES_PER_TENSOR * tensor_count
        # With a cluster, the workers find their own devices; this machine may have none.
        own_limits = limits if scheduler is None else replace(limits, device="cpu")
        nodes = (node for file in layout.files for node in file.nodes())
        self._computation = computation = Computation(nodes, own_limits, reserved, count_compiler=scheduler is None)
        budget = computation.budget
        self.plan = Plan(
            model,
            destination=self.destination.label,
            files=dict(self._sizes),
            left_behind={**model.left_behind, **layout.left_behind},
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

    def check(self) -> None:
        self.destination.check(self._model.local_inputs)

    def run(self, progress: Progress, announce: Callable[[str], None] = lambda message: None) -> Report:
        destination, files = self.destination, self._layout.files
        key = job_key(self._model, files, {"container": self._container, "compression": self._target.compression})
        self.check()
        keep_progress = True
        try:
            receipts = destination.begin(key, self._sizes)
            resumed = [file.path for file in files if file.path in receipts]
            if resumed:
                announce(f"Resuming: {len(resumed)} of {len(files)} files were finished by an earlier run.")

            def finished(receipt: Receipt) -> None:
                destination.record(receipt)
                receipts[receipt.path] = receipt

            done = sum(self._sizes[path] for path in resumed)
            with tracking(progress, "Writing", sum(self._sizes.values()), done) as advance:
                try:
                    self._write([file for file in files if file.path not in receipts], finished, advance)
                except RefusedError:
                    keep_progress = False  # The same job would meet the same bad data.
                    raise
            ordered = [receipts[file.path] for file in files]
            if self._layout.has_manifest:
                if MANIFEST not in receipts:
                    finished(destination.put(MANIFEST, json_source(manifest(self._model, ordered), MANIFEST).data))
                ordered.append(receipts[MANIFEST])
            location = destination.publish(ordered)
        finally:
            destination.close(keep_progress)
        return self._report(location, ordered, resumed)

    def _write(
        self, files: Sequence[OutputFile], finished: Callable[[Receipt], None], advance: Callable[[int], None]
    ) -> None:
        pending = []
        for file in files:
            if file.original and (receipt := self.destination.adopt(file.path, file.original)):
                finished(receipt)
                advance(file.size)
            else:
                pending.append(file)
        if self._scheduler is not None:
            from lazyckpt.engine.cluster import write_on_cluster

            write_on_cluster(pending, self.destination, self._limits, self._scheduler, finished, advance)
        elif pending:
            write_files(pending, self.destination, self._computation, finished, advance)

    def _report(self, location: str, receipts: Sequence[Receipt], resumed: Sequence[str]) -> Report:
        findings = Findings()
        for receipt in receipts:
            findings.absorb(receipt.findings)
        return Report(
            self.plan,
            findings,
            destination=location,
            resumed_files=tuple(resumed),
            seconds=time.monotonic() - self._started,
            peak_memory=system.peak_resident_bytes(),
        )

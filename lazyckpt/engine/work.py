"""Long computations, such as calibration and GPTQ, that fill a scratch file which nodes then read.

A `Computation` finds the works that its nodes read, plans for them, and runs them first under its own limits.
"""

import contextlib
import gc
import json
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lazyckpt.engine.budget import Limits, end_planning, growth_since_planning, settle_cap
from lazyckpt.engine.devices import may_run_model_on_gpu
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import provenance
from lazyckpt.engine.work_folder import WorkFolder, allocated_in, record_in, results_within, works_folder
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Model
from lazyckpt.storage import log, system
from lazyckpt.storage.checksum import crc32_of
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

LIBRARY_BYTES = 160 * MIB
"""The memory that stays in use after a work has run: the kernel linker, BLAS buffers, and torch's code."""

DEFAULT_LIMITS = Limits(device="auto")
"""The limits of a work that is first needed by a read of one tensor, which has no limits of its own."""


def loaded_library_bytes(limits: Limits) -> int:
    """The part of `LIBRARY_BYTES` that the process's size has counted since an earlier run, as of a fit's first."""
    return min(LIBRARY_BYTES, growth_since_planning(limits))


@dataclass(frozen=True)
class RunNeeds:
    """The estimated memory and FLOPs of running the model over data once, for calibration, GPTQ or evaluation."""

    memory: int
    """The least memory that the run needs, in bytes."""
    stashed: int
    """The most bytes of activations and weights kept at once: in memory if the cap allows, or else on disk."""
    operations: float
    weight_bytes: int
    """The bytes of the layers' weights, in which the run's progress is counted."""
    passes: Sequence[int] = ()
    """The count of layers in each pass through the model, forward or backward."""
    cpu_operations: float = 0.0
    """Those of the `operations` that stay on the CPU when the model runs on a GPU."""
    working: int = 0
    """The part of `memory` for one batch's or one matrix's work, which a GPU must have free to take the run."""
    layer_weights: int = 0
    """The bytes of the largest layer's weights, as they are loaded."""
    outer_weights: int = 0
    """The same of the weights outside the layers, such as the embedding and the head."""
    for_gpu: int = 0
    """The host memory that a GPU adds: its context, its libraries, and the buffers of uploads."""


@dataclass(frozen=True)
class RunBudget:
    """The memory and disk granted to running the model over data once, for calibration, GPTQ or evaluation."""

    cap: int
    least: int
    peak: int
    allowance: int
    """The memory for stashed activations and weights. The rest of them go to disk."""
    disk: int
    needs: RunNeeds
    may_use_gpu: bool

    @classmethod
    def settle(cls, needs: RunNeeds, limits: Limits) -> "RunBudget":
        needed = needs.memory - loaded_library_bytes(limits) + (system.resident_bytes() if limits.whole_process else 0)
        may_use_gpu = may_run_model_on_gpu(limits, needs.operations)
        needed += needs.for_gpu * may_use_gpu
        cap, least = settle_cap(limits, needed)
        allowance = (cap - needed) * 7 // 8
        peak = needed + min(allowance, needs.stashed)
        return cls(cap, least, peak, allowance, max(0, needs.stashed - allowance), needs, may_use_gpu)


class Work(ByteSource):
    """A long computation, such as calibration or GPTQ, that writes its results to a scratch file when first needed."""

    has_exact_identity = True
    activity: str
    """The label of the work's progress bar."""
    reads_in_pass = 1
    """About how many times its pass through the model reads each weight. Works that share a pass share these."""
    further_reads = 0
    """About how many more times it reads each weight, for its own results."""

    def __init__(self, label: str, model: Model, facts: Sequence[str]) -> None:
        """Sets up a calibration or GPTQ run. `model` and `facts` identify it for resuming, so must fix its results."""
        self.label = label
        self.size = 0
        self.bounds = [0]
        """The offset in the scratch file of each result tensor, and then the end of the last."""
        self.matrices: set[int] = set()
        """The numbers of the results that a save may free. Vectors stay, since reports read such statistics later."""
        self.finished_stages = 0
        self.is_available = False
        self.inputs = model.sources
        self._model = model
        self._facts = list(facts)
        self._content = ""
        """A digest of the inputs' bytes, if a later run may resume."""
        self._folder: WorkFolder | None = None
        self._running = threading.Lock()
        self.alongside: Sequence[Work] = ()
        """While it runs: the other works that its `compute` serves too, in the same pass through the model."""

    @property
    @abstractmethod
    def needs(self) -> RunNeeds: ...

    @abstractmethod
    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        """Computes the results and writes them to the scratch file, skipping layers that an earlier run finished."""

    @property
    def identity(self) -> str:
        return digest_of([self.label, json.dumps(provenance(self._model)), *self._model.renames, *self._facts])

    @property
    def folder(self) -> WorkFolder:
        """The scratch folder, which exists once the work has started."""
        assert self._folder
        return self._folder

    def can_serve(self, other: "Work") -> bool:
        """Whether this work's pass through the model can give another work's results too."""
        return False

    def add_fact(self, fact: str) -> None:
        self._facts.append(fact)

    def reserve(self, shape: Shape, dtype: DType) -> Stored:
        """Allocates a zeroed result tensor in the scratch file of a calibration or GPTQ run, and returns it lazily."""
        node = Stored(self, self.size, shape, dtype)
        if len(shape) > 1 and node.nbytes:
            self.matrices.add(len(self.bounds) - 1)
        self.size += node.nbytes
        self.bounds.append(self.size)
        return node

    def write(self, node: Node, values: HostArray, first_row: int = 0) -> None:
        """Writes rows of a result tensor, which `reserve` allocated, to the scratch file."""
        assert isinstance(node, Stored) and node.source is self
        assert values.dtype == node.dtype.carrier and values.shape[1:] == node.shape[1:]
        offset = node.offset + first_row * (node.nbytes // node.shape[0])
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        system.write_at(self.folder.values.descriptor, offset, data)

    def finish_stage(self) -> None:
        """Records one more layer as finished, so that an interrupted run resumes after it."""
        self.finished_stages += 1
        self._record()

    def run(self, limits: Limits, progress: Progress, *, resumable: bool = False, among: Iterable["Work"] = ()) -> None:
        """Runs the computation once. If `resumable`, its results stay on disk for a later process until `release`.

        It also does each work `among` those given that it can serve.
        """
        works = sorted({self, *filter(self.can_serve, among)}, key=id)  # All threads lock them in one order.
        with contextlib.ExitStack() as stack:
            for work in works:
                stack.enter_context(work._running)
            if self.is_available:
                return
            works = [work for work in works if not work.is_available]
            budget = RunBudget.settle(max((work.needs for work in works), key=lambda needs: needs.memory), limits)
            end_planning(limits)
            for work in works:
                stack.enter_context(work._explained())
                work._open(resumable=resumable)
            if not self.is_available:
                self.alongside = [work for work in works if work is not self and not work.is_available]
                stack.callback(setattr, self, "alongside", ())
                self._compute(limits, budget, progress)

    def kept_bytes(self) -> int:
        """The bytes of scratch disk already used by the results of an interrupted earlier run."""
        return min(self.size, allocated_in(self._path()))

    def was_finished(self) -> bool:
        """Whether the scratch folder tells of a run that ended, whose inputs may have changed since."""
        return bool(record_in(self._path()).get("done"))

    def was_freed(self) -> bool:
        """Whether a save has begun to free the results in the scratch folder, to make room for its output."""
        return bool(record_in(self._path()).get("freed"))

    def record_freeing(self) -> None:
        """Records, before any result is freed, that only the save that frees them may use the others."""
        if not self.was_freed():
            self._record(done=True, freed=True)

    def reopen(self) -> bool:
        """Makes the results of a finished run readable, though some be freed. False if there is no such run."""
        with self._running, self._explained():
            if not self.is_available:
                # The inputs are compared only with those of another process.
                self._open(resumable=self._folder is None, accepts_freed=True)
            return self.is_available

    def release(self) -> None:
        """Lets the scratch files of a calibration or GPTQ run be deleted, and no longer kept for resuming."""
        if self._folder:
            self._folder.is_wanted_again = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self.is_available:
            self.run(DEFAULT_LIMITS, progress=None)
        values = self.folder.values
        if not system.read_at(values.descriptor, offset, buffer):
            raise JobError(f"The scratch file of {self.label} was cut short. Run the job again.")
        # Checked after reading, since a result is marked before it is freed.
        if values.freed(results_within(self.bounds, offset, offset + len(buffer))):
            raise JobError(
                f"A save has deleted results of {self.label}, since the disk lacks room for them and its output. "
                "Wait for it to end, and open its output."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        raise RefusedError(f"{self.label} runs on this machine only. Leave out the scheduler (--scheduler).")

    def _key(self) -> str:
        """The name of the scratch folder, a digest of the job and its inputs, by which a later run resumes."""
        return digest_of([self.identity, *(source.label for source in self.inputs)])

    def _path(self) -> Path:
        return self._folder.path if self._folder else works_folder() / self._key()

    def _open(self, *, resumable: bool, accepts_freed: bool = False) -> None:
        resumes = resumable and all(step.repeatable for step in self._model.steps)
        if self._folder is None:
            self._folder = WorkFolder(self._key() if resumes else None, self.bounds)
            weakref.finalize(self, self._folder.close)
        if resumes:  # Reading the inputs once more costs little here, and a chmod then loses nothing.
            self._content = digest_of(map(_content_of, self.inputs))
        record = self._folder.read_record()
        if record and record["content"] != self._content:
            log.warn(f"Starting {self.label} again, since an input changed.")
            record = {}
        if record.get("freed") and not accepts_freed:
            log.warn(f"Starting {self.label} again, since a save deleted its results to make room on the disk.")
            record = {}
        if not record:
            self._folder.clear()
        self.finished_stages = record.get("stages", 0)
        self.is_available = record.get("done", False)

    def _compute(self, limits: Limits, budget: RunBudget, progress: Progress) -> None:
        if self.finished_stages:
            log.inform(f"Resuming: an earlier run finished {self.finished_stages} layers of {self.label}.")
        with tracking(progress, self.activity, self.needs.weight_bytes, passes=self.needs.passes) as advance:
            self.compute(limits, budget, advance)
        for work in (self, *self.alongside):
            work._record(done=True)
            work.is_available = True
        gc.collect()  # The batches and their stream refer to each other, and so hold on to the whole stash.
        system.return_freed_memory()

    def _record(self, *, done: bool = False, freed: bool = False) -> None:
        progress = {"stages": self.finished_stages, "done": done, "freed": freed}
        self.folder.write_record({"content": self._content, **progress})

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RefusedError:
            self.release()  # The same job would meet the same bad data.
            raise
        except OSError as error:
            raise JobError(
                f"Cannot keep the results of {self.label}: {error.strerror}. "
                "Free some space, or set HF_ASSETS_CACHE to another disk."
            ) from error


def pending_works(sources: Iterable[ByteSource]) -> list[Work]:
    """Lists the calibration and GPTQ runs that these sources still need, in dependency order."""
    found = (each for source in sources if not source.is_available for each in (*source.inputs, source))
    return list(dict.fromkeys(each for each in found if isinstance(each, Work) and not each.is_available))


def _content_of(source: ByteSource) -> str:
    return source.identity if source.has_exact_identity else f"{source.size}:{crc32_of(source)}"

"""Long computations, such as calibration and GPTQ, that fill a scratch file which nodes then read.

A `Computation` finds the works that its nodes read, plans for them, and runs them first under its own limits.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lazyckpt.engine.budget import Limits, settle_cap
from lazyckpt.engine.progress import Progress, tracking
from lazyckpt.engine.provenance import provenance
from lazyckpt.errors import JobError, RefusedError
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Model
from lazyckpt.storage import log, scratch, system
from lazyckpt.storage.checksum import crc32_of
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.local import checks
from lazyckpt.storage.lock import FolderLock
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource

LIBRARY_BYTES = 160 * MIB
"""The memory that stays in use after a work has run: the kernel linker, BLAS buffers, and torch's code."""

DEFAULT_LIMITS = Limits(device="auto")
"""The limits of a work that is first needed by a read of one tensor, which has no limits of its own."""
_VERSION = 1
_VALUES = "values"
_RECORD = "record.json"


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


@dataclass(frozen=True)
class RunBudget:
    """The memory and disk granted to running the model over data once, for calibration, GPTQ or evaluation."""

    cap: int
    least: int
    peak: int
    allowance: int
    """The memory for stashed activations and weights. The rest of them go to disk."""
    disk: int

    @classmethod
    def settle(cls, needs: RunNeeds, limits: Limits) -> "RunBudget":
        needed = needs.memory + (system.resident_bytes() if limits.whole_process else 0)
        cap, least = settle_cap(limits, needed)
        allowance = (cap - needed) * 7 // 8
        peak = needed + min(allowance, needs.stashed)
        return cls(cap, least, peak, allowance, disk=max(0, needs.stashed - allowance))


class _Folder:
    """The scratch folder of a calibration or GPTQ run: its results, and the record from which it resumes."""

    def __init__(self, key: str | None) -> None:
        root = _works_folder()
        root.mkdir(parents=True, exist_ok=True)
        self._lock: FolderLock | None = None
        if key is not None:
            self.path = root / key
            with contextlib.suppress(RefusedError):  # Another job does the same work, so this one does its own.
                self._lock = FolderLock(self.path, key)
        if self._lock is None:
            self.path = Path(tempfile.mkdtemp(dir=root))
        self.is_wanted_again = True
        (self.path / _VALUES).touch(0o600)
        self._file = (self.path / _VALUES).open("r+b", buffering=0)
        self.values = self._file.fileno()
        self._owner = os.getpid()

    def read_record(self, size: int) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            record: dict[str, Any] = json.loads((self.path / _RECORD).read_bytes())
            if record.get("version") == _VERSION and os.fstat(self.values).st_size == size:
                return record
        return {}

    def clear(self, size: int) -> None:
        (self.path / _RECORD).unlink(missing_ok=True)
        self._file.truncate(0)
        self._file.truncate(size)

    def write_record(self, record: dict[str, Any]) -> None:
        if self._lock:
            os.fsync(self.values)
        draft = self.path / f"{_RECORD}.new"
        draft.write_text(json.dumps({"version": _VERSION, **record}))
        draft.replace(self.path / _RECORD)

    def close(self) -> None:
        self._file.close()
        if self._owner == os.getpid() and not (self._lock and self.is_wanted_again):
            shutil.rmtree(self.path, ignore_errors=True)
        if self._lock:
            self._lock.release()


class Work(ByteSource):
    """A long computation, such as calibration or GPTQ, that writes its results to a scratch file when first needed."""

    has_exact_identity = True
    activity: str
    """The label of the work's progress bar."""

    def __init__(self, label: str, model: Model, facts: Sequence[str]) -> None:
        """Sets up a calibration or GPTQ run. `model` and `facts` identify it for resuming, so must fix its results."""
        self.label = label
        self.size = 0
        self.finished_stages = 0
        self.warnings: list[str] = []
        self.is_available = False
        self.inputs = model.sources
        self._model = model
        self._facts = list(facts)
        self._content = ""
        """A digest of the inputs' bytes, if a later run may resume."""
        self._folder: _Folder | None = None
        self._running = threading.Lock()
        self.alongside: Sequence[Work] = ()
        """While it runs: the other works that its `compute` serves too, in the same pass through the model."""
        self._draft = _Draft(self)

    @property
    @abstractmethod
    def needs(self) -> RunNeeds: ...

    @abstractmethod
    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        """Computes the results and writes them to the scratch file, skipping layers that an earlier run finished."""

    @property
    def identity(self) -> str:
        renames = (json.dumps(dict(step.renamed)) for step in self._model.steps)
        return digest_of([self.label, json.dumps(provenance(self._model)), *renames, *self._facts])

    def can_serve(self, other: "Work") -> bool:
        """Whether this work's pass through the model can give another work's results too."""
        return False

    def add_fact(self, fact: str) -> None:
        self._facts.append(fact)

    def reserve(self, shape: Shape, dtype: DType) -> Stored:
        """Allocates a zeroed result tensor in the scratch file of a calibration or GPTQ run, and returns it lazily."""
        node = Stored(self, self.size, shape, dtype)
        self.size += node.nbytes
        return node

    def draft_of(self, node: Stored) -> Stored:
        """A lazy tensor that reads back an already written result while the computation is still running."""
        return Stored(self._draft, node.offset, node.shape, node.dtype)

    def write(self, node: Node, values: HostArray, first_row: int = 0) -> None:
        """Writes rows of a result tensor, which `reserve` allocated, to the scratch file."""
        assert self._folder and isinstance(node, Stored) and node.source is self
        assert values.dtype == node.dtype.carrier and values.shape[1:] == node.shape[1:]
        offset = node.offset + first_row * (node.nbytes // node.shape[0])
        system.write_at(self._folder.values, offset, np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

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
            for work in works:
                stack.enter_context(work._explained())
                work._open(resumes=resumable and all(step.repeatable for step in work._model.steps))
            if not self.is_available:
                self.alongside = [work for work in works if work is not self and not work.is_available]
                stack.callback(setattr, self, "alongside", ())
                self._compute(limits, budget, progress)

    def kept_bytes(self) -> int:
        """The bytes of scratch disk already used by the results of an interrupted earlier run."""
        try:
            status = (_works_folder() / self._key() / _VALUES).stat()
        except OSError:
            return 0
        return min(self.size, system.allocated_bytes(status))

    def release(self) -> None:
        """Lets the scratch files of a calibration or GPTQ run be deleted, and no longer kept for resuming."""
        if self._folder:
            self._folder.is_wanted_again = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self.is_available:
            self.run(DEFAULT_LIMITS, progress=None)
        self.read_written(offset, buffer)

    def read_written(self, offset: int, buffer: memoryview) -> None:
        assert self._folder
        if not system.read_at(self._folder.values, offset, buffer):
            raise JobError(f"The scratch file of {self.label} was cut short. Run the job again.")

    def __reduce__(self) -> tuple[Any, ...]:
        raise RefusedError(f"{self.label} runs on this machine only. Leave out the scheduler (--scheduler).")

    def _key(self) -> str:
        """The name of the scratch folder, a digest of the job and its inputs, by which a later run resumes."""
        return digest_of([self.identity, *(source.label for source in self.inputs)])

    def _open(self, *, resumes: bool) -> None:
        if self._folder is None:
            self._folder = _Folder(self._key() if resumes else None)
            weakref.finalize(self, self._folder.close)
        if resumes:  # Reading the inputs once more costs little here, and a chmod then loses nothing.
            self._content = digest_of(map(_content_of, self.inputs))
        record = self._folder.read_record(self.size)
        if record and record["content"] != self._content:
            log.warn(f"Starting {self.label} again, since an input changed.")
            record = {}
        if not record:
            self._folder.clear(self.size)
        self.finished_stages = record.get("stages", 0)
        self.warnings = record.get("warnings", [])
        self.is_available = record.get("done", False)

    def _compute(self, limits: Limits, budget: RunBudget, progress: Progress) -> None:
        if self.finished_stages:
            log.inform(f"Resuming: an earlier run finished {self.finished_stages} layers of {self.label}.")
        with tracking(progress, self.activity, self.needs.weight_bytes) as advance:
            self.compute(limits, budget, advance)
        for work in (self, *self.alongside):
            work._record(done=True)
            work.is_available = True
        system.return_freed_memory()

    def _record(self, *, done: bool = False) -> None:
        assert self._folder
        progress = {"stages": self.finished_stages, "done": done}
        self._folder.write_record({"content": self._content, "warnings": self.warnings, **progress})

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


class _Draft(ByteSource):
    """A byte source over the results that a running calibration or GPTQ has written so far."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.label = work.label
        self.size = sys.maxsize

    @property
    def identity(self) -> str:
        return self._work.identity

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._work.read_written(offset, buffer)


def pending_works(sources: Iterable[ByteSource]) -> list[Work]:
    """Lists the calibration and GPTQ runs that these sources still need, in dependency order."""
    found = (each for source in sources if not source.is_available for each in (*source.inputs, source))
    return list(dict.fromkeys(each for each in found if isinstance(each, Work) and not each.is_available))


def refuse_short_disk(budgets: Mapping[Work, RunBudget], stages: int, output: tuple[Path, int] | None) -> None:
    """Refuses a job if the scratch disk cannot hold its calibration or GPTQ results and its other data.

    Besides those results, the disk needs room for the larger of two: the activations that spill while the model runs,
    or the intermediate tensors (`stages`) plus the `output`, if that goes to the same disk.
    """
    root = scratch.scratch_root()
    output_bytes = output[1] if output and checks.share_a_disk(output[0], root) else 0
    results = sum(work.size - work.kept_bytes() for work in budgets)
    stash = max(budget.disk for budget in budgets.values())
    needed = results + max(stash, stages + output_bytes)
    if needed > (free := scratch.free_bytes()):
        raise RefusedError(
            f"Running the model{' and writing the output take' if output_bytes else ' takes'} {format_size(needed)} "
            f"on the disk of {root}, where {format_size(free)} are free. Free some space, "
            f"{'raise max_memory (--max-memory), ' if stash else ''}or set HF_ASSETS_CACHE to another disk."
        )


def _works_folder() -> Path:
    return scratch.scratch_root() / "work"


def _content_of(source: ByteSource) -> str:
    return source.identity if source.has_exact_identity else f"{source.size}:{crc32_of(source)}"

"""Tensors that a long computation of its own gives, such as calibration: it fills a file, which nodes then read.

A `Work` is among its model's sources, so a job finds it there, plans for it, and runs it before writing.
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
from collections.abc import Callable, Iterator, Mapping, Sequence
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
"""What running a work leaves in memory, as measured: the kernel linker, the BLAS's buffers, and torch's code."""

_VERSION = 1
_VALUES = "values"
_RECORD = "record.json"


@dataclass(frozen=True)
class RunNeeds:
    """Estimates, in bytes and floating-point operations."""

    memory: int
    """The least that it runs in."""
    stashed: int
    """What it keeps besides, at one time: in memory as far as the cap allows, and otherwise on disk."""
    operations: float
    weight_bytes: int
    """What its progress is counted in."""


@dataclass(frozen=True)
class RunBudget:
    """What limits leave for some needs."""

    cap: int
    least: int
    peak: int
    allowance: int
    """The memory for what is stashed."""
    disk: int

    @classmethod
    def settle(cls, needs: RunNeeds, limits: Limits) -> "RunBudget":
        needed = needs.memory + (system.resident_bytes() if limits.whole_process else 0)
        cap, least = settle_cap(limits, needed)
        allowance = (cap - needed) * 7 // 8
        peak = needed + min(allowance, needs.stashed)
        return cls(cap, least, peak, allowance, disk=max(0, needs.stashed - allowance))


class _Folder:
    """The values and the record of finished stages. It outlives the process only while a job may need it again."""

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
    """Reading it runs it, under default limits, unless a job already has."""

    has_exact_identity = True
    activity: str
    """What the progress bar says."""

    def __init__(self, label: str, model: Model, facts: Sequence[str]) -> None:
        """The `model` and the `facts` are all that decides the values."""
        self.label = label
        self.size = 0
        self.finished_stages = 0
        self.warnings: list[str] = []
        self.is_done = False
        self._model = model
        self._facts = list(facts)
        self._content = ""
        """A digest of the inputs' bytes, if a later run may resume."""
        self._folder: _Folder | None = None
        self._running = threading.Lock()
        self._draft = _Draft(self)

    @property
    @abstractmethod
    def needs(self) -> RunNeeds: ...

    @abstractmethod
    def compute(self, limits: Limits, budget: RunBudget, advance: Callable[[int], None]) -> None:
        """Writes what the `finished_stages` have not."""

    @property
    def identity(self) -> str:
        renames = (json.dumps(dict(step.renamed)) for step in self._model.steps)
        return digest_of([self.label, json.dumps(provenance(self._model)), *renames, *self._facts])

    def add_fact(self, fact: str) -> None:
        self._facts.append(fact)

    def reserve(self, shape: Shape, dtype: DType) -> Stored:
        """A tensor that `compute` will write. It is zeros otherwise."""
        node = Stored(self, self.size, shape, dtype)
        self.size += node.nbytes
        return node

    def draft_of(self, node: Stored) -> Stored:
        """A reserved tensor, for `compute` itself to read once it has written it."""
        return Stored(self._draft, node.offset, node.shape, node.dtype)

    def write(self, node: Node, values: HostArray, first_row: int = 0) -> None:
        """Some rows of a reserved tensor."""
        assert self._folder and isinstance(node, Stored) and node.source is self
        assert values.dtype == node.dtype.carrier and values.shape[1:] == node.shape[1:]
        offset = node.offset + first_row * (node.nbytes // node.shape[0])
        system.write_at(self._folder.values, offset, np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def finish_stage(self) -> None:
        """What has been written so far need not be computed again."""
        self.finished_stages += 1
        self._record()

    def run(self, limits: Limits, progress: Progress, *, for_job: bool = False) -> None:
        """With `for_job`, the values outlive the process until `release`."""
        with self._running:
            if self.is_done:
                return
            budget = RunBudget.settle(self.needs, limits)
            with self._explained():
                self._open(resumes=for_job and all(step.repeatable for step in self._model.steps))
                if not self.is_done:
                    self._compute(limits, budget, progress)

    def kept_bytes(self) -> int:
        """The disk that an earlier run's values take already. They are either reused or deleted."""
        try:
            status = (_works_folder() / self._key() / _VALUES).stat()
        except OSError:
            return 0
        return min(self.size, system.allocated_bytes(status))

    def release(self) -> None:
        """The values are deleted once nothing in this process refers to them."""
        if self._folder:
            self._folder.is_wanted_again = False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if not self.is_done:
            self.run(Limits(device="auto"), progress=None)
        self.read_written(offset, buffer)

    def read_written(self, offset: int, buffer: memoryview) -> None:
        assert self._folder
        if not system.read_at(self._folder.values, offset, buffer):
            raise JobError(f"The scratch file of {self.label} was cut short. Run the job again.")

    def __reduce__(self) -> tuple[Any, ...]:
        raise RefusedError(f"{self.label} runs on this machine only. Leave out the scheduler (--scheduler).")

    def _key(self) -> str:
        """Names the folder in which a later run finds this one's values."""
        return digest_of([self.identity, *(source.label for source in self._model.sources)])

    def _open(self, *, resumes: bool) -> None:
        sources = self._model.sources
        if self._folder is None:
            self._folder = _Folder(self._key() if resumes else None)
            weakref.finalize(self, self._folder.close)
        if resumes:  # Reading the inputs once more costs little here, and a chmod then loses nothing.
            self._content = digest_of(map(_content_of, sources))
        record = self._folder.read_record(self.size)
        if record and record["content"] != self._content:
            log.warn(f"Starting {self.label} again, since an input changed.")
            record = {}
        if not record:
            self._folder.clear(self.size)
        self.finished_stages = record.get("stages", 0)
        self.warnings = record.get("warnings", [])
        self.is_done = record.get("done", False)

    def _compute(self, limits: Limits, budget: RunBudget, progress: Progress) -> None:
        if self.finished_stages:
            log.inform(f"Resuming: an earlier run finished {self.finished_stages} layers of {self.label}.")
        with tracking(progress, self.activity, self.needs.weight_bytes) as advance:
            self.compute(limits, budget, advance)
        self._record(done=True)
        self.is_done = True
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
    """A work's values as far as they are written. Reading them does not wait for the rest."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.label = work.label
        self.size = sys.maxsize

    @property
    def identity(self) -> str:
        return self._work.identity

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._work.read_written(offset, buffer)


def works_of(model: Model) -> list[Work]:
    """Each comes after those that it reads."""
    return list(dict.fromkeys(source for source in model.sources if isinstance(source, Work)))


def with_inputs(source: ByteSource) -> tuple[ByteSource, ...]:
    """The source, after all that it reads if it is a work."""
    return (*source._model.sources, source) if isinstance(source, Work) else (source,)


def awaits_work(node: Node) -> bool:
    """Whether the node is a reserved tensor of a work that has not run."""
    return isinstance(node, Stored) and isinstance(node.source, Work) and not node.source.is_done


def run_works(model: Model, limits: Limits, progress: Progress, *, for_job: bool = False) -> None:
    """Before its tensors are read, which would run them under default limits."""
    for work in works_of(model):
        work.run(limits, progress, for_job=for_job)


def refuse_short_disk(budgets: Mapping[Work, RunBudget], stages: int, output: tuple[Path, int] | None) -> None:
    """Refuses works whose results do not fit their disk together with all else that the job keeps there.

    The results stay until the job ends. Beside them lie first what a work stashes, and then the `stages` and,
    if its folder is on the same disk, the `output`.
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

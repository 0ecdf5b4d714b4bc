"""The disk that a save with calibration or GPTQ takes, and how it gets by with one copy of the quantized weights.

GPTQ keeps its results in a scratch file, from which the output is written. If one disk lacks room for both, each
matrix is freed from the scratch file as soon as every piece of output that reads it is durable.

A resumed save normally computes its earlier output again, to be sure that it came from the same run of GPTQ. Freed
matrices cannot be read for that, so the scratch folder lists the pieces that were written from its values.
"""

import heapq
import json
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine import ranges
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.output import Output
from lazyckpt.engine.provenance import provenance
from lazyckpt.engine.work import Work
from lazyckpt.engine.work_folder import ValuesFile, results_within
from lazyckpt.engine.writing import MOST_OPEN_FILES
from lazyckpt.errors import JobError, RefusedError, some
from lazyckpt.graph.evaluate import chain, cost_of, upstream
from lazyckpt.graph.node import Precomputed
from lazyckpt.graph.regions import whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage import log, scratch, system
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.local import checks
from lazyckpt.storage.sink import Receipt, Spans, writing_to
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.staging import IncomparableError


class _Result(NamedTuple):
    """One tensor in the scratch file of a calibration or GPTQ run."""

    work: Work
    number: int

    @property
    def size(self) -> int:
        return self.work.bounds[self.number + 1] - self.work.bounds[self.number]


@dataclass(frozen=True, eq=False)
class _Piece:
    """An output file or a range of one that is recorded as written in one go, with the GPTQ results that it reads."""

    path: str
    spans: Spans
    size: int
    results: frozenset[_Result]


class WorkDisk:
    """Counts the disk that a save with calibration or GPTQ needs, and frees GPTQ's results as they are written."""

    def __init__(self, works: Sequence[Work], output: Output, computation: Computation, *, may_free: bool) -> None:
        """`may_free` is false if other outputs may read the same results."""
        self._may_free = may_free
        self._works = works
        self._output = output
        self._computation = computation
        self.is_freeing = False
        self._keeps_list = False
        """Whether the works' folders list each piece of output that is written."""
        self._claimed: set[Work] = set()
        """The works with freed results that this save, and no other, has kept readable."""
        self._lock = threading.Lock()
        self._values: dict[Work, ValuesFile] = {}
        """The file of each work that this save is written from."""
        self._unwritten: dict[str, dict[Spans, _Piece]] = {}
        self._waiting: dict[_Result, int] = {}
        """How many unwritten pieces of output read each matrix."""

    # Planning

    def least_bytes(self, output_bytes: int) -> int:
        """The least disk that the save needs in all, if its destination takes `output_bytes` on this machine."""
        results = sum(work.size for work in self._computation.work_budgets)
        writing = self._computation.disk_bytes + output_bytes - self._saving
        return results + (max(self._stash, writing) if self._shares_disk else self._stash + writing)

    def reclaimable_bytes(self) -> int:
        """How much of the results that are on the destination's disk already can give way to the output."""
        return min(self._saving, sum(work.kept_bytes() for work in self._works))

    def refuse_short_disk(self) -> None:
        """Refuses a job if the scratch disk cannot hold its calibration or GPTQ results and its other data.

        Besides those results, the disk needs room for the larger of two: the activations that spill while the model
        runs, or the intermediate tensors plus the output, if that goes to the same disk, less what can be freed.
        """
        budgets = self._computation.work_budgets
        if not budgets and not self._saving:
            return
        running, writing = self._further_bytes()
        needed = max(running, writing - self._saving)
        if needed > (free := scratch.free_bytes()):
            raise RefusedError(
                f"Running the model{' and writing the output take' if self._shares_disk else ' takes'} "
                f"{format_size(needed)} on the disk of {scratch.scratch_root()}, where {format_size(free)} are free. "
                f"Free some space, {'raise max_memory (--max-memory), ' if self._stash else ''}"
                "or set HF_ASSETS_CACHE to another disk."
            )

    def warnings(self) -> list[str]:
        """Tells that the results of GPTQ will not outlast the save, if the disk lacks room for them and the output."""
        return [self._freeing_note()] if self._saving and self._further_bytes()[1] > scratch.free_bytes() else []

    def _further_bytes(self) -> tuple[int, int]:
        """The disk that is needed beyond what is in use now: to run the model, and to write with nothing freed."""
        budgets = self._computation.work_budgets
        results = sum(work.size - work.kept_bytes() for work in budgets)
        layout = self._output.layout
        pending = self._output.store.pending_disk(layout)
        writing = results + self._computation.disk_bytes
        running = results + self._stash
        if pending and self._shares_disk:
            writing += pending[1]
            if any(work.was_finished() for work in budgets):  # If it runs again, the partial output goes first.
                running -= sum(layout.sizes.values()) - pending[1]
        return running, writing

    def _freeing_note(self) -> str:
        labels = some([work.label for work in self._read_works if work.matrices])
        return (
            f"The disk lacks room for both the output and the results of {labels}, so those are deleted as they are "
            f"written. Open the saved output to use them again, or else {labels} runs a second time."
        )

    @property
    def _stash(self) -> int:
        return max((budget.disk for budget in self._computation.work_budgets.values()), default=0)

    @cached_property
    def _shares_disk(self) -> bool:
        pending = self._output.store.pending_disk(self._output.layout) if self._works else None
        return pending is not None and checks.share_a_disk(pending[0], scratch.scratch_root())

    @cached_property
    def _saving(self) -> int:
        """The bytes by which freeing lowers the most disk that is in use. 0 where nothing can be freed."""
        if not self._may_free or not self._shares_disk or not any(work.matrices for work in self._works):
            return 0
        if not (block := scratch.hole_bytes()):
            return 0
        pieces = self._pieces
        readers = self._readers
        # What is read again much later, such as a tied embedding, is on the disk twice until then.
        left = {
            result: result.size
            for result, at in readers.items()
            if at[-1] - at[0] == len(at) - 1 and pieces[at[0]].path == pieces[at[-1]].path
        }
        replaced = []
        for piece in pieces:
            room = piece.size
            for result in sorted(piece.results & left.keys(), key=lambda result: readers[result][-1]):
                taken = min(room, left[result])
                left[result] -= taken
                room -= taken
            replaced.append(piece.size - room)
        # So are the pieces in hand, the matrices that lie partly in them, and the blocks at each matrix's two ends.
        in_hand = self._computation.budget.threads + min(MOST_OPEN_FILES, len({piece.path for piece in pieces}))
        straddling = (result.size for result in left if len(readers[result]) > 1)
        margin = sum(heapq.nlargest(in_hand, replaced)) + sum(heapq.nlargest(in_hand, straddling))
        return max(0, sum(replaced) - margin - 2 * block * len(left))

    @cached_property
    def _pieces(self) -> list[_Piece]:
        """The pieces of output that read any result of a calibration or GPTQ, in the order of writing."""
        return [piece for file in self._output.layout.files for piece in _pieces_of(file) if piece.results]

    @cached_property
    def _readers(self) -> Mapping[_Result, Sequence[int]]:
        """For each matrix that may be freed, the positions of the pieces of output that read it."""
        readers = defaultdict(list)
        for position, piece in enumerate(self._pieces):
            for result in piece.results:
                if result.number in result.work.matrices:
                    readers[result].append(position)
        return readers

    @cached_property
    def _read_works(self) -> list[Work]:
        read = {result.work for piece in self._pieces for result in piece.results}
        return [work for work in self._works if work in read]

    # Running

    def to_compare(self, receipts: Sequence[Receipt]) -> Sequence[Receipt]:
        """Picks those of an earlier run's files and ranges that must be computed again, to see that they still match.

        That is all of them, unless that run freed results. If GPTQ must then run again, it needs their room, so an
        `IncomparableError` has them discarded.
        """
        if not (spent := self._spent_works()):
            return receipts
        if (unlisted := self._reopen(spent, receipts)) is None:
            raise IncomparableError(
                f"results of {some([work.label for work in spent])} were deleted to make room, "
                "and the unfinished output cannot stand in for them"
            )
        return unlisted

    def resume(self, kept: Sequence[Receipt]) -> None:
        """Goes on with results of which some are freed if the `kept` output holds those, or else has GPTQ run again."""
        if not kept:
            self.close()
        elif spent := self._spent_works():
            self._reopen(spent, kept)
        self._hold_values()

    def start_writing(self, kept: Sequence[Receipt]) -> None:
        """Decides, once the works have run, whether their results must be freed to make room for the output."""
        self._hold_values()
        if self._saving:
            unwritten = sum(self._output.layout.sizes.values()) - sum(receipt.size for receipt in kept)
            self.is_freeing = self._computation.disk_bytes + unwritten > scratch.free_bytes()
        self._keeps_list = self.is_freeing or self.has_freed
        self.note(kept)
        if self.is_freeing:
            log.inform(self._freeing_note())
            for piece in self._pieces:
                self._unwritten.setdefault(piece.path, {})[piece.spans] = piece
            self._waiting = {result: len(positions) for result, positions in self._readers.items()}
            self.free(kept)

    def note(self, receipts: Sequence[Receipt]) -> None:
        """Notes that files or ranges came from the works' present values. Call it before the journal records them."""
        with self._lock:
            for work, values in self._values.items():
                if work.folder.values is not values:
                    raise JobError(f"Another job ran {work.label} again while this one was writing. Run this again.")
                if self._keeps_list and receipts:
                    work.folder.add_written(map(self._digest, receipts))

    def free(self, receipts: Iterable[Receipt]) -> None:
        """Frees the matrices that no other piece of output needs. Call it after the journal has recorded these."""
        with self._lock:
            finished = defaultdict(list)
            for piece in self._take(receipts):
                for result in piece.results & self._waiting.keys():
                    self._waiting[result] -= 1
                    if not self._waiting[result]:
                        finished[result.work].append(result.number)
            for work, numbers in finished.items():
                with writing_to(self._output.store.label):
                    self._claimed.add(work)
                    work.record_freeing()
                    # The output and its journal are on this disk too, and must survive a power cut from here on.
                    system.sync_disk(self._values[work].descriptor)
                    self._values[work].free(numbers)

    @property
    def has_freed(self) -> bool:
        """Whether the save reads results of which some exist only in its unfinished output."""
        return any(work.is_available for work in self._claimed)

    def close(self) -> None:
        """Stops freeing. A work that has lost results runs again when it is next read."""
        with self._lock:
            self._unwritten = {}
            self._keeps_list = False
            self._values = {}
            while self._claimed:
                self._claimed.pop().is_available = False

    def _spent_works(self) -> list[Work]:
        """The works whose results a save to this disk has begun to free."""
        return [work for work in self._works if work.was_freed()] if self._shares_disk else []

    def _reopen(self, spent: Sequence[Work], receipts: Sequence[Receipt]) -> list[Receipt] | None:
        """Makes what is left of the works' results readable, if that and the output written from them are enough.

        Returns those of the files and ranges that are not known to come from these results, or None if it is not.
        """
        self._claimed.update(work for work in spent if not work.is_available)
        if all(work.reopen() for work in self._read_works):
            lists = [work.folder.written() for work in self._read_works]
            listed = set.intersection(*lists) if lists else set()
            if self._can_finish(receipt for receipt in receipts if self._digest(receipt) in listed):
                return [receipt for receipt in receipts if self._digest(receipt) not in listed]
        self.close()
        return None

    def _hold_values(self) -> None:
        for work in self._works:
            if work.is_available:
                self._values.setdefault(work, work.folder.values)

    def _take(self, receipts: Iterable[Receipt]) -> Iterator[_Piece]:
        """Removes and yields the unwritten pieces of output that these files and ranges cover."""
        for receipt in receipts:
            if not receipt.spans:
                yield from self._unwritten.pop(receipt.path, {}).values()
            elif piece := self._unwritten.get(receipt.path, {}).pop(receipt.spans, None):
                yield piece

    def _can_finish(self, written: Iterable[Receipt]) -> bool:
        """Whether the rest of the output can be written without any result that is freed."""
        done = {(receipt.path, receipt.spans) for receipt in written}
        freed = {_Result(work, number) for work in self._read_works for number in work.folder.values.freed()}
        rest = (piece for piece in self._pieces if done.isdisjoint([(piece.path, ()), (piece.path, piece.spans)]))
        return all(freed.isdisjoint(piece.results) for piece in rest)

    def _digest(self, receipt: Receipt) -> str:
        return digest_of([self._recipe, json.dumps([receipt.path, receipt.spans, receipt.crc32])])

    @cached_property
    def _recipe(self) -> str:
        """A digest of all that decides the output, beyond the works, which compare their own inputs by content."""
        model = self._output.model
        compared = {source for work in self._read_works for source in (work, *work.inputs)}
        others = (source.identity for source in model.sources if source not in compared)
        return digest_of([json.dumps(provenance(model)), *others])


def _pieces_of(file: OutputFile) -> Iterator[_Piece]:
    if file.size > ranges.RANGE_BYTES and file.splits_tensors:
        for portions, spans in ranges.ranges_of(file):
            yield _Piece(file.path, spans, sum(stop - start for start, stop in spans), _results_read(portions))
    else:
        yield _Piece(file.path, (), file.size, _results_read(ranges.portions_of(file)))


def _results_read(portions: Iterable[ranges.Portion]) -> frozenset[_Result]:
    """The results of calibration or GPTQ that are read to write some tensors, by their earlier passes too."""
    results: set[_Result] = set()
    for producer, _, wanted in portions:
        if 0 in producer.shape:
            continue
        passes = upstream(link for link in chain(producer) if isinstance(link, Precomputed))
        reads = cost_of(producer, wanted or whole(producer.shape)).reads
        reads += [(link, whole(link.shape)) for link in passes if isinstance(link, Stored)]
        for stored, region in reads:
            if isinstance(work := stored.source, Work):
                start, length = stored.byte_range(region)
                results.update(_Result(work, number) for number in results_within(work.bounds, start, start + length))
    return frozenset(results)

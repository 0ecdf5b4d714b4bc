"""Lets several outputs share one read of their sources, and the steps that they have in common.

Each output is written in its own order, by the same tasks as if it were saved alone. `survey` finds what they share
and cuts it into blocks, `lockstep` interleaves their tasks so that all need a block at about the same time, and
`blocks` keeps it from its first reader to its last. A block that is not kept is computed again, so none of this can
change a byte.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TypeAlias

from lazyckpt.containers.layout import OutputFile
from lazyckpt.engine import ranges
from lazyckpt.engine.budget import Budget
from lazyckpt.engine.schedule import Task
from lazyckpt.engine.sharing.blocks import SharedBlocks
from lazyckpt.engine.sharing.lockstep import Lockstep
from lazyckpt.engine.sharing.pages import PagePool
from lazyckpt.engine.sharing.survey import Survey
from lazyckpt.engine.thread_pool import ThreadPool
from lazyckpt.storage import scratch
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.sizes import MIB

LEAST_MEMORY = 24 * MIB
"""What a computation must reserve for shared blocks. They also take half of what its cap has to spare."""

_MOST_MEMORY = 512 * MIB

Unwritten: TypeAlias = tuple[Sequence[OutputFile], Mapping[str, Sequence[Receipt]]]
"""The files that one output lacks, and the ranges of them that an interrupted run wrote."""


class Sharing:
    """The plan by which some outputs are written together. Making it reads no weight."""

    def __init__(self, outputs: Sequence[Unwritten], budget: Budget) -> None:
        self._chunker = budget.chunker
        producers = ((task.producer for task in _dry_tasks(*output)) for output in outputs)
        self._survey = Survey(producers, budget.chunk_bytes)
        forecast = Lockstep(self._survey, self._chunker).rehearse([_dry_tasks(*output) for output in outputs])
        self.download_bytes = forecast.download
        # The threads are at work on the last few turns too.
        waiting = forecast.kept + budget.threads * budget.chunk_bytes if forecast.kept else 0
        self.memory = min(waiting, _MOST_MEMORY, LEAST_MEMORY + (budget.cap - budget.peak) // 2)
        self.disk_bytes = waiting - self.memory

    @contextmanager
    def interleaved(self, queues: Sequence[Iterable[Task]], pool: ThreadPool) -> Iterator[Iterator[Task]]:
        """Makes one queue of the outputs' tasks, in which they read what they share from one copy."""
        # Half of the disk is left to the outputs. What finds no room is only computed again.
        with closing(PagePool(self.memory, scratch.free_bytes() // 2)) as pages:
            yield SharedBlocks(self._survey, pages, pool).tasks(Lockstep(self._survey, self._chunker).turns(queues))


def _dry_tasks(files: Sequence[OutputFile], earlier: Mapping[str, Sequence[Receipt]]) -> Iterator[Task]:
    """The tasks that will fill some files, without anywhere to deliver."""
    for file in files:
        written = {receipt.spans for receipt in earlier.get(file.path, ())}
        for portions, spans in ranges.ranges_of(file):
            for portion in portions if spans not in written else ():
                yield Task(portion.producer, lambda region, arrays: None, region=portion.region)

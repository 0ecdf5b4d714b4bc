"""Interleaves the tasks of several outputs, so that they go through what they share side by side."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from lazyckpt.engine.schedule import Task
from lazyckpt.engine.sharing.survey import Block, Read, Survey
from lazyckpt.graph.chunking import Chunker, tile_of
from lazyckpt.graph.evaluate import stages_behind
from lazyckpt.graph.node import Precomputed
from lazyckpt.graph.regions import tiles_within, whole
from lazyckpt.graph.stored import Stored

SLICE_ELEMENTS = 1 << 23
"""A large tensor is taken in slices of this size, so that no output gets further ahead than that."""


class Turn(NamedTuple):
    """One slice of one output's task, with the shared blocks that must be kept until it is done."""

    task: Task
    blocks: list[Block]


class Forecast(NamedTuple):
    """What writing the outputs together takes, in bytes."""

    download: int
    kept: int
    """The most that waits at one time for a later reader. It grows where the outputs' orders of tensors differ."""


class Lockstep:
    """One pass over the outputs' tasks, which decides whose turn is next. It does not depend on any timing."""

    def __init__(self, survey: Survey, chunker: Chunker) -> None:
        self._survey = survey
        self._chunker = chunker
        self._met: set[int | Precomputed] = set()

    def turns(self, outputs: Sequence[Iterable[Task]]) -> Iterator[Turn]:
        """Yields every output's tasks in slices, each output's in its own order.

        An output goes first if all that it needs has been read already, since that frees blocks. Otherwise it is the
        turn of the one that has read least.
        """
        queues = [self._slices(number, tasks) for number, tasks in enumerate(outputs)]
        heads = {number: head for number, queue in enumerate(queues) if (head := next(queue, None))}
        progress = [0] * len(queues)
        while heads:
            number = min(heads, key=lambda number: (self._reads_new(heads[number][1]), progress[number]))
            while True:
                task, reads = heads[number]
                progress[number] += sum(read.nbytes for read in reads if isinstance(read, Block))
                yield Turn(task, self._meet(reads))
                if not (head := next(queues[number], None)):
                    del heads[number]
                    break
                heads[number] = head
                # Another output's turn would free this tensor's stages, and each slice would compute them again.
                if head[0].producer is not task.producer or not stages_behind(task.producer):
                    break

    def rehearse(self, outputs: Sequence[Iterable[Task]]) -> Forecast:
        """Goes through the turns without computing, and counts each block's readers in the survey."""
        readers = self._survey.readers
        download = 0
        changes: list[int] = []
        last_turns: dict[int, int] = {}
        for turn, (_, blocks) in enumerate(self.turns(outputs)):
            changes += [0, 0]  # What a turn adds, and what is freed after it.
            for block in blocks:
                readers[block.number] += 1
                if not block.grid.is_kept:
                    continue
                size = block.nbytes
                if block.number in last_turns:
                    changes[2 * last_turns[block.number] + 1] += size
                else:
                    changes[-2] += size
                    download += size * isinstance(block.grid.producer, Stored)
                changes[-1] -= size
                last_turns[block.number] = turn
        return Forecast(download, max(accumulate(changes), default=0))

    def _slices(self, output: int, tasks: Iterable[Task]) -> Iterator[tuple[Task, list[Read]]]:
        for task in tasks:
            producer = task.producer
            if 0 in producer.shape:
                continue
            elements = max(SLICE_ELEMENTS, math.prod(self._chunker.tiling(producer).tile))
            for region in tiles_within(task.region or whole(producer.shape), tile_of(producer, elements)):
                yield replace(task, region=region, output=output), self._survey.reads(producer, region)

    def _reads_new(self, reads: Iterable[Read]) -> bool:
        return not self._met.issuperset(map(_key, reads))

    def _meet(self, reads: Iterable[Read]) -> list[Block]:
        """The blocks among `reads`, and those that it takes to compute whatever is read for the first time."""
        blocks = []
        for read in reads:
            if isinstance(read, Block):
                blocks.append(read)
            if _key(read) not in self._met:
                self._met.add(_key(read))
                blocks += self._meet(self._survey.reads_behind(read))
        return blocks


def _key(read: Read) -> int | Precomputed:
    return read.number if isinstance(read, Block) else read

"""Finds the files and lazy tensors that several outputs read, and numbers their blocks."""

import itertools
import math
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lazyckpt.engine.ranges import result_bytes
from lazyckpt.engine.sharing.twins import twins_among
from lazyckpt.graph.chunking import Chunker
from lazyckpt.graph.evaluate import chain, upstream
from lazyckpt.graph.node import Precomputed, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, coarsen, dense_strides, volume, whole, widen
from lazyckpt.graph.stored import Stored, whole_file
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

FILE_BLOCK = 4 * MIB


class BlockGrid(NamedTuple):
    """A shared file or lazy tensor, cut into blocks of the shape `tile`, which are numbered from `first` on."""

    producer: Producer
    tile: Shape
    first: int
    is_kept: bool
    """False for a local file. The outputs read that at the same pace, and the system's page cache keeps it."""

    def blocks(self, region: Region) -> Iterator["Block"]:
        """The blocks that overlap a region."""
        shape = self.producer.shape
        strides = dense_strides(tuple(map(ceil_div, shape, self.tile)))
        for position in itertools.product(*itertools.starmap(range, coarsen(region, self.tile))):
            edges = zip(position, self.tile, shape, strict=True)
            own = tuple([(index * size, min((index + 1) * size, extent)) for index, size, extent in edges])
            yield Block(self.first + sum(map(operator.mul, position, strides)), self, own)


class Block(NamedTuple):
    """The unit in which a shared file is downloaded, or a shared tensor is computed."""

    number: int
    grid: BlockGrid
    region: Region

    @property
    def nbytes(self) -> int:
        return result_bytes(self.grid.producer, self.region)


Read = Block | Precomputed
"""What computing a region draws on directly: a shared block, or a statistic or stage with a pass of its own."""


class Survey:
    """What the outputs share. Each output is given as the graph operations that fill its files."""

    def __init__(self, outputs: Iterable[Iterable[Producer]], chunk_bytes: int) -> None:
        self.readers = array("i")
        """How many tasks read each block. `Lockstep.rehearse` counts them."""
        self._files: dict[ByteSource, BlockGrid] = {}
        self._by_identity: dict[tuple[str, str], BlockGrid] = {}
        # A block is computed in what its reader has left of the thread's buffer.
        chunker = Chunker(chunk_bytes // 2, chunk_bytes // 2)
        needed = [list(producers) for producers in outputs]
        groups = [[producer] for producer in _last_common_steps(needed)]
        self._tensors: dict[Producer, BlockGrid] = {}
        for group in (*groups, *twins_among(upstream(itertools.chain.from_iterable(needed)))):
            grid = self._grid(group[0], chunker.tiling(group[0]).tile, is_kept=True)
            self._tensors |= dict.fromkeys(group, grid)

    def of_tensor(self, producer: Producer) -> BlockGrid | None:
        return self._tensors.get(producer)

    def of_file(self, source: ByteSource) -> BlockGrid | None:
        """The blocks of a file that some task was found to read."""
        return self._files.get(source)

    def reads(self, producer: Producer, region: Region) -> list[Read]:
        """Lists what is read to compute a region, without looking behind a shared block."""
        found: dict[int | Precomputed, Read] = {}
        self._add_reads(producer, region, found, set())
        return list(found.values())

    def reads_behind(self, read: Read) -> list[Read]:
        """Lists what is read in turn to compute a shared block, a statistic or a stage."""
        if isinstance(read, Precomputed):
            needs: Sequence[tuple[Producer, Region]] = [(node, whole(node.shape)) for node in read.partials]
        else:
            needs = read.grid.producer.needs(read.region)
        return [each for node, region in needs for each in self.reads(node, region)]

    def _add_reads(
        self,
        producer: Producer,
        region: Region,
        found: dict[int | Precomputed, Read],
        seen: set[tuple[Producer, Region]],
    ) -> None:
        region = widen(region, producer.grain, producer.shape)
        if not volume(region) or (producer, region) in seen:
            return
        seen.add((producer, region))
        if isinstance(producer, Precomputed):
            found[producer] = producer
        elif grid := self._tensors.get(producer):
            found.update((block.number, block) for block in grid.blocks(region))
        elif not isinstance(producer, Stored):
            for node, needed in producer.needs(region):
                self._add_reads(node, needed, found, seen)
        elif not isinstance(producer.source, MemorySource):
            start, length = producer.byte_range(region)
            blocks = self._file_grid(producer.source).blocks(((start, start + length),))
            found.update((block.number, block) for block in blocks)

    def _file_grid(self, source: ByteSource) -> BlockGrid:
        if source not in self._files:
            key = source.label, source.identity  # The same file may have been opened twice.
            if key not in self._by_identity:
                self._by_identity[key] = self._grid(whole_file(source), (FILE_BLOCK,), is_kept=source.remote)
            self._files[source] = self._by_identity[key]
        return self._files[source]

    def _grid(self, producer: Producer, tile: Shape, *, is_kept: bool) -> BlockGrid:
        grid = BlockGrid(producer, tile, len(self.readers), is_kept)
        self.readers.extend(itertools.repeat(0, math.prod(map(ceil_div, producer.shape, tile))))
        return grid


def _last_common_steps(outputs: Sequence[Sequence[Producer]]) -> set[Producer]:
    """The computed tensors that several outputs need, and at which some output's own steps begin."""
    seen: set[Producer] = set()
    common: set[Producer] = set()
    for producers in outputs:
        own = upstream(producers)
        common |= own & seen
        seen |= own
    common = set(filter(_is_worth_keeping, common))
    direct = {node for producer in seen - common for node in producer.inputs}
    return common & direct.union(*outputs)


def _is_worth_keeping(producer: Producer) -> bool:
    """Whether a tensor takes arithmetic. The schedule already keeps statistics and stages."""
    if isinstance(producer, Precomputed) or 0 in producer.shape:
        return False
    return any(link.kernels or link.uses_torch for link in chain(producer))

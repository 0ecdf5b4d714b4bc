"""Output files that are only a unit of work: tensors laid end to end, which their sink takes apart again."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from lazyckpt.containers.layout import OutputFile, Placement
from lazyckpt.graph.node import Node
from lazyckpt.storage.sink import Sink

Item = TypeVar("Item")


class PackedFile(OutputFile):
    """A group of tensors that is scheduled as one output file, but stored otherwise, as in zarr or a .nemo."""

    def __init__(self, path: str, nodes: Sequence[Node], tensor_count: int) -> None:
        self.path = path
        self.tensor_count = tensor_count
        self._nodes = nodes
        self._starts = [0, *itertools.accumulate(node.nbytes for node in nodes)]
        self.size = self._starts[-1]

    def placements(self) -> Iterator[Placement]:
        return map(Placement, self._starts, self._nodes)

    def nodes_between(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """For each tensor that a byte range of this file overlaps: its index, and the offset and length within it."""
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            length = min(stop, self._starts[number + 1]) - start
            yield number, start - self._starts[number], length
            start += length


class UnpackingSink(Sink):
    """A writer for tensors laid end to end, which splits each write by tensor so that each can be stored apart."""

    keeps_ranges = True

    def __init__(self, file: PackedFile) -> None:
        self._file = file

    @abstractmethod
    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        """Writes `data` at byte `offset` of the tensor with index `number`."""

    def write(self, offset: int, data: memoryview) -> None:
        for number, start, length in self._file.nodes_between(offset, offset + len(data)):
            self.write_node(number, start, data[:length])
            data = data[length:]


def batches(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Groups consecutive items into batches, each within `limit` unless one item alone is larger."""
    groups: list[list[Item]] = []
    filled = 0
    for item in items:
        if not groups or filled + size_of(item) > limit:
            groups.append([])
            filled = 0
        groups[-1].append(item)
        filled += size_of(item)
    return groups

"""Output files that are only a unit of work: tensors laid end to end, which their sink takes apart again."""

import bisect
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from lazyckpt.containers.layout import OutputFile, Placement
from lazyckpt.graph.node import Node
from lazyckpt.storage.destination import Sink

Item = TypeVar("Item")


class PackedFile(OutputFile):
    def __init__(self, path: str, nodes: Sequence[Node]) -> None:
        self.path, self._nodes = path, nodes
        self.starts = [0, *itertools.accumulate(node.nbytes for node in nodes)]
        self.size = self.starts[-1]

    def placements(self) -> Iterator[Placement]:
        return map(Placement, self.starts, self._nodes)


class UnpackingSink(Sink):
    def __init__(self, file: PackedFile) -> None:
        self._starts = file.starts

    @abstractmethod
    def write_node(self, number: int, offset: int, data: memoryview) -> None:
        """`offset` is within that node's row-major bytes."""

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            number = bisect.bisect_right(self._starts, offset) - 1
            length = min(len(data), self._starts[number + 1] - offset)
            self.write_node(number, offset - self._starts[number], data[:length])
            offset, data = offset + length, data[length:]


def batches(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> list[list[Item]]:
    """Runs of items, each within `limit` unless one item alone is larger."""
    groups: list[list[Item]] = []
    filled = 0
    for item in items:
        if not groups or filled + size_of(item) > limit:
            groups.append([])
            filled = 0
        groups[-1].append(item)
        filled += size_of(item)
    return groups

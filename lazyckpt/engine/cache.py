"""Keeps results from one read of a tensor for the reads that follow."""

import weakref
from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.node import Joint, Precomputed
from lazyckpt.hazards import Hazard
from lazyckpt.storage import system

_ENTRY_BYTES = 1024  # The Python objects around an entry's arrays.


class Result(NamedTuple):
    arrays: Mapping[int, HostArray]
    """The outputs of a joint by their index, or a statistic's value under index 0."""
    hazards: frozenset[Hazard]
    """The hazards found while computing the arrays, which every reader of them reports again."""

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + sum(array.nbytes for array in self.arrays.values())


class ResultCache:
    """A thread-safe cache of computed arrays, which holds at most `capacity` bytes and drops the oldest first.

    Its keys are weak references to graph nodes, so an entry also goes when its checkpoint is garbage collected.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._results: weakref.WeakKeyDictionary[Joint | Precomputed, Result] = weakref.WeakKeyDictionary()
        self._sizes: dict[weakref.ref[Joint | Precomputed], int] = {}
        """The size of each entry, oldest first. One whose producer has gone still counts until it is dropped."""
        self._held_bytes = 0
        self._lock = system.fork_safe_lock()

    def get(self, producer: Joint | Precomputed) -> Result | None:
        with self._lock:
            return self._results.get(producer)

    def pop(self, producer: Joint | Precomputed) -> Result | None:
        """Removes a result, so that the caller alone owns its arrays."""
        with self._lock:
            return self._remove(weakref.ref(producer))

    def put(self, producer: Joint | Precomputed, result: Result) -> None:
        if not result.arrays or result.nbytes > self.capacity:
            return
        reference = weakref.ref(producer)
        with self._lock:
            self._remove(reference)
            while self._held_bytes + result.nbytes > self.capacity:
                self._remove(next(iter(self._sizes)))
            self._results[producer] = result
            self._sizes[reference] = result.nbytes
            self._held_bytes += result.nbytes

    def _remove(self, reference: weakref.ref[Joint | Precomputed]) -> Result | None:
        self._held_bytes -= self._sizes.pop(reference, 0)
        producer = reference()
        if producer is None:
            return None
        return self._results.pop(producer, None)

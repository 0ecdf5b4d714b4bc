"""Nodes that are computed whole before their readers, and may be larger than memory.

The engine keeps a stage in memory if the cap has room for it, and otherwise in a scratch file.
Its values are the same either way.
"""

from abc import abstractmethod
from collections.abc import Sequence

from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.node import Precomputed
from lazyckpt.graph.regions import Region
from lazyckpt.graph.scratch_array import ScratchArray, StoredStage
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.source import MemorySource

_NOWHERE = MemorySource(b"", "a stage that is yet to be computed")


class Stage(Precomputed):
    """A large intermediate tensor, such as a Hessian, that is computed whole and stored before anything reads it."""

    __slots__ = ("name",)
    name: str
    """The stage's name in the plan, such as `Hessian of lm_head.weight`."""

    @property
    def held_bytes(self) -> int:
        """The bytes of memory or scratch disk that this intermediate tensor takes while it is computed."""
        return self.nbytes

    @property
    def stand_in(self) -> Stored:
        """A placeholder tensor without values, for estimating the cost of reading this intermediate tensor."""
        return StoredStage(_NOWHERE, 0, self.shape, self.dtype)

    def scratch(self, region: Region) -> int:
        return self.stand_in.scratch(region)

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        return device.read(device.stage(self), region)


class LargeStatistic(Stage):
    """A reduction over whole tensors whose result and partial results may be kept on disk, not in memory."""

    __slots__ = ()

    @property
    def held_bytes(self) -> int:
        return self.nbytes + sum(node.nbytes for node in self.partials)

    @property
    @abstractmethod
    def working_bytes(self) -> int:
        """The peak memory, in bytes, of combining the partial results into the final tensor, reads included."""

    @abstractmethod
    def reduce_into(self, partials: Sequence[ScratchArray], out: ScratchArray) -> None:
        """Combines the partial results, one array for each input, into `out`, which starts as zeros.

        It must work in pieces of a fixed size, so that the result is the same under any memory limit.
        """

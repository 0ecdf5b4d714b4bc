"""What GPTQ must know of a format: the values that it can store for a group of weights, and how it packs them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from lazyckpt.graph.node import Node


class Numbers(NamedTuple):
    """The numbers that a format can store as a scale or an offset: whole numbers, or those of a float type."""

    lowest: float
    highest: float
    least_spacing: float = 1.0
    relative_spacing: float = 0.0
    """For a float type, the distance between its numbers from 1 to 2."""


NO_OFFSET = Numbers(0, 0)
TINY = 2.0**-100
"""Stands for the least of a type with float32's range, so that its reciprocal is still finite."""
FLOATS = {
    FLOAT16: Numbers(-65504, 65504, 2.0**-24, 2.0**-10),
    BFLOAT16: Numbers(-1 / TINY, 1 / TINY, TINY, 2.0**-7),
    FLOAT32: Numbers(-1 / TINY, 1 / TINY, TINY, 2.0**-20),
}

# By the number of levels: the lowest and the highest factor on the plain step, how many factors, the largest shift of
# the offset in steps, and how many shifts. The fewer the levels, the more it pays to clip a group's largest weights.
_WITH_OFFSET = {
    4: (0.58, 1.07, 8, 0.45, 6),
    8: (0.70, 1.05, 8, 0.50, 6),
    16: (0.84, 1.05, 8, 0.60, 8),
    32: (0.92, 1.06, 8, 0.85, 6),
    64: (0.96, 1.05, 6, 0.85, 4),
    256: (1.00, 1.02, 4, 0.0, 1),
}


def candidates(factors: Sequence[float] | HostArray, shifts: Sequence[float] | HostArray = (0,)) -> HostArray:
    """The scales that GPTQ tries for a group: each pair of a factor on its plain step, and a shift of its offset."""
    return np.array([(factor, shift) for factor in factors for shift in shifts], np.float32)


def candidates_with_offset(level_count: int, group: int) -> HostArray:
    """The scales that GPTQ tries for a group that has an offset of its own. A wide group is clipped more."""
    lowest, highest, factors, shift, shifts = _WITH_OFFSET[level_count]
    if group > 32:
        lowest = 1 - 1.25 * (1 - lowest)
    return candidates(np.linspace(lowest, highest, factors), np.linspace(-shift, shift, shifts))


class Rounded(NamedTuple):
    """Some rows after GPTQ: each weight's level, and what each group stores for its step and its offset."""

    levels: HostArray
    """Whole numbers, as int16 `[rows, columns]`."""
    stored: HostArray
    """Float32 `[rows, groups, 2]`. Times `units`, which has the same shape, these are the step and the offset."""
    units: HostArray


class WeightGrid(ABC):
    """A quantized format as GPTQ sees it: rows that are rounded in groups of columns, and packed row by row."""

    group: int
    global_range: float | None = None
    """If a whole weight has one more scale, that is this number over the weight's largest magnitude."""
    has_power_of_two_scales = False

    def errors_of_largest(self, weights: HostArray) -> HostArray:
        """The least rounding error of each weight, were it the largest of its group. Most scales can fit it."""
        return np.zeros_like(weights)

    @abstractmethod
    def layout(self, columns: int) -> Sequence[tuple[int, DType]]:
        """The length of a row, and the dtype, of each array that rows of so many columns are packed into."""

    def parts(self, packed: Sequence[Node]) -> Sequence[Node]:
        """The weight's stored tensors, from the packed arrays and any global scale after them."""
        return packed


class ScalarGrid(WeightGrid):
    """A format in which each weight is `level * step - offset`, with one step and one offset for each group."""

    levels: Sequence[int]
    """In rising order."""
    steps: Numbers
    offsets: Numbers = NO_OFFSET
    has_zero_point: bool = False
    """Whether the offset is a whole number of steps."""
    candidates: HostArray

    def units(self, weights: HostArray, importance: HostArray, global_scale: float) -> HostArray:
        """What each group's stored step and offset are multiplied by, as `[rows, groups, 2]`. It is fixed first."""
        return np.ones((len(weights), weights.shape[1] // self.group, 2), np.float32)

    def kernel_settings(self) -> tuple[float, float, HostArray, HostArray, bool, HostArray]:
        """The arguments that describe this grid to the kernel `gptq.round_tile`."""
        low, high = self.levels[0], self.levels[-1]
        table = np.array(self.levels if high - low >= len(self.levels) else (), np.float32)
        numbers = np.array([self.steps, self.offsets], np.float32)
        return float(low), float(high), table, numbers, self.has_zero_point, self.candidates

    @abstractmethod
    def pack(self, rounded: Rounded) -> Sequence[HostArray]:
        """Packs rounded rows into the stored arrays, such as codes and scales, that `layout` describes."""


class EncoderGrid(WeightGrid):
    """A format whose groups only its own encoder can round, such as one with a codebook."""

    @abstractmethod
    def round(self, weights: HostArray, importance: HostArray) -> tuple[HostArray, HostArray]:
        """Encodes one group of some rows. Returns their bytes, and the values that those decode to."""


def packed_bits(codes: HostArray, bits: int) -> HostArray:
    """Packs each row of codes into bytes, the first code in the lowest bits. Rows must be multiples of eight codes."""
    eights = codes.astype(np.uint8).reshape(len(codes), -1, 8)
    words = np.zeros(eights.shape[:2], "<u8")
    for index in range(8):
        words |= eights[..., index].astype(np.uint64) << np.uint64(index * bits)
    return np.ascontiguousarray(words[..., None].view(np.uint8)[..., :bits]).reshape(len(codes), -1)


def stored_as(values: HostArray, dtype: DType) -> HostArray:
    """The bits of float32 values in a float type that holds them exactly."""
    return np.ascontiguousarray(values).astype(dtype.numpy).view(dtype.carrier)

"""Tells damage from rounding, by the values alone.

No test here needs a format, or the method that chose the codes, so each also holds for a model that was
decoded since. The limits follow from how coarse the values are, and from the error in the tensor's sound blocks.
The exception is a format with a codebook: a sound block of it may be zero or twice its size, so only rows are judged.
"""

import math

import numpy as np

from lazyckpt.graph.device import HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.reading.comparison.sums import BLOCK, Sums, in_one_unit
from lazyckpt.steps.pairing import Pair

# On a grid of step s, neighbours drawn with deviation d are equal with chance s / (3.54 d), and rounding leaves a
# relative error of s / (3.46 d). So the share of repeats is about that error.
# Zeros do not count as repeats, and GPTQ can triple the error.
_ERROR_PER_REPEAT = 6
_MOST_ROUNDING_ERROR = 0.6
_CLEARLY_ROUNDED = 0.01

# Rounding shrinks a norm by no more than the cosine. These are the shares of that which clipping may leave.
_LEAST_TENSOR_SIZE = 0.85
_USUAL_TENSOR_SIZE = 0.95
_LEAST_ROW_SIZE = 0.57

_BLOCK_TOLERANCE = 0.3
"""The share of a block's squares that its squared error may be anywhere. Zeroing or doubling gives 1."""
_STEP_ALLOWANCE = 0.5
"""The factor that bounds half a quantization step, squared, from the relative error and a row's peak."""
_NEGLIGIBLE = 1e-6
"""A share of the mean square, below which values may be lost, as a narrower type's underflow loses them."""


def block_tolerance(min_cosine: float) -> float:
    """The squared error that `verify` allows a block, relative to its squared norm, given `min_cosine`."""
    return max(_BLOCK_TOLERANCE, 4 * (1 - min_cosine))


def rounding_cosine(sums: Sums, pair: Pair) -> float:
    """The lowest cosine similarity of two tensors that quantizing the coarser of them could explain."""
    # Where neighbours have different scales, as under GPTQ's `g_idx`, only the width of the codes tells.
    repeat_share = max(abs(sums.repeats) / pair.size, 2**-pair.code_bits)
    error = min(_ERROR_PER_REPEAT * repeat_share, _MOST_ROUNDING_ERROR)
    return math.sqrt(1 - error**2)


def wrong_size(sums: Sums, cosine: float) -> str | None:
    if _size_ratio(sums) >= _LEAST_TENSOR_SIZE * cosine:
        return None
    return f"is {_times(sums.our_squares, sums.their_squares)}. Is a scale wrong?"


def has_odd_size(sums: Sums, cosine: float) -> bool:
    return _size_ratio(sums) < _USUAL_TENSOR_SIZE * cosine


def _size_ratio(sums: Sums) -> float:
    """The ratio of two compared tensors' norms, the smaller over the larger."""
    smaller, larger = sorted((sums.our_squares, sums.their_squares))
    return math.sqrt(smaller / larger) if larger else 1.0


def _times(our_squares: float, their_squares: float) -> str:
    if not our_squares:
        return "zero, and the reference is not"
    if not their_squares:
        return "not zero, and the reference is"
    return f"{math.sqrt(our_squares / their_squares):.3g} times the size of the reference"


def damaged_place(rows: HostArray, total: Sums, first_row: int, pair: Pair, tolerance: float) -> str | None:
    """Describes the first row or block in which two compared weights differ by more than rounding explains, or None."""
    if not total.worst_harm:
        return None
    sums = Sums(*in_one_unit(rows).T)
    sound_count = max(total.sound_count, 1)
    mean_square = total.their_squares / (len(rows) * pair.width)
    # Where a scale spans rows, a small row is as noisy as its neighbours. This is for one element.
    noise = total.sound_error / (sound_count * BLOCK) + _NEGLIGIBLE * mean_square

    is_beyond_noise = sums.squared_error > noise * pair.width
    if tolerance < 1 and (resized := np.flatnonzero(is_beyond_noise & _is_resized(sums))).size:
        row = resized[0]
        size = _times(sums.our_squares[row], sums.their_squares[row])
        return f"{pair.place(first_row + row)} is {size}{_and_others(resized)}"

    # One large value makes the step coarse for all that share its scale, which may be its whole row.
    usual_share = total.sound_shares / sound_count
    peaks = (total.peak if pair.may_share_scales_by_column else sums.peak) / total.unit
    if total.repeats < -_CLEARLY_ROUNDED * len(rows) * pair.width:  # The reference may have had its peaks clipped.
        peaks = peaks + sums.largest_error / total.unit
    step = _STEP_ALLOWANCE * usual_share * peaks**2
    spoiled = np.flatnonzero(sums.worst_harm > BLOCK * np.maximum(step, noise))
    if spoiled.size and not any(link.may_spoil_blocks for side in (pair.ours, pair.theirs) for link in chain(side)):
        row = spoiled[0]
        place = pair.place(first_row + row, int(sums.worst_start[row]))
        return f"differs near {place} by more than rounding explains{_and_others(spoiled)}"
    return None


def _is_resized(sums: Sums) -> HostArray:
    """Marks the rows whose norm differs from the reference's by more than rounding explains, as with a bad scale."""
    smaller = np.minimum(sums.our_squares, sums.their_squares)
    resized: HostArray = (smaller < _LEAST_ROW_SIZE * sums.dot) | (smaller == 0)
    return resized


def _and_others(rows: HostArray) -> str:
    return f" (the first of at least {rows.size} such places)" if rows.size > 1 else ""

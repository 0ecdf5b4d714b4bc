"""The codebooks of ggml's IQ1, IQ2 and IQ3 types, and the tables with which an encoder searches them.

A codebook lists the few hundred combinations of levels, called points, that four or eight consecutive weights may
take. They are facts of the format. `ggml_codebooks.json` has those of the `gguf` package (MIT licence), with a digit
for each level. A pattern is any combination of levels, packed into 16 bits with the first weight's level lowest.
"""

import itertools
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lazyckpt.graph.device import HostArray

_BATCH = 8
SEARCH_TABLE_BYTES = 2 << 20
"""No codebook's `search_tables` are larger than this."""


@dataclass(frozen=True, eq=False)
class Codebook:
    """The combinations of values that a group of weights may take in one of ggml's IQ1, IQ2 or IQ3 types."""

    name: str
    width: int
    """How many weights a point stands for."""
    shells: int
    """A pattern's neighbours are the points at this many of the smallest distances from it."""

    @cached_property
    def _stored(self) -> tuple[HostArray, HostArray]:
        stored = json.loads(Path(__file__).with_suffix(".json").read_bytes())[self.name]
        digits = np.frombuffer("".join(stored["points"]).replace(" ", "").encode(), np.uint8)
        return np.array(stored["values"], np.float32), digits.reshape(-1, self.width) - ord("0")

    def values(self) -> HostArray:
        """The weights that each point decodes to, before scales and signs."""
        values, points = self._stored
        decoded: HostArray = values[points]
        return decoded

    @cached_property
    def search_tables(self) -> tuple[HostArray, HostArray]:
        """An entry for each pattern, and the patterns of the neighbours that the entries refer to.

        The entry of a point is its index times 256. That of another pattern is the position of its neighbours times
        256, plus their count, both in batches of eight. Neighbours are in ggml's order, by distance and then by
        index, and the last one is repeated to fill its batch.
        """
        values, points = self._stored
        half = self.width // 2
        shifts = np.arange(self.width) * (2 if self.width == 8 else 3)
        packed = (points << shifts).sum(axis=1).astype(np.uint16)
        # A squared distance is the sum of those of two halves, which keeps every array small.
        halves = np.array(list(itertools.product(range(len(values)), repeat=half)), np.int8)
        low, high = (
            ((halves[:, None] - side.astype(np.int8)) ** 2).sum(axis=2, dtype=np.uint8) for side in np.hsplit(points, 2)
        )
        low_patterns, high_patterns = ((halves << side).sum(axis=1) for side in np.split(shifts, 2))

        entries = np.zeros(low_patterns.max() + high_patterns.max() + 1, np.uint32)
        neighbours = []
        position = 0
        for pattern, distances in zip(high_patterns, high, strict=True):
            nearest, batches = _nearest_points(low + distances, self.shells)
            entries[pattern + low_patterns] = (position + batches.cumsum() - batches) << 8 | batches
            position += batches.sum()
            neighbours.append(packed[nearest])
        entries[packed] = np.arange(len(packed)) << 8
        return entries, np.concatenate(neighbours)


def _nearest_points(distances: HostArray, shells: int) -> tuple[HostArray, HostArray]:
    """For each row of distances, the nearest columns in whole batches, and how many batches each row has."""
    reach = distances.min(axis=1, keepdims=True)
    is_point = reach == 0
    for _ in range(shells - 1):
        # The subtraction wraps around, so the distances within reach become the largest.
        reach = reach + 1 + (distances - (reach + 1)).min(axis=1, keepdims=True)
    rows, columns = np.divmod(np.flatnonzero((distances <= reach) & ~is_point), distances.shape[1])
    columns = columns[np.lexsort((distances[rows, columns], rows))]
    counts = np.bincount(rows, minlength=len(distances))
    repeats = np.ones(len(columns), np.intp)
    repeats[counts.cumsum()[counts > 0] - 1] += -counts[counts > 0] % _BATCH
    return columns.repeat(repeats), -(-counts // _BATCH)


IQ1 = Codebook("iq1_s", width=8, shells=3)
IQ2_XXS = Codebook("iq2_xxs", width=8, shells=2)
IQ2_XS = Codebook("iq2_xs", width=8, shells=2)
IQ2_S = Codebook("iq2_s", width=8, shells=1)
IQ3_XXS = Codebook("iq3_xxs", width=4, shells=2)
IQ3_S = Codebook("iq3_s", width=4, shells=3)

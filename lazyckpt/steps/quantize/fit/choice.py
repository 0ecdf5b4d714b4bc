"""Chooses each group's format, and tries only those formats that could be chosen.

A format that has not been tried on a group is estimated from those that have, since each further bit leaves about a
quarter of the squared error.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lazyckpt.steps.quantize.fit import knapsack
from lazyckpt.steps.quantize.fit.knapsack import Item
from lazyckpt.steps.quantize.fit.menu import FormatOption, Group
from lazyckpt.steps.quantize.fit.prediction import Predictor, Sample

_DOUBT = 2.0
"""The factor by which an estimate may be off."""
_LEAST_BITS_TRIED_FIRST = 4  # The codebook types, below it, are slow to encode.


class Choice(NamedTuple):
    """The option of each group, and the KL divergence that is predicted for them all, if it is."""

    options: Sequence[FormatOption]
    divergence: float | None = None

    @property
    def nbytes(self) -> int:
        return sum(option.nbytes for option in self.options)


def smallest(groups: Sequence[Group]) -> Choice:
    """Gives each group its smallest format."""
    return Choice([min(group.options, key=lambda option: option.nbytes) for group in groups])


def by_shapes(groups: Sequence[Group], budget: int, floor: int) -> Choice:
    """The choice for a model whose weights all matter alike. It reads nothing."""
    items = [[Item(one.nbytes, group.count * _error(group, one)) for one in group.options] for group in groups]
    return Choice(
        [group.options[pick] for group, pick in zip(groups, knapsack.solve(items, budget, floor), strict=True)]
    )


class Chooser:
    """Finds the formats with the least predicted KL divergence within a size. It keeps what it has tried."""

    def __init__(self, groups: Sequence[Group], predictor: Predictor) -> None:
        self._groups = groups
        self._predictor = predictor
        self._losses: list[dict[int, float]] = [{} for _ in groups]
        """For each group, the KL divergence of each option that has been tried, by its index."""
        self._sample: tuple[int, Sample] | None = None

    def choose(self, budget: int, floor: int) -> Choice:
        """The best choice of at most `budget` bytes, and of at least `floor` if there is one."""
        numbers = range(len(self._groups))
        bits = max(8 * budget / sum(group.count for group in self._groups), _LEAST_BITS_TRIED_FIRST)
        for number, group in enumerate(self._groups):
            distances = [(_is_float(option), abs(group.bits(option) - bits)) for option in group.options]
            self._try(number, distances.index(min(distances)))
        is_learning = True
        while is_learning:
            price = knapsack.price_of_size([self._items(number, 1) for number in numbers], budget)
            is_learning = sum(self._try_promising(number, price) for number in numbers) > 0
        is_learning = True
        while is_learning:
            picks = knapsack.solve([self._items(number, _DOUBT) for number in numbers], budget, floor)
            is_learning = sum(self._try(number, pick) for number, pick in enumerate(picks)) > 0
        losses = (self._losses[number][pick] for number, pick in enumerate(picks) if self._predictor.is_reached(number))
        return Choice([group.options[pick] for group, pick in zip(self._groups, picks, strict=True)], sum(losses))

    def _try(self, number: int, index: int) -> bool:
        """Predicts one option's KL divergence from the group's rows. Returns whether it was new."""
        if index in self._losses[number]:
            return False
        if self._sample is None or self._sample[0] != number:
            self._sample = number, self._predictor.sample(number)
        self._losses[number][index] = self._sample[1].divergence(self._groups[number].options[index].format)
        return True

    def _try_promising(self, number: int, price: float) -> int:
        """Tries options until none of the rest could be the group's best at this price of a byte. Counts them."""
        count = 0
        while True:
            costs = [item.loss + price * item.size for item in self._items(number, 1 / _DOUBT)]
            if not self._try(number, costs.index(min(costs))):
                return count
            count += 1

    def _items(self, number: int, factor: float) -> list[Item]:
        """A group's options, with `factor` times the estimate as the loss of each that has not been tried."""
        group, losses = self._groups[number], self._losses[number]
        tried = ((group.options[index], loss) for index, loss in losses.items())
        scale = min((loss / _error(group, option) for option, loss in tried if not _is_float(option)), default=0.0)
        return [
            Item(option.nbytes, losses.get(index, factor * scale * _error(group, option)))
            for index, option in enumerate(group.options)
        ]


def _error(group: Group, option: FormatOption) -> float:
    """An option's squared error, in proportion. The bits are rounded, so that no machine's last digit decides."""
    whole, sixteenths = divmod(round(32 * group.bits(option)), 16)
    return math.ldexp(round(math.exp2(-sixteenths / 16), 6), -whole)


def _is_float(option: FormatOption) -> bool:
    """Whether an option only casts the weights, or leaves them, so that its error says nothing of the others'."""
    return option.format is None or option.format.codec.cast_dtype is not None

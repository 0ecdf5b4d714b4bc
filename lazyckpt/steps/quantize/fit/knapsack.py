"""Solves the multiple-choice knapsack: one item of each group, with the least total loss within a total size."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from lazyckpt.graph.device import HostArray

_MOST_PARTIAL_SOLUTIONS = 4096
_BUCKETS_IN_THE_WINDOW = 4


class Item(NamedTuple):
    """One alternative of a group."""

    size: int
    loss: float


Groups: TypeAlias = Sequence[Sequence[Item]]
_Pruner: TypeAlias = Callable[[HostArray, HostArray, int], HostArray]
"""From the sizes and losses of partial solutions, and the number of the last group in them, to those worth keeping."""


def price_of_size(groups: Groups, budget: int) -> float:
    """The loss that one more unit of size would save: the Lagrange multiplier of the problem's linear relaxation."""
    return _greedy(groups, budget)[1]


def solve(groups: Groups, budget: int, floor: int = 0) -> list[int]:
    """Returns the index of each group's item. The smallest items must fit the budget together.

    The result is optimal, unless more than 4,096 partial solutions stay in the running. Even then it loses at most
    what one change of one group's item gains. If the optimum is smaller than `floor`, and some choice lies between
    `floor` and `budget`, the result is such a choice, and the best that a coarser search finds.
    """
    picks = _least_loss(groups, budget)
    if total(groups, picks).size >= floor or sum(max(group).size for group in groups) < floor:
        return picks
    width = max(1, (budget - floor) // _BUCKETS_IN_THE_WINDOW)
    return _search(groups, budget, floor, partial(_of_each_bucket, width)) or picks


def total(groups: Groups, picks: Sequence[int]) -> Item:
    """The sums of the picked items."""
    items = [group[pick] for group, pick in zip(groups, picks, strict=True)]
    return Item(sum(item.size for item in items), sum(item.loss for item in items))


def _least_loss(groups: Groups, budget: int) -> list[int]:
    picks, price = _greedy(groups, budget)
    if not price:
        return picks
    # An item's regret is what it costs beyond its group's cheapest, with size at that price. No solution beats the
    # greedy one unless its regrets add up to less than the gap between that one and the relaxation.
    costs = [[item.loss + price * item.size for item in group] for group in groups]
    least_costs = np.cumsum([min(own) for own in costs])
    greedy_loss = total(groups, picks).loss
    gap = greedy_loss + price * budget - least_costs[-1] * (1 - 1e-12)
    indices = [[index for index, cost in enumerate(own) if cost - min(own) <= gap] for own in costs]

    def promising(sizes: HostArray, losses: HostArray, number: int) -> HostArray:
        order = np.lexsort((losses, sizes))
        kept = order[losses[order] < np.minimum.accumulate(np.r_[np.inf, losses[order][:-1]])]
        regrets = losses[kept] + price * sizes[kept] - least_costs[number]
        best = np.argsort(regrets, kind="stable")[:_MOST_PARTIAL_SOLUTIONS]
        return np.asarray(kept[best[regrets[best] <= gap]])

    contenders = [[group[index] for index in own] for group, own in zip(groups, indices, strict=True)]
    found = _search(contenders, budget, 0, promising)
    if found is None or total(contenders, found).loss >= greedy_loss:
        return picks
    return [own[pick] for own, pick in zip(indices, found, strict=True)]


def _greedy(groups: Groups, budget: int) -> tuple[list[int], float]:
    """Takes the upgrades that gain most for their size while they fit. Also returns that rate for the first misfit."""
    hulls = [_lower_hull(group) for group in groups]
    picks = [hull[0] for hull in hulls]
    room = budget - total(groups, picks).size
    assert room >= 0
    upgrades = [
        (_slope(groups[number][old], groups[number][new]), number, old, new)
        for number, hull in enumerate(hulls)
        for old, new in pairwise(hull)
    ]
    price = 0.0
    for slope, number, old, new in sorted(upgrades):
        added = groups[number][new].size - groups[number][old].size
        if added > room:
            price = price or -slope
        elif picks[number] == old:
            picks[number] = new
            room -= added
    return picks, price


def _slope(smaller: Item, larger: Item) -> float:
    return (larger.loss - smaller.loss) / (larger.size - smaller.size)


def _lower_hull(group: Sequence[Item]) -> list[int]:
    """The indices of the items that are the best at some price of size, from the smallest up."""
    hull: list[int] = []
    for index in sorted(range(len(group)), key=group.__getitem__):
        item = group[index]
        if hull and item.loss >= group[hull[-1]].loss:
            continue
        while len(hull) > 1 and _slope(group[hull[-2]], group[hull[-1]]) >= _slope(group[hull[-1]], item):
            hull.pop()
        hull.append(index)
    return hull


def _search(groups: Groups, budget: int, floor: int, prune: _Pruner) -> list[int] | None:
    """Extends partial solutions group by group. Returns the best whole one from `floor` to `budget`, if any is left."""
    sizes, losses = np.zeros(1, np.int64), np.zeros(1)
    least_to_come, most_to_come = (sum(pick(group).size for group in groups) for pick in (min, max))
    trail = []
    for number, group in enumerate(groups):
        least_to_come -= min(group).size
        most_to_come -= max(group).size
        sizes = np.add.outer(sizes, [item.size for item in group]).ravel()
        losses = np.add.outer(losses, [item.loss for item in group]).ravel()
        kept = np.flatnonzero((sizes + least_to_come <= budget) & (sizes + most_to_come >= floor))
        if len(kept):
            kept = kept[prune(sizes[kept], losses[kept], number)]
        if not len(kept):
            return None
        sizes, losses = sizes[kept], losses[kept]
        trail.append(kept.astype(np.int32))
    position = int(losses.argmin())
    picks = []
    for group, earlier in zip(reversed(groups), reversed(trail), strict=True):
        position, pick = divmod(int(earlier[position]), len(group))
        picks.append(pick)
    return picks[::-1]


def _of_each_bucket(width: int, sizes: HostArray, losses: HostArray, number: int) -> HostArray:
    """Of partial solutions of about one size, keeps the best, the smallest and the largest.

    If any of them could end in a window that is wider than the bucket, one of the last two can.
    """
    buckets = sizes // width
    orders = (np.lexsort((losses, key, buckets)) for key in (losses, sizes, -sizes))
    return np.unique(np.concatenate([order[np.unique(buckets[order], return_index=True)[1]] for order in orders]))

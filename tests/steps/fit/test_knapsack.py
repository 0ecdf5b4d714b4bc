"""The knapsack solver against brute force."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt.steps.quantize.fit import knapsack
from lazyckpt.steps.quantize.fit.knapsack import Item, price_of_size, solve, total

ITEMS = st.builds(Item, st.integers(1, 400), st.integers(0, 1000).map(lambda loss: loss / 7))
GROUPS = st.lists(st.lists(ITEMS, min_size=1, max_size=4), min_size=1, max_size=6)


def all_totals(groups):
    return [total(groups, picks) for picks in itertools.product(*(range(len(group)) for group in groups))]


def budget_at(groups, share):
    least, most = (sum(pick(group).size for group in groups) for pick in (min, max))
    return least + int(share * (most - least))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(GROUPS, st.floats(0, 1.1))
def test_no_choice_within_the_budget_loses_less(groups, share):
    budget = budget_at(groups, share)
    found = total(groups, solve(groups, budget))
    assert found.size <= budget
    assert found.loss == pytest.approx(min(loss for size, loss in all_totals(groups) if size <= budget))


@settings(max_examples=300, deadline=None, derandomize=True)
@given(GROUPS, st.floats(0, 1.1), st.integers(0, 60))
def test_the_floor_is_reached_whenever_any_choice_reaches_it(groups, share, window):
    budget = budget_at(groups, share)
    found = total(groups, solve(groups, budget, budget - window))
    if any(budget - window <= size <= budget for size, _ in all_totals(groups)):
        assert budget - window <= found.size <= budget
    else:
        assert found == total(groups, solve(groups, budget))


@pytest.mark.parametrize("kept", [1, 4096])
def test_a_large_problem_is_solved_to_within_one_upgrade_of_its_relaxation(kept, monkeypatch):
    monkeypatch.setattr(knapsack, "_MOST_PARTIAL_SOLUTIONS", kept)
    draws = random.Random(0)
    groups = []
    for _ in range(300):
        count, strength = draws.randrange(10**6, 10**8), draws.lognormvariate(0, 2)
        groups.append([Item(count * bits, strength * 4.0**-bits) for bits in range(2, 9)])
    budget = budget_at(groups, 0.4)
    price = price_of_size(groups, budget)
    bound = sum(min(loss + price * size for size, loss in group) for group in groups) - price * budget
    found = total(groups, solve(groups, budget))
    assert found.size <= budget
    assert bound <= found.loss <= bound + price * 10**8

from itertools import islice

import pytest

from tests.fuzz import all_targets, trials

TARGETS = all_targets()


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_raises_only_our_own_errors(tmp_path, name):
    faults = [repr(error) for _, error in islice(trials(TARGETS[name], tmp_path, seed=0), 150) if error]
    assert faults == []

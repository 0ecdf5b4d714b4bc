"""Pausing the cycle collector leaves the program's own settings as they were."""

import gc

import pytest

from lazyckpt.graph.collector import collector_paused


def test_the_collector_runs_again_after_a_failure():
    with pytest.raises(KeyError), collector_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_collector_that_was_off_stays_off():
    with collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()


def test_what_the_program_froze_stays_frozen():
    own = []
    gc.freeze()
    try:
        with collector_paused():
            many = [[] for _ in range(150_000)]
        tracked = set(map(id, gc.get_objects()))
        assert id(many) in tracked
        assert id(own) not in tracked
    finally:
        gc.unfreeze()

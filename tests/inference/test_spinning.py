"""torch's threads sleep between operations while other processes need the cores."""

import ctypes
import os
import threading

import torch

from lazyckpt.inference import spinning


def test_a_team_that_outnumbers_the_cores_sleeps_for_as_long_as_they_are_short(monkeypatch):
    """GNU OpenMP stops spinning when it has more threads than cores."""
    runtime = ctypes.CDLL(torch._C.__file__)
    before = set(os.listdir("/proc/self/task"))
    added, leaders = [], []

    def shortages():
        for is_short in (False, True, False, True, False, False, False):
            added.append(len(set(os.listdir("/proc/self/task")) - before))
            leaders.append(threading.active_count())
            yield is_short

    monkeypatch.setattr(spinning, "_QUIET_LOOKS", 2)
    spinning._watch(runtime, 2, shortages())
    # Beside the caller's own two threads, and without the team's leader, which the runtime does not count.
    assert added[:2] == [0, 0] and all(2 + count - 1 > runtime.omp_get_num_procs() for count in added[2:6])
    assert [count - leaders[0] for count in leaders] == [0, 0, 1, 1, 1, 1, 0]


def test_only_a_thread_that_waited_for_a_core_is_short_of_one(monkeypatch):
    waited = iter([0.0, 0.0, 1e6, 1e6])
    monkeypatch.setattr(spinning, "_INTERVAL", 0)
    monkeypatch.setattr(spinning, "_seconds_waited", lambda thread_id: next(waited))
    looks = spinning._shortages(0, threading.Event())
    assert [next(looks) for _ in range(3)] == [False, True, False]

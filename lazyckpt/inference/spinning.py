"""Keeps torch's threads from spinning while other processes need the cores.

After each operation, a thread of GNU OpenMP spins for milliseconds before it sleeps. On a quiet machine that saves
waking it. On a busy one it uses up its share of a core, and each operation then waits for its next time slice.

The runtime reads `OMP_WAIT_POLICY` only as torch is imported, which a caller may have done. But it also all but stops
spinning while it has more threads than there are cores, and it counts those that sleep. See `GOMP_SPINCOUNT` in
https://gcc.gnu.org/onlinedocs/libgomp/.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from lazyckpt.storage import system

_INTERVAL = 0.05  # Seconds between looks at the scheduler's statistics.
_BUSY_SHARE = 0.2  # Of that time: a thread that waits longer for a core shares it with another process.
_QUIET_LOOKS = 20  # So many in a row let the threads spin again.


@contextmanager
def spinning_only_on_idle_cores() -> Iterator[None]:
    """Within the block, the calling thread's OpenMP threads sleep between operations whenever cores are short."""
    runtime = system.linux_library(torch._C.__file__)  # It finds the symbols of what torch links.
    threads = torch.get_num_threads()
    if threads == 1 or not hasattr(runtime, "GOMP_parallel"):
        yield
        return
    ended = threading.Event()
    looks = _shortages(threading.get_native_id(), ended)
    watcher = threading.Thread(target=_watch, args=(runtime, threads, looks), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()


def _watch(runtime: Any, threads: int, shortages: Iterator[bool]) -> None:
    while any(shortages):
        with _sleeping_team(runtime, max(2, runtime.omp_get_num_procs() - threads + 2)):
            quiet = 0
            while quiet < _QUIET_LOOKS:
                quiet = 0 if next(shortages, False) else quiet + 1


@contextmanager
def _sleeping_team(runtime: Any, size: int) -> Iterator[None]:
    """Starts a team of OpenMP threads with nothing to do. The runtime keeps it until the thread that leads it ends."""
    with ThreadPoolExecutor(1) as leader:
        leader.submit(runtime.GOMP_parallel, runtime.omp_get_thread_num, None, size, 0).result()
        yield


def _shortages(thread_id: int, ended: threading.Event) -> Iterator[bool]:
    """Yields, for each interval until `ended`, whether a thread spent much of it waiting for a core."""
    then, waited = time.monotonic(), _seconds_waited(thread_id)
    while not ended.wait(_INTERVAL):
        now, total = time.monotonic(), _seconds_waited(thread_id)
        yield total - waited > _BUSY_SHARE * (now - then)
        then, waited = now, total


def _seconds_waited(thread_id: int) -> float:
    """How long a thread has been ready to run without a core. Where the system does not tell, all the time counts."""
    waited = system.seconds_without_a_core(thread_id)
    return time.monotonic() if waited is None else waited

"""Timers that interrupt the main thread, what the scheduler tells of threads, and locks that survive a fork."""

import _thread
import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator

from lazyckpt.storage.system import host, kernel_files


def calling_often(function: Callable[[], bool], seconds: float) -> contextlib.AbstractContextManager[None]:
    """Calls `function` every `seconds` from a signal handler, until it returns False. Main thread only."""
    if threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()
    return _calling_by_timer(function, seconds) if host.POSIX else _calling_by_thread(function, seconds)


@contextlib.contextmanager
def _calling_by_timer(function: Callable[[], bool], seconds: float) -> Iterator[None]:
    ended = False

    def call(*_: object) -> None:
        if not ended and function():
            signal.setitimer(signal.ITIMER_REAL, seconds)

    with _handling(signal.SIGALRM, call):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            ended = True
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextlib.contextmanager
def _calling_by_thread(function: Callable[[], bool], seconds: float) -> Iterator[None]:
    """Windows has no timer signal, so a thread has Python run the handler of SIGABRT. No signal is really sent."""
    ended = threading.Event()
    calling = threading.Lock()

    def call(*_: object) -> None:
        if not ended.is_set() and calling.acquire(blocking=False):  # A handler can interrupt itself.
            try:
                if not function():
                    ended.set()
            finally:
                calling.release()

    def tick() -> None:
        while not ended.wait(seconds):
            _thread.interrupt_main(signal.SIGABRT)

    ticking = threading.Thread(target=tick, name="lazyckpt-timer", daemon=True)
    with _handling(signal.SIGABRT, call):
        try:
            ticking.start()
            yield
        finally:
            calling.acquire()
            ended.set()
            ticking.join()


@contextlib.contextmanager
def _handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Installs a signal handler for the length of the block."""
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        # None stands for a handler in C, such as faulthandler's, which Python cannot put back.
        signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def seconds_without_a_core(thread_id: int) -> float | None:
    """How long a thread of this process has waited for a core while ready to run. None if the system does not tell."""
    words = kernel_files.text_of(f"/proc/self/task/{thread_id}/schedstat").split()
    return int(words[1]) / 1e9 if words else None


def call_after_fork(function: Callable[[], None]) -> None:
    """Has `function` called in each child of this process, where processes fork at all."""
    if host.POSIX:
        os.register_at_fork(after_in_child=function)


def hold_during_fork(lock: "threading.RLock") -> None:
    """Makes each fork wait until no other thread holds `lock`."""
    if host.POSIX:
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def fork_safe_lock() -> threading.Lock:
    """A lock that is free in a forked child, where the thread that held it does not exist."""
    lock = threading.Lock()
    _fork_safe_locks.add(lock)
    return lock


def _free_locks() -> None:
    for lock in _fork_safe_locks:
        if lock.locked():
            lock.release()


_fork_safe_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
call_after_fork(_free_locks)

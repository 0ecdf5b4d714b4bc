"""The thread pool of one run, whose threads all stop at the first error."""

import errno
import threading
import time
from collections.abc import Callable

from lazyckpt.errors import JobError
from lazyckpt.storage.remote import retry

_PAUSE_SECONDS = 0.001
_POLL_SECONDS = 0.05
_STOP_SECONDS = 1.0


class StoppedError(Exception):
    """Unwinds a thread after another one failed."""


class ThreadPool:
    """Starts threads and waits for them. The first error, or Ctrl-C, stops them all."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        """The first exception in any thread. A thread that waits for anything must give up once this is set."""
        self._stopped = threading.Event()
        self._running = 0
        self._changed = threading.Condition()

    def start(self, work: Callable[[], None]) -> None:
        """Runs `work` in a new thread. The pool's own threads may call this too."""
        with self._changed:
            self._running += 1
        # A daemon, so that one stalled on the network cannot hold up an exit.
        thread = threading.Thread(target=self._guard, args=(work,), name="lazyckpt", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            with self._changed:
                self._running -= 1
            raise JobError("The system will not start another thread. Lower threads.") from error

    def fail(self, error: BaseException) -> None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            cause = error
            error = JobError(f"The machine ran out of memory ({cause}). Lower max_memory.")
            error.__cause__ = cause
        self.error = self.error or error
        self._stopped.set()

    def wait_for(self, event: threading.Event) -> None:
        """Returns once `event` is set, or raises StoppedError if the run fails first."""
        while not event.wait(_POLL_SECONDS):
            if self.error:
                raise StoppedError

    def pause(self) -> None:
        """Lets the other threads work for a moment. Raises StoppedError if the run has failed."""
        time.sleep(_PAUSE_SECONDS)
        if self.error:
            raise StoppedError

    def run(self, make_workers: Callable[[], list[Callable[[], None]]], on_failure: Callable[[], None]) -> None:
        """Starts a thread for each worker, and returns when all threads have ended.

        After a failure it calls `on_failure`, gives the threads a second to stop, and raises.
        """
        try:
            for worker in make_workers():
                self.start(worker)
            with self._changed:
                while self._running and not self.error:
                    self._changed.wait(_POLL_SECONDS)
        except BaseException as error:
            self.fail(error)
        if self.error:
            on_failure()
            with self._changed:
                self._changed.wait_for(lambda: not self._running, _STOP_SECONDS)
            on_failure()  # Again, for whatever a thread opened while it was stopping.
            raise self.error

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            retry.stop_waiting_when(self._stopped)
            work()
        except BaseException as error:
            self.fail(error)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

"""Retries with exponential backoff, and waits out a server's outage."""

import random
import threading
import time

from lazyckpt.errors import JobError
from lazyckpt.storage import log

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.25
OUTAGE_SECONDS = 35 * 60.0
_LONGEST_PAUSE_SECONDS = 30.0
_WORTH_TELLING_SECONDS = 5.0
_TELL_EVERY_SECONDS = 60.0
_LONGEST_WAIT_AT_ONCE = 0.25

_this_thread = threading.local()


class BrokenStreamError(JobError):
    """An outage ended the upload of a file, which can only be written again from its start."""

    def __init__(self, message: str, label: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.label = label
        self.cause = cause


class Clock:
    """The time and sleep functions that retries use. The tests put a faster clock in its place."""

    def __init__(self) -> None:
        self.last_told = -_TELL_EVERY_SECONDS
        """When any thread last logged that it is waiting for a server."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, stopped: threading.Event) -> None:
        # In short waits, since on Windows Ctrl-C does not end one.
        while seconds > 0 and not stopped.wait(min(seconds, _LONGEST_WAIT_AT_ONCE)):
            seconds -= _LONGEST_WAIT_AT_ONCE


clock = Clock()


def stop_waiting_when(stopped: threading.Event) -> None:
    """Makes this thread's retries give up once `stopped` is set, so that it does not outlive its job."""
    _this_thread.stopped = stopped


class RetryPolicy:
    """Counts the failures of one request, and decides whether and when to retry it."""

    def __init__(self, label: str, server: str = "the Hub") -> None:
        self._label = label
        self._server = server
        self._began: float | None = None
        self._faults = 0
        self._outage_faults = 0

    @property
    def spent(self) -> str:
        """Describes how long the request was retried, such as `8 attempts` or `35 minutes`, for an error message."""
        if self._began is not None and self._outage_faults >= ATTEMPTS:
            return f"{(clock.now() - self._began) / 60:.0f} minutes"
        return f"{self._faults + self._outage_faults} attempts"

    def wait(self, cause: str, *, is_outage: bool, asked: float | None = None) -> bool:
        """Sleeps before a failed request is retried, with exponential backoff. Returns False to give up instead.

        An outage is retried for 35 minutes, and any other fault a few times. `asked` is the server's Retry-After.
        """
        now = clock.now()
        if self._began is None:
            self._began = now
        waited = now - self._began
        # Counted apart, since an address that expired during an outage is refused right after it.
        if is_outage:
            self._outage_faults += 1
            count = self._outage_faults
        else:
            self._faults += 1
            count = self._faults
        if count >= ATTEMPTS and (not is_outage or waited >= OUTAGE_SECONDS):
            return False

        growing = FIRST_PAUSE_SECONDS * 2 ** min(count - 1, ATTEMPTS)
        pause = min(growing, _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)
        if asked is not None:
            pause = max(pause, asked + FIRST_PAUSE_SECONDS)
        delay = waited + pause if is_outage else pause
        if delay >= _WORTH_TELLING_SECONDS and now - clock.last_told >= _TELL_EVERY_SECONDS:
            clock.last_told = now
            limit = f" of up to {OUTAGE_SECONDS / 60:.0f} min" if is_outage else ""
            log.warn(
                f"Waiting for {self._server} ({self._label}: {cause}): {waited / 60:.0f} min{limit} so far, "
                f"and the next attempt is in {pause:.0f} s."
            )
        stopped = getattr(_this_thread, "stopped", None) or threading.Event()
        clock.sleep(pause, stopped)
        return not stopped.is_set()

"""Limits how many files are uploaded at once, since each upload holds buffers that count against the cap."""

import contextlib
import threading
from collections.abc import Callable

from lazyckpt.storage.sink import Sink


class UploadSlots(threading.Semaphore):
    """A semaphore that is held from the opening of a sink until it finishes or aborts."""

    def open_sink(self, make_sink: Callable[[Callable[[], None]], Sink]) -> Sink:
        """Waits for a free slot. `make_sink` gets the function that frees it, which may be called twice."""
        slot = contextlib.ExitStack()
        slot.enter_context(self)
        try:
            return make_sink(slot.close)
        except BaseException:
            slot.close()
            raise

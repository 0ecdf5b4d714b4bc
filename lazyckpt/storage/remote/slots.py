"""Limits how many files are uploaded at once, since each upload holds buffers that count against the cap."""

import contextlib
import threading
from collections.abc import Callable

from lazyckpt.storage.sink import Sink


class UploadSlots(threading.Semaphore):
    """A semaphore that limits how many files are uploaded at once."""

    def open_sink(self, make_sink: Callable[[Callable[[], None]], Sink]) -> Sink:
        """Waits until another upload may start, then opens it with `make_sink`, passing a callback to end its turn."""
        slot = contextlib.ExitStack()
        slot.enter_context(self)
        try:
            return make_sink(slot.close)
        except BaseException:
            slot.close()
            raise

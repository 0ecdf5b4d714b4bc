"""The thread pool for small remote reads, which overlap to hide their latency."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

CONNECTIONS = 16


@contextmanager
def download_pool(connections: int = CONNECTIONS, *, wait: bool = False) -> Iterator["ThreadPoolExecutor"]:
    """Threads for downloads, which stop retrying once the block is left, so that an outage cannot hold up Ctrl-C.

    With `wait`, leaving the block also waits for the requests that are under way.
    """
    from concurrent.futures import ThreadPoolExecutor  # Here, so that a local job starts sooner.

    from lazyckpt.storage.remote import retry

    stopped = threading.Event()
    pool = ThreadPoolExecutor(connections, initializer=retry.stop_waiting_when, initargs=(stopped,))
    try:
        yield pool
    finally:
        stopped.set()
        pool.shutdown(wait=wait, cancel_futures=True)

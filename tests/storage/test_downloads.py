"""Parallel reads give up with their caller."""

import threading

import pytest

from lazyckpt.storage.remote import retry
from lazyckpt.storage.remote.downloads import download_pool


def test_an_interrupt_ends_the_wait_for_an_outage():
    started = threading.Event()

    def wait_for_the_server():
        started.set()
        return retry.RetryPolicy("file").wait("503", is_outage=True, asked=60)

    with pytest.raises(KeyboardInterrupt), download_pool(1, wait=True) as pool:
        retries = pool.submit(wait_for_the_server)
        started.wait()
        raise KeyboardInterrupt
    assert retries.done() and retries.result() is False

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import JobError
from lazyckpt.storage.remote import ordering


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 50), st.integers(1, 6), st.integers(0, 3000))
def test_chunks_with_distant_scales_become_one_stream(tmp_path_factory, count, codes, scales, threads, memory):
    data, fed = random.Random(0).randbytes(count * (codes + scales)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp()))
        for name, value in {"RING": 100 + memory // 3, "ASIDE": memory, "PIECE": 100}.items():
            patch.setattr(ordering, name, value)
        order = ordering.Reorderer("file", fed.append)

        def deliver(number):
            order.wait_for_turn(number * codes)
            for start, length in [(number * codes, codes), (count * codes + number * scales, scales)]:
                order.write(start, memoryview(data)[start : start + length])
                assert order._aside <= memory

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(deliver, range(count)))
        order.drain()
        order.close()
    assert b"".join(fed) == data


def test_a_failure_reaches_the_chunks_that_wait():
    def feed(data):
        raise JobError("no room")

    order = ordering.Reorderer("file", feed)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(order.wait_for_turn, 10 * ordering.RING)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
        order.write(0, memoryview(b"first"))
        with pytest.raises(JobError, match="no room"):
            waiting.result()

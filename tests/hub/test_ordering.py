import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import JobError
from lazyckpt.storage.hub import ordering


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 50), st.integers(1, 6), st.integers(0, 3000))
def test_chunks_with_distant_scales_become_one_stream(tmp_path_factory, count, codes, scales, threads, memory):
    data, fed = random.Random(0).randbytes(count * (codes + scales)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.getbasetemp()))
        for name, value in {"WINDOW": memory // 4, "MEMORY": memory, "_PIECE": 100}.items():
            patch.setattr(ordering, name, value)
        order = ordering.Reorderer("file", fed.append)

        def deliver(number):
            order.admit(number * codes)
            for start, length in [(number * codes, codes), (count * codes + number * scales, scales)]:
                order.write(start, memoryview(data)[start : start + length])
                assert order._held <= memory

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(deliver, range(count)))
        order.close()
    assert b"".join(fed) == data


def test_closing_releases_a_chunk_that_waits():
    order = ordering.Reorderer("file", print)
    waiting = threading.Thread(target=order.admit, args=(10 * ordering.WINDOW,))
    waiting.start()
    waiting.join(0.05)
    assert waiting.is_alive()
    order.close()
    waiting.join()
    with pytest.raises(JobError, match="stopped"):
        order.write(0, memoryview(b"late"))

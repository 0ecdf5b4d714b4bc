"""`peek` gives the engine's values, in bounded memory and without ending the watch on the cap."""

import tracemalloc

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, RefusedError, process_limits
from lazyckpt.engine.materialize import materialize
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT16, FLOAT32
from lazyckpt.graph.peek import peek, same_values
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import stacked
from lazyckpt.storage.sizes import MIB
from tests.engine.staged_jobs import EXPECTED, JOBS
from tests.support import weights

VALUES = weights(300, 700, dtype=torch.float16).numpy()


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "nf4"])
def test_it_gives_the_engines_values_through_joints_and_statistics(llama, format):
    quantized = Checkpoint.open(llama).quantize(format)
    for chain in (quantized, quantized.dequantize()):
        for key, node in chain._model.items():
            assert peek(node).tobytes() == materialize(node).tobytes(), key


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("chunk_bytes", [MIB // 8, 8 * MIB])
def test_it_computes_stages_in_memory_and_on_disk(job, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.graph.peek._CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("lazyckpt.storage.scratch.scratch_root", lambda: tmp_path / "scratch")
    found = peek(JOBS[job](constant(VALUES, FLOAT16), "a"))
    np.testing.assert_array_equal(found, EXPECTED[job](VALUES.astype(np.float32)), strict=True)
    assert (tmp_path / "scratch").exists() == (chunk_bytes < found.nbytes)


def test_comparing_large_tensors_holds_only_a_few_rows():
    other = VALUES.copy()
    other[-1, -1] += 1
    same, changed = constant(VALUES, FLOAT16), constant(other, FLOAT16)
    first, second, third = (cast(stacked([same] * 99 + [last]), FLOAT32, "a") for last in (same, same, changed))
    assert first.nbytes > 64 * MIB and same_values(first, second)
    tracemalloc.start()
    try:
        assert not same_values(first, third)
        assert tracemalloc.get_traced_memory()[1] < 24 * MIB
    finally:
        tracemalloc.stop()


def test_a_result_beyond_the_cap_is_refused_also_after_an_earlier_peek():
    small = cast(constant(VALUES, FLOAT16), FLOAT32, "a")
    with pytest.raises(RefusedError, match="opening and planning"), process_limits("64GiB"):
        peek(small)
        peek(stacked([stacked([small] * 1000)] * 100))

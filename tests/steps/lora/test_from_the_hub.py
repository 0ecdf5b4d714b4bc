"""Adapters read over HTTP."""

import pytest

from lazyckpt import Checkpoint
from tests.steps.lora.by_hand import pair, write_adapter
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_factors_are_fetched_once_however_many_chunks_use_them(hub, tmp_path, kind):  # noqa: F811
    if kind == "linear":
        tensors, factors, config = {"a.weight": weights(4096, 2048)}, pair("a", 4096, 2048, rank=128), {"r": 128}
    else:
        shapes = {"w1": (256, 512), "w3": (256, 512), "w2": (512, 256)}
        tensors = {f"{EXPERTS}.{e}.{name}.weight": weights(*shape) for e in range(12) for name, shape in shapes.items()}
        factors = pair(f"{EXPERTS}.base_layer", 512, 512, rank=768) | pair(EXPERTS, 512, 256, rank=768)
        config = {"r": 64}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors))
    adapter = write_adapter(tmp_path / "adapter", factors, **config)
    hub.add("org/adapter", adapter)
    job = base.lora_merge("org/adapter")
    opened = hub.bytes_sent
    assert opened < 600_000
    job.save(tmp_path / "out", max_memory=job.explain().min_memory)
    assert hub.bytes_sent - opened < 1.1 * sum(factor.nbytes for factor in factors.values())
    assert_same_bits(read_tensors(tmp_path / "out"), computed(base.lora_merge(adapter)))
    assert "org/adapter" in (tmp_path / "out" / "lazyckpt.json").read_text()

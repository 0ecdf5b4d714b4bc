"""The bytes of a merge: one order of sums and one rounding, whatever the chunks."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.measure import LAZYCKPT, measure
from benchmarks.models import write_file, write_model
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.engine.materialize import materialize
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced
from lazyckpt.steps.lora.nodes import Delta, Rounding, merged, merged_with_magnitudes
from tests.steps.lora.by_hand import PREFIX, on_every_linear, pair, plus, write_adapter
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint

Q = "model.layers.0.self_attn.q_proj"
ROUNDING = Rounding(FLOAT32, "w", "survival")


def matrices(seed, *shapes):
    """With 12 bits in each value, a product and a float32 add up exactly in float64, as in a fused multiply-add."""
    generator = np.random.default_rng(seed)
    return [(generator.integers(-4095, 4096, shape) / 512).astype(np.float32) for shape in shapes]


def nodes(*arrays):
    return [constant(array, FLOAT32) for array in arrays]


@settings(max_examples=40)
@given(st.integers(1, 11), st.integers(1, 200) | st.integers(1000, 2300), st.integers(1, 70), st.floats(-3, 3))
def test_ranks_are_summed_in_order(rows, columns, rank, scale):
    weight, left, right = matrices(rank, (rows, columns), (rows, rank), (rank, columns))
    total = np.zeros_like(weight)
    for k in range(rank):
        total = (total + np.outer(left[:, k].astype(np.float64), right[k])).astype(np.float32)
    found = materialize(merged(*nodes(weight), Delta(*nodes(left, right), scale), ROUNDING))
    assert found.tobytes() == (weight + total * np.float32(scale)).tobytes()


@settings(max_examples=20)
@given(st.sampled_from([None, 0, 1]), st.integers(0, 1099), st.integers(0, 149))
def test_a_slice_has_the_bytes_of_the_whole(axis, top, first):
    weight, left, right, magnitudes = matrices(0, (1100, 150), (1100, 5), (5, 150), 150 if axis else 1100)
    delta = Delta(*nodes(left, right), 0.3)
    if axis is None:
        node = merged(*nodes(weight), delta, ROUNDING)
    else:
        node = merged_with_magnitudes(*nodes(weight), delta, *nodes(magnitudes), axis, ROUNDING)
    whole = materialize(pickle.loads(pickle.dumps(node)))
    assert np.array_equal(materialize(sliced(node, [range(top, 1100), range(first, 150)])), whole[top:, first:])
    if axis is not None:
        np.testing.assert_allclose(np.linalg.norm(whole.astype(float), axis=1 - axis), abs(magnitudes), rtol=1e-6)


def test_bytes_do_not_depend_on_the_cap_or_threads(tmp_path):
    base = write_checkpoint(tmp_path / "base", {"a.weight": weights(700, 3000)})
    adapter = write_adapter(tmp_path / "adapter", pair("a", 700, 3000, rank=300), r=300)
    job = Checkpoint.open(base).lora_merge(adapter)
    job.save(tmp_path / "small", max_memory=job.explain().min_memory, threads=1)
    job.save(tmp_path / "large", max_memory="1GiB", threads=3)
    assert_same_bits(read_tensors(tmp_path / "small"), read_tensors(tmp_path / "large"))


def test_adapters_chain_and_scaling_overrides(llama, tmp_path):
    base = read_tensors(llama)
    first, second = (pair(PREFIX + Q, 128, 128, seed=seed) for seed in (0, 1))
    job = Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "first", first), rounding="nearest")
    found = computed(job.lora_merge(write_adapter(tmp_path / "second", second), scaling=-0.5, rounding="nearest"))
    assert_same_bits(found, base | {f"{Q}.weight": plus(plus(base[f"{Q}.weight"], first, 2), second, -0.5)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_dtype_rounds_once_and_spares_what_is_float32_on_purpose(tmp_path, dtype):
    tensors = {"a.weight": weights(9, 70), "b.weight": weights(9, 70), "router.bias": weights(3, dtype=torch.float32)}
    base, factors = write_checkpoint(tmp_path / "base", tensors, {"dtype": "bfloat16"}), pair("a", 9, 70)
    Checkpoint.open(base).lora_merge(
        write_adapter(tmp_path / "adapter", factors), dtype=dtype, rounding="nearest"
    ).save(tmp_path / "out")
    changed = {"a.weight": plus(tensors["a.weight"], factors, 2, dtype), "b.weight": tensors["b.weight"].to(dtype)}
    assert_same_bits(read_tensors(tmp_path / "out"), tensors | changed)
    assert read_config(tmp_path / "out")["dtype"] == str(dtype).removeprefix("torch.")


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_adapter_leaves_no_output(llama, tmp_path, value):
    factors = on_every_linear(read_tensors(llama))
    factors[f"{PREFIX}{Q}.lora_B.weight"][127, 1] = value
    with pytest.raises(RefusedError, match=f"NaN or infinity in {Q}"):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", factors)).save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_rank_256_adapter_stays_under_the_cap_on_a_first_run(tmp_path):
    """The standard model's widest matrices."""
    shapes = {"up": (14336, 4096), "down": (4096, 14336)}
    base = write_model(tmp_path / "base", {f"{name}.weight": shape for name, shape in shapes.items()}, {})
    adapter, factors = write_adapter(tmp_path / "adapter", {}, r=256), {}
    for name, (rows, columns) in shapes.items():
        factors |= {f"{name}.lora_A.weight": (256, columns), f"{name}.lora_B.weight": (rows, 256)}
    write_file(adapter / "adapter_model.safetensors", factors)
    command = [*LAZYCKPT, "convert", base, tmp_path / "out", "--lora", adapter, "--max-memory", "256MiB"]
    peak = measure(command, {"LAZYCKPT_KERNEL_CACHE": str(tmp_path / "cold")}).peak_mib
    assert peak < 256


@pytest.mark.parametrize("rank", [127, 256, 300, 1030])
def test_a_high_rank_is_summed_in_full(tmp_path, rank):
    """The factors are small whole numbers, so that the product is exact in any order."""
    factors = {key: value.round() for key, value in pair("a", 70, 1100, rank=rank, scale=2).items()}
    base = write_checkpoint(tmp_path / "base", {"a.weight": (weight := weights(70, 1100))})
    adapter = write_adapter(tmp_path / "adapter", factors, r=rank, lora_alpha=rank / 4096)
    job = Checkpoint.open(base).lora_merge(adapter, rounding="nearest")
    job.save(tmp_path / "out", max_memory=job.explain().min_memory)
    assert_same_bits(read_tensors(tmp_path / "out"), {"a.weight": plus(weight, factors, 1 / 4096)})

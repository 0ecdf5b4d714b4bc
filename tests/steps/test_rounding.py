"""Stochastic rounding in `lora_merge` and `merge`: right on average, and the same bytes however it is computed."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.engine import budget
from lazyckpt.graph import chunking
from tests.steps.lora.by_hand import PREFIX, pair, product, write_adapter
from tests.support import assert_same_bits, computed, llama_tensors, read_files, read_tensors, weights, write_checkpoint

SHAPE = 512, 1100
WEIGHT = weights(*SHAPE)
LIGHT = pair("a", *SHAPE, scale=0.002)
DELTA = 2 * product(LIGHT)
METHODS = ["linear", "slerp", "task_arithmetic", "ties", "dare_linear"]


def holding(tensor):
    return Checkpoint.from_tensors({"a.weight": tensor})


def value(checkpoint):
    return checkpoint["a.weight"].torch().double()


def share(change, delta):
    return float((change * delta).sum() / delta.double().square().sum())


def assert_neighbours(found, exact):
    """Each element is one of the two values of its type that enclose the exact one, or that value itself."""
    nearest = exact.to(found.dtype)
    other = torch.nextafter(nearest, (exact - nearest.float()).sign().to(found.dtype) * torch.inf)
    assert ((found == nearest) | (found == other)).all()


@pytest.fixture
def light(tmp_path):
    return write_adapter(tmp_path / "light", LIGHT)


@settings(max_examples=40, deadline=None)
@given(st.sampled_from([torch.bfloat16, torch.float16]), st.integers(-26, 14), st.floats(1, 2, width=32), st.booleans())
def test_a_value_goes_to_either_neighbour_and_is_right_on_average(dtype, exponent, mantissa, is_negative):
    exact = torch.full((200, 200), mantissa * 2.0**exponent * (-1 if is_negative else 1))
    merged = holding(torch.zeros_like(exact, dtype=dtype)).merge(holding(exact), weights=[0, 1])["a.weight"].torch()
    assert_neighbours(merged, exact)
    info = torch.finfo(dtype)
    step = max(2.0**exponent, info.smallest_normal) * info.eps
    assert abs(float(merged.double().mean() - exact[0, 0])) < step / 80  # Five standard errors.


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_merging_a_model_with_itself_changes_nothing(method, dtype):
    model = holding(WEIGHT.to(dtype))
    options = {"t": 0.3} if method == "slerp" else {"weights": [0.3, 0.45, 0.7]}
    if method not in ("linear", "slerp"):
        options["base"] = model
    others = [model] * (1 if method == "slerp" else 2)
    assert_same_bits(computed(model.merge(*others, method=method, **options)), computed(model))


@pytest.mark.parametrize("method", ["linear", "slerp", "task_arithmetic"])
def test_a_merge_keeps_a_share_that_is_below_half_a_step(method):
    other = (WEIGHT.view(torch.int16) + 1).view(torch.bfloat16)
    options = {"linear": {"weights": [9, 1]}, "slerp": {"t": 0.1}}.get(
        method, {"weights": [1, 0.1], "base": holding(WEIGHT)}
    )
    merged = holding(WEIGHT).merge(holding(other), method=method, **options)
    assert share(value(merged) - WEIGHT, other.double() - WEIGHT) == pytest.approx(0.1, abs=0.005)
    nearest = holding(WEIGHT).merge(holding(other), method=method, rounding="nearest", **options)
    assert_same_bits(nearest["a.weight"].torch(), WEIGHT)


@pytest.mark.parametrize("dora", [False, True])
def test_a_light_adapter_survives_in_bfloat16(tmp_path, dora):
    magnitudes = {"a.lora_magnitude_vector": WEIGHT.float().norm(dim=1)} if dora else {}
    adapter = write_adapter(tmp_path / "adapter", LIGHT | magnitudes, use_dora=dora)
    exact = holding(WEIGHT).lora_merge(adapter, dtype="float32")["a.weight"].torch()
    merged = holding(WEIGHT).lora_merge(adapter)
    assert_neighbours(merged["a.weight"].torch(), exact)
    assert share(value(merged) - WEIGHT, exact - WEIGHT) == pytest.approx(1, abs=0.02)
    assert share(value(holding(WEIGHT).lora_merge(adapter, rounding="nearest")) - WEIGHT, exact - WEIGHT) < 0.7


def test_rows_without_a_delta_stay_as_they_are(tmp_path):
    up = LIGHT["a.lora_B.weight"].clone()
    up[:-1] = 0  # The one row that changes is not among those that are measured.
    holding(WEIGHT).lora_merge(write_adapter(tmp_path / "a", LIGHT | {"a.lora_B.weight": up * 50})).save(
        tmp_path / "out"
    )
    merged = read_tensors(tmp_path / "out")["a.weight"]
    assert torch.equal(merged[:-1], WEIGHT[:-1]) and not torch.equal(merged[-1], WEIGHT[-1])


def test_a_module_that_was_trained_in_float32_survives_too(tmp_path):
    base = Checkpoint.from_tensors({"a.weight": WEIGHT, "b.weight": WEIGHT})
    adapter = write_adapter(tmp_path / "adapter", pair("b", *SHAPE) | {"a.weight": WEIGHT.float() + DELTA})
    assert share(value(base.lora_merge(adapter)) - WEIGHT, DELTA) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("kind", ["lora", "saved module", "linear", "ties", "fp8-block", "int4"])
def test_the_bytes_depend_on_neither_chunks_nor_threads_nor_slices(tmp_path, monkeypatch, kind):
    shape = (256, 384) if kind in ("lora", "fp8-block", "int4") else (5, 8, 1152)
    base = Checkpoint.from_tensors({"a.weight": weights(*shape), "b.weight": weights(2, 2)})
    other = base.with_tensors({"a.weight": weights(*shape, seed=1)})
    if kind in ("linear", "ties"):
        job = base.merge(
            other,
            method=kind,
            weights=[0.3, 0.7],
            **({"base": base.cast("float32").map(torch.neg)} if kind == "ties" else {}),
        )
    elif kind == "saved module":
        job = base.lora_merge(
            write_adapter(tmp_path / "a", pair("b", 2, 2) | {"a.weight": weights(*shape, dtype=torch.float32)})
        )
    else:
        base = base if kind == "lora" else base.quantize(kind, include="a.weight")
        job = base.lora_merge(write_adapter(tmp_path / "a", pair("a", *shape, scale=0.02)))
    job.save(tmp_path / "whole", threads=1)
    monkeypatch.setattr(chunking, "_SMALLEST_CHUNK", 256)
    monkeypatch.setattr(budget, "_USUAL_CHUNK", 3000)
    job.save(tmp_path / "pieces", threads=3)
    assert read_files(tmp_path / "whole") == read_files(tmp_path / "pieces")
    whole = Checkpoint.open(tmp_path / "whole").dequantize()["a.weight"].torch()
    assert torch.equal(job.dequantize()["a.weight"][3:, ..., 201:-7].torch(), whole[3:, ..., 201:-7])


def test_an_average_that_is_updated_job_by_job_is_not_biased(tmp_path):
    """With the same draws each time, the elements that stayed once would stay for ever, and the share at 0.2."""
    target = (WEIGHT.view(torch.int16) + 1).view(torch.bfloat16)
    average = chained = holding(WEIGHT)
    for number in range(4):
        average.merge(holding(target), weights=[4, 1]).save(tmp_path / str(number))
        average = Checkpoint.open(tmp_path / str(number))
        chained = chained.merge(holding(target), weights=[4, 1])
    assert share(value(average) - WEIGHT, target.double() - WEIGHT) == pytest.approx(1 - 0.8**4, abs=0.01)
    assert_same_bits(computed(chained), computed(average))


def test_half_of_a_merged_adapter_is_half_of_its_delta(light):
    halved = holding(WEIGHT).lora_merge(light).merge(holding(WEIGHT))
    assert share(value(halved) - WEIGHT, DELTA) == pytest.approx(0.5, abs=0.02)


def test_the_errors_of_two_merges_and_of_two_weights_are_independent(tmp_path, light):
    once = holding(WEIGHT).lora_merge(light)
    first = value(once) - WEIGHT - DELTA
    second = value(once.lora_merge(light)) - value(once) - DELTA
    renamed = (
        holding(WEIGHT).rename({"a": "b"}).lora_merge(write_adapter(tmp_path / "b", pair("b", *SHAPE, scale=0.002)))
    )
    for error in (second, renamed["b.weight"].torch().double() - WEIGHT - DELTA):
        assert abs(share(error, first)) < 0.02


def test_experts_and_parts_of_a_fused_weight_draw_apart(tmp_path):
    experts = "model.layers.0.mlp.experts"
    stack = {f"{experts}.gate_up_proj": weights(64, 48).repeat(2, 2, 1)}
    base = write_checkpoint(tmp_path / "base", stack, {"model_type": "mixtral", "hidden_size": 48})
    factors = {}
    for module in ("0.w1", "0.w3", "1.w1", "1.w3"):
        factors |= pair(f"{PREFIX}{experts}.{module}", 64, 48)
    (merged,) = computed(Checkpoint.open(base).lora_merge(write_adapter(tmp_path / "a", factors))).values()
    assert len(merged.float().reshape(4, -1).unique(dim=0)) == 4


@pytest.mark.parametrize("step", ["merge", "saved embedding", "token rows"])
def test_a_stored_head_stays_equal_to_its_tied_embedding(tmp_path, step):
    tensors, config = llama_tensors()
    embedding = "model.embed_tokens"
    tied = {f"{embedding}.weight": weights(96, 128), "lm_head.weight": weights(96, 128)}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors | tied, config | {"tie_word_embeddings": True}))
    trained = weights(96, 128, seed=1, dtype=torch.float32)
    factors = pair(f"{PREFIX}model.layers.0.self_attn.q_proj", 128, 128)
    if step == "merge":
        other = write_checkpoint(tmp_path / "other", tensors | {name: trained.bfloat16() for name in tied}, base.config)
        merged = base.merge(other, weights=[0.3, 0.7])
    elif step == "saved embedding":
        merged = base.lora_merge(write_adapter(tmp_path / "a", factors | {f"{PREFIX}{embedding}.weight": trained}))
    else:
        rows = {f"{PREFIX}{embedding}.token_adapter.trainable_tokens_delta": trained[:2]}
        merged = base.lora_merge(write_adapter(tmp_path / "a", factors | rows, trainable_token_indices=[3, 50]))
    head = merged["lm_head.weight"].torch()
    assert merged.config["tie_word_embeddings"] and not torch.equal(head, tied["lm_head.weight"])
    assert_same_bits(head, merged[f"{embedding}.weight"].torch())


@pytest.mark.parametrize(
    ("format", "options"), [("fp8", {}), ("fp8-block", {}), ("int8", {}), ("int4", {"group_size": 32})], ids=str
)
def test_a_quantized_base_keeps_its_scales_and_the_delta(tmp_path, format, options):
    base = holding(weights(512, 1152)).quantize(format, include="a.weight", **options)
    factors = pair("a", 512, 1152, scale=0.03 if format == "int4" else 0.006)
    factors["a.lora_B.weight"][:128] = 0
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", factors))
    before, after = value(base.dequantize()), value(merged.dequantize())
    assert share(after - before, 2 * product(factors)) == pytest.approx(1, abs=0.05)
    assert torch.equal(after[:128], before[:128])
    (scale,) = (name for name in base if "scale" in name)
    assert (merged[scale].torch() == base[scale].torch()).float().mean() > 0.9


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "int8", "int4"])
def test_a_delta_that_outgrows_the_scales_gets_new_ones(tmp_path, format):
    base = holding(weights(256, 256)).quantize(format, include="a.weight")
    factors = {"a.lora_A.weight": weights(2, 256, scale=1), "a.lora_B.weight": torch.ones(256, 2)}
    adapter = write_adapter(tmp_path / "adapter", factors)
    expected = base.dequantize().lora_merge(adapter).quantize(format, include="a.weight")
    assert_same_bits(computed(base.lora_merge(adapter)), computed(expected))


def test_nearest_is_a_flag_and_leaves_no_trace(tmp_path, light):
    base = write_checkpoint(tmp_path / "base", {"a.weight": WEIGHT})
    for name, flags in (("default", []), ("nearest", ["--rounding", "nearest"])):
        steps = ["--lora", str(light), "--lora-strength", "9", *flags, "--merge", str(base), *flags]
        assert main(["convert", str(base), str(tmp_path / name), *steps]) == 0
    recipe = json.loads((tmp_path / "default" / "lazyckpt.json").read_text())["recipe"]
    assert [step["rounding"] for step in recipe] == ["stochastic"] * 2
    assert not any(b"rounding" in data for data in read_files(tmp_path / "nearest").values())


@pytest.mark.parametrize("rounding", ["up", None, 1])
def test_an_unknown_rounding_is_refused(light, rounding):
    with pytest.raises(RefusedError, match="rounding: expected stochastic or nearest"):
        holding(WEIGHT).lora_merge(light, rounding=rounding)
    with pytest.raises(RefusedError, match="rounding: expected stochastic or nearest"):
        holding(WEIGHT).merge(holding(WEIGHT), rounding=rounding)

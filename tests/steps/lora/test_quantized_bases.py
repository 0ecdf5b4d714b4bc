"""Merging into quantized weights, and through them."""

import warnings
from collections import Counter

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from lazyckpt.graph.cpu import CpuDevice
from lazyckpt.graph.regions import volume
from tests.steps.lora.by_hand import PREFIX, on_every_linear, pair, plus, write_adapter
from tests.steps.lora.peft_models import train
from tests.support import assert_same_bits, computed, load_model, read_config, read_tensors, weights, write_checkpoint

STACK = "model.layers.0.mlp.experts"

ATTENTION = "model.layers.0.self_attn"
Q = f"{ATTENTION}.q_proj"
FORMATS = [(name, {}) for name in ("fp8", "fp8-block", "fp8-grok", "mxfp4", "nvfp4", "nf4", "int8", "int4")]
FORMATS += [("nf4", {"double_quant": True}), ("int4", {"group_size": 32})]


def quantized(llama, tmp_path, name, **options):
    with warnings.catch_warnings(action="ignore"):
        Checkpoint.open(llama).quantize(name, **options).save(tmp_path / name)
    return tmp_path / name


@pytest.fixture
def reads(monkeypatch):
    """The bytes that are read from each file."""
    counts, read = Counter(), CpuDevice.read

    def counted(device, node, region):
        counts[node.source.label] += volume(region) * node.dtype.itemsize
        return read(device, node, region)

    monkeypatch.setattr(CpuDevice, "read", counted)
    return counts


def size(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(("name", "options"), FORMATS, ids=str)
def test_a_weight_returns_to_its_format_and_the_rest_is_untouched(llama, tmp_path, name, options):
    base = quantized(llama, tmp_path, name, **options)
    adapter = write_adapter(tmp_path / "adapter", pair(PREFIX + Q, 128, 128))
    report = Checkpoint.open(base).lora_merge(adapter, rounding="nearest").save(tmp_path / "out")

    dense = Checkpoint.open(base).dequantize().lora_merge(adapter, rounding="nearest")
    with warnings.catch_warnings(action="ignore"):
        again = computed(dense.quantize(name, **options))
    rewritten = tuple(f"{ATTENTION}.{part}_proj" for part in ("qkv" if name == "nvfp4" else "q"))
    expected = {key: again[key] if key.startswith(rewritten) else value for key, value in read_tensors(base).items()}
    assert_same_bits(read_tensors(tmp_path / "out"), expected)
    assert read_config(tmp_path / "out") == read_config(base)

    before, wanted, stored = (
        checkpoint[f"{Q}.weight"].torch().double()
        for checkpoint in (Checkpoint.open(base).dequantize(), dense, Checkpoint.open(tmp_path / "out").dequantize())
    )
    delta = wanted - before
    figures = {
        "delta_survived": float((delta * (stored - before)).sum() / delta.square().sum()),
        "error_relative_to_delta": float((stored - wanted).norm() / delta.norm()),
    }
    assert report.measurements[0] == pytest.approx(figures, rel=1e-4)
    assert report.warnings == Checkpoint.open(base).explain().warnings
    assert bool(report.warnings) == (name in ("nf4", "fp8-grok"))  # No more than that a loader lacks the format.


def test_gpt_oss_experts_stay_mxfp4(tmp_path):
    experts = "model.layers.0.mlp.experts"
    tensors = {f"{experts}.gate_up_proj": weights(3, 64, 128), f"{experts}.down_proj": weights(3, 64, 64)}
    base = quantized(write_checkpoint(tmp_path / "dense", tensors, {"model_type": "gpt_oss"}), tmp_path, "mxfp4")
    factors = pair(f"{PREFIX}{experts}.base_layer", 128, 64, rank=6) | pair(PREFIX + experts, 64, 64, rank=6)
    adapter = write_adapter(tmp_path / "adapter", factors, target_parameters=["gate_up_proj", "down_proj"])
    report = Checkpoint.open(base).lora_merge(adapter, rounding="nearest").save(tmp_path / "out")
    expected = Checkpoint.open(base).dequantize().lora_merge(adapter, rounding="nearest").quantize("mxfp4")
    assert_same_bits(read_tensors(tmp_path / "out"), computed(expected))
    assert report.measurements[0]["delta_survived"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float32])
def test_the_delta_is_added_to_values_and_not_to_codes(tmp_path, scale_dtype):
    scales = torch.full((4, 1), 0.25, dtype=scale_dtype)
    tensors = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale": scales}
    factors = {"a.lora_A.weight": torch.ones(2, 4), "a.lora_B.weight": torch.full((4, 2), 0.125)}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors))
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", factors))
    assert merged["a.weight_scale"].torch().dtype is scale_dtype
    assert_same_bits(merged.dequantize()["a.weight"].torch(), torch.full((4, 4), 0.75, dtype=torch.bfloat16))


def test_a_delta_far_below_one_step_is_refused_as_lost(llama, tmp_path):
    base = quantized(llama, tmp_path, "mxfp4")
    adapter = write_adapter(tmp_path / "adapter", pair(PREFIX + Q, 128, 128, scale=0.008))
    job = Checkpoint.open(base).lora_merge(adapter)
    with pytest.raises(RefusedError, match=r"kept \d% of the adapter's delta.* dequantize.*--allow lost-delta"):
        job.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(LazyCkptWarning, match="Allowed: lost-delta"):
        report = job.save(tmp_path / "out", allow="lost-delta")
    assert report.measurements[0]["delta_survived"] < 0.1 and "delta survived" in str(report)


def test_a_format_that_is_only_read_points_to_dequantize(tmp_path):
    tensors = {"a.weight": torch.ones(4, 4).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.25)}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors | {"b.weight": weights(4, 4)}))
    with pytest.raises(RefusedError, match=r"a\.weight .* only reads\. Call dequantize"):
        base.lora_merge(write_adapter(tmp_path / "first", pair("a", 4, 4)), rounding="nearest")
    merged = computed(
        base.lora_merge(write_adapter(tmp_path / "second", factors := pair("b", 4, 4)), rounding="nearest")
    )
    assert_same_bits(merged, tensors | {"b.weight": plus(weights(4, 4), factors, 2)})


def test_an_untied_head_stays_out_of_the_quantization_config(tiny, tmp_path):
    base = quantized(tiny("tied"), tmp_path, "fp8")
    train(load_model(tiny("tied")), tmp_path / "adapter", target_modules=["lm_head"])
    Checkpoint.open(base).lora_merge(tmp_path / "adapter").save(tmp_path / "out")
    assert_same_bits(load_model(tmp_path / "out").lm_head.weight.data, read_tensors(tmp_path / "out")["lm_head.weight"])


def test_the_qlora_route_adds_to_the_weights_that_training_saw(llama, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    factors, weight = pair(PREFIX + Q, 128, 128), read_tensors(llama)[f"{Q}.weight"]
    merged = (
        Checkpoint.open(llama)
        .fake_quantize("nf4")
        .lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest")
    )
    seen = dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    assert not torch.equal(seen, weight)
    assert_same_bits(merged[f"{Q}.weight"].torch(), plus(seen, factors, 2))


@pytest.mark.parametrize("steps", [["--dequantize", "--lora", "--quantize fp8"], ["--lora"]], ids=["chain", "in place"])
def test_one_pass_reads_the_base_once_and_equals_separate_runs(llama, tmp_path, reads, steps):
    base = quantized(llama, tmp_path, "fp8-block")
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(read_tensors(llama)))
    flags = [["--lora", str(adapter)] if step == "--lora" else step.split() for step in steps]
    before = set(tmp_path.iterdir())
    assert main(["convert", str(base), str(tmp_path / "fused"), *(flag for step in flags for flag in step)]) == 0
    assert reads[str(base / "model.safetensors")] == size(read_tensors(base))
    assert set(tmp_path.iterdir()) - before == {tmp_path / "fused"}
    for number, step in enumerate(flags):
        source, base = base, tmp_path / f"step{number}"
        assert main(["convert", str(source), str(base), *step]) == 0
    assert_same_bits(read_tensors(tmp_path / "fused"), read_tensors(base))
    assert read_config(tmp_path / "fused") == read_config(base)


@pytest.mark.parametrize(("module", "rows"), [("attn.c_proj", 64), ("attn.c_attn", 192)])
def test_conv1d_in_nf4_merges_and_reports_what_survived(tmp_path, module, rows):
    name = f"transformer.h.0.{module}"
    dense = write_checkpoint(tmp_path / "dense", {f"{name}.weight": weights(64, rows)}, {"model_type": "gpt2"})
    base = Checkpoint.open(quantized(dense, tmp_path, "nf4"))
    adapter = write_adapter(tmp_path / "adapter", factors := pair(PREFIX + name, rows, 64), fan_in_fan_out=True)
    report = base.lora_merge(adapter, rounding="nearest").save(tmp_path / "out")
    wanted = base.dequantize().lora_merge(adapter, rounding="nearest")
    assert_same_bits(
        wanted[f"{name}.weight"].torch(), plus(base.dequantize()[f"{name}.weight"].torch().T, factors, 2).T
    )
    assert_same_bits(read_tensors(tmp_path / "out"), computed(wanted.quantize("nf4")))
    assert report.measurements[0]["delta_survived"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("options", [{"asymmetric": True}, {"group_size": -1}], ids=str)
def test_int4_with_zero_points_or_row_scales_returns_to_its_format(llama, tmp_path, options):
    base = Checkpoint.open(quantized(llama, tmp_path, "int4", **options))
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(read_tensors(llama)))
    expected = base.dequantize().lora_merge(adapter, rounding="nearest").quantize("int4", **options)
    assert_same_bits(computed(base.lora_merge(adapter, rounding="nearest")), computed(expected))


@pytest.mark.parametrize("kind", ["gptq", "awq", "bitsandbytes int8", "bitsandbytes fp4", "modelopt nvfp4"])
def test_each_format_that_is_only_read_points_to_dequantize(tmp_path, kind):
    from tests.formats import bitsandbytes_files as bnb
    from tests.formats import gptq_files as packed
    from tests.formats.integer_cases import opened
    from tests.formats.unreadable import MODELOPT

    tensors, entry = {
        "gptq": lambda: packed.gptq()[:2],
        "awq": lambda: packed.awq()[:2],
        "bitsandbytes int8": lambda: (bnb.eight_bit(weights(8, 64)), None),
        "bitsandbytes fp4": lambda: (bnb.serialized(weights(8, 64), "fp4"), None),
        "modelopt nvfp4": lambda: ({f"a.{key}": part for key, part in MODELOPT.items()}, {"quant_method": "modelopt"}),
    }[kind]()
    base = opened(tmp_path / "base", tensors, {"quantization_config": entry})
    adapter = write_adapter(tmp_path / "adapter", pair("a", *base.dequantize()["a.weight"].shape))
    with pytest.raises(RefusedError, match="Call dequantize"):
        base.lora_merge(adapter)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_fused_expert_adapter_merges_into_quantized_single_experts(tmp_path, format):
    stacks = {f"{STACK}.gate_up_proj": weights(3, 64, 64), f"{STACK}.down_proj": weights(3, 64, 32)}
    dense = write_checkpoint(tmp_path / "dense", stacks, {"model_type": "qwen3_moe"})
    base = Checkpoint.open(dense).quantize(format, target="vllm")
    factors = pair(f"{PREFIX}{STACK}.base_layer", 64, 64, rank=6) | pair(PREFIX + STACK, 64, 32, rank=6, seed=1)
    adapter = write_adapter(
        tmp_path / "a", factors, target_parameters=["gate_up_proj", "down_proj"], peft_version="0.19.1"
    )
    report = base.lora_merge(adapter, rounding="nearest").save(tmp_path / "out")
    assert_same_bits(
        read_tensors(tmp_path / "out"),
        computed(base.dequantize().lora_merge(adapter, rounding="nearest").quantize(format, target="vllm")),
    )
    assert report.measurements[-1]["delta_survived"] == pytest.approx(1, abs=0.05)

"""Several `quantize` calls on one checkpoint, and variants that must be refused."""

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.formats.fp4_cases import assert_loads_as_decoded
from tests.formats.unreadable import E4M3, MODELOPT, zeros
from tests.support import (
    STORED_FORMATS,
    assert_same_bits,
    computed,
    load_model,
    read_tensors,
    weights,
    write_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

RECIPE = {
    "fp8": "self_attn",
    "int8": "layers.0.mlp.down_proj",
    "int4": "layers.1.mlp.down_proj",
    "nvfp4": ["layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"],
    "mxfp4": ["layers.1.mlp.gate_proj", "layers.1.mlp.up_proj"],
}


def test_five_formats_in_one_checkpoint_load_as_decoded(tmp_path, llama):
    mixed = faked = Checkpoint.open(llama)
    for format, include in RECIPE.items():
        mixed.quantize(format, include=include).save(tmp_path / format)
        mixed, faked = Checkpoint.open(tmp_path / format), faked.fake_quantize(format, include=include)
    config = mixed.config["quantization_config"]
    assert (config["format"], len(config["config_groups"])) == ("mixed-precision", 5)
    assert sorted(config["ignore"]) == ["lm_head", "model.embed_tokens"]
    assert_same_bits(computed(mixed.dequantize()), computed(faked))
    assert_loads_as_decoded(mixed, tmp_path)


def test_compressed_tensors_own_decoder_reads_a_mixed_checkpoint(tmp_path, llama):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer

    mixed = Checkpoint.open(llama).quantize("int4", exclude="down_proj").quantize("nvfp4", include="down_proj")
    with pytest.warns(LazyCkptWarning, match=r"dequantize=True"):
        mixed.save(tmp_path / "out")
    expected = CompressedTensorsDequantizer(tmp_path / "out").process(read_tensors(tmp_path / "out"))
    assert_same_bits(computed(mixed.dequantize()), expected)


def test_the_warning_about_decoding_a_mixed_checkpoint_on_loading_is_true(tmp_path, llama):
    from transformers import CompressedTensorsConfig

    Checkpoint.open(llama).quantize("fp8", include="self_attn").quantize("mxfp4", include="mlp").save(tmp_path / "out")
    with pytest.raises(RuntimeError):
        load_model(tmp_path / "out", quantization_config=CompressedTensorsConfig(dequantize=True))


def test_a_weight_can_change_format_inside_another_tools_checkpoint(tmp_path, llama, llmcompressor):
    theirs = Checkpoint.open(llmcompressor(llama, "MXFP4A16"))
    assert_loads_as_decoded(theirs.dequantize(include="o_proj").quantize("int8", include="o_proj"), tmp_path)


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "fp8-grok", "mxfp4", "nvfp4", "nf4", "int4"])
def test_two_halves_in_one_format_equal_the_whole(llama, format):
    source = Checkpoint.open(llama)
    halves, whole = source.quantize(format, include="mlp").quantize(format, exclude="mlp"), source.quantize(format)
    assert halves.config == whole.config
    assert_same_bits(computed(halves), computed(whole))


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [
        ("fp8", "nf4", {}),
        ("nf4", "int4", {}),
        ("fp8-block", "fp8", {}),
        ("fp8-block", "fp8-block", {"block_size": 64}),
        ("fp8-block", "fp8-grok", {}),
        ("fp8-grok", "mxfp4", {}),
        ("nf4", "nf4", {"double_quant": True}),
    ],
)
def test_what_one_config_cannot_describe_is_refused(llama, first, second, options):
    with pytest.raises(RefusedError, match=f"one config cannot describe that beside {second}"):
        Checkpoint.open(llama).quantize(first, include="mlp").quantize(second, include="self_attn", **options)


def test_overlapping_calls_are_refused(llama):
    with pytest.raises(RefusedError, match=r"already quantized \(mxfp4: .*down_proj.*dequantize"):
        Checkpoint.open(llama).quantize("mxfp4", include="mlp").quantize("fp8", include=["self_attn", "down_proj"])


def test_joined_weights_cannot_get_separate_global_scales_and_unlike_formats_are_warned_of(llama):
    first = Checkpoint.open(llama).quantize("nvfp4", include="gate_proj")
    with pytest.raises(RefusedError, match="share one nvfp4 scale"):
        first.quantize("nvfp4", include="up_proj")
    assert "into one matrix" in " ".join(first.quantize("fp8", include="up_proj").explain().warnings)


PACKED = {"weight_packed": zeros(8, 16), "weight_scale": zeros(8, 1)}
VARIANTS = {
    "mxfp6-pack-quantized": ({"weight_packed": zeros(8, 24), "weight_scale": zeros(8, 1)}, "format"),
    "lut-b": ({"weight_packed": zeros(8, 16), "weight_codebook": weights(8, 8)}, "format"),
    "nvfp4-pack-quantized": ({"weight_packed": zeros(8, 16), "weight_scale": zeros(8, 2, dtype=E4M3)}, "format"),
    "asymmetric": ({**PACKED, "weight_zero_point": zeros(8, 1)}, "format"),
    "NVFP4_AWQ": ({**MODELOPT, "pre_quant_scale": weights(32)}, "quant_algo"),
    "W4A8_AWQ": ({**MODELOPT, "weight_scale": torch.ones(8, 2)}, "quant_algo"),
    "W4A8_NVFP4_FP8": ({**MODELOPT, "weight_scale": zeros(8, 1, dtype=E4M3)}, "quant_algo"),
    "quark": ({"weight": zeros(8, 16), "weight_scale": zeros(8, 1)}, "quant_method"),
    "aqlm": ({"codes": zeros(8, 4, 1, dtype=torch.int16), "codebooks": weights(1, 16, 1, 8)}, "quant_method"),
    "hqq": ({"W_q": zeros(8, 16), "scale": weights(8, 1)}, "quant_method"),
    "quanto": ({"weight._data": zeros(8, 32, dtype=torch.int8), "weight._scale": weights(8, 1)}, "quant_method"),
    "mlx": ({"weight": zeros(8, 4, dtype=torch.int32), "scales": weights(8, 1)}, "quant_method"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_unknown_variant_is_refused_by_name_with_or_without_a_config(tmp_path, variant):
    parts, key = VARIANTS[variant]
    tensors = {f"layers.0.up_proj.{suffix}": tensor for suffix, tensor in parts.items()}
    tensors["layers.0.down_proj.weight"] = weights(8, 32)
    named = Checkpoint.open(write_checkpoint(tmp_path / "named", tensors, {"quantization_config": {key: variant}}))
    bare = Checkpoint.open(write_checkpoint(tmp_path / "bare", tensors))
    for source, message in ((named, f"{key} '{variant}'"), (bare, "up_proj")):
        for step in (source.dequantize, lambda source=source: source.quantize("fp8")):
            with pytest.raises(RefusedError, match=message):
                step()


@pytest.mark.parametrize("scales", [None, zeros(2, 8, 3), zeros(2, 8), weights(2, 8, 2)])
def test_packed_experts_without_fitting_scales_are_refused(tmp_path, scales):
    tensors = {"experts.down_proj_blocks": zeros(2, 8, 2, 16)}
    tensors |= {} if scales is None else {"experts.down_proj_scales": scales}
    with pytest.raises(RefusedError, match=r"experts\.down_proj"):
        Checkpoint.open(write_checkpoint(tmp_path, tensors)).dequantize()


@pytest.mark.parametrize(
    ("format", "options"),
    [*((name, {}) for name in STORED_FORMATS), ("nf4", {"double_quant": True}), ("int4", {"asymmetric": True})],
    ids=str,
)
def test_a_zero_block_has_finite_scales_and_comes_back_zero(tmp_path, format, options):
    weight = weights(256, 256)
    weight[128:, 128:] = 0
    tensors = {"a.weight": weight, "zero.weight": torch.zeros(128, 128).bfloat16()}
    packed = Checkpoint.open(write_checkpoint(tmp_path, tensors)).quantize(format, **options)
    assert all(tensor.float().isfinite().all() for tensor in computed(packed).values())
    found = computed(packed.dequantize())
    assert not found["zero.weight"].any() and not found["a.weight"][128:, 128:].any()

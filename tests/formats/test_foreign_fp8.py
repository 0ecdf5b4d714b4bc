"""Mistral's and ComfyUI's FP8, and FP8 whose scale has a name that nobody here knows."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError
from tests.formats.fp8_scales import scales, spread
from tests.steps.lora.by_hand import PREFIX, pair, write_adapter
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint

WQ = "layers.0.attention.wq"
WK = "layers.0.attention.wk"
E4M3 = {"format": "float8_e4m3fn"}
MISTRAL_ENTRY = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
HEADER_KEY = "_quantization_metadata"


def codes(seed=0, dtype=torch.float8_e4m3fn):
    return weights(192, 256, seed=seed, dtype=torch.float32, scale=100).clamp(-448, 448).to(dtype)


def write_mistral(folder, scale, entry=MISTRAL_ENTRY):
    tensors = {"norm.weight": weights(256), "layers.0.attention.kv_fake_quantizer.qscale_act": torch.ones(1)}
    for seed, module in enumerate((WQ, WK)):
        tensors[f"{module}.weight"] = codes(seed)
        tensors[f"{module}.qscale_weight"] = scale.clone()
        tensors[f"{module}.qscale_act"] = torch.ones(1)
    folder.mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps({"dim": 256, "quantization": entry}))
    return folder


def descriptor(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def write_comfy(path, style, settings=E4M3, dtype=torch.float8_e4m3fn):
    """Two scaled layers, described in one of ComfyUI's three ways. The header leaves the model's prefix out."""
    tensors = {"model.norm.weight": weights(256), "model.plain.weight": codes(2, dtype)}
    metadata = {"author": "kept"}
    for seed, module in enumerate((WQ, WK)):
        tensors[f"model.{module}.weight"] = codes(seed, dtype)
        weight_scale, input_scale = ("scale_weight", "scale_input")
        if style != "marker":
            weight_scale, input_scale = ("weight_scale", "input_scale")
        tensors[f"model.{module}.{weight_scale}"] = torch.tensor(0.003)
        tensors[f"model.{module}.{input_scale}"] = torch.tensor(1.0)
        if style == "descriptor":
            tensors[f"model.{module}.comfy_quant"] = descriptor(settings)
    if style == "marker":
        tensors["model.scaled_fp8"] = torch.zeros(2).to(dtype)
    if style == "header":
        metadata[HEADER_KEY] = json.dumps({"format_version": "1.0", "layers": {WQ: settings, WK: settings}})
    save_file(tensors, path, metadata)
    return path


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize(
    ("grid", "block", "more"),
    [
        ((), (192, 256), {}),
        ((1,), (192, 256), {}),
        ((2, 2), (128, 128), {}),
        ((2, 2), (96, 128), {"qscheme_weight": "BLOCK", "block_size_out": 96, "block_size_in": 128}),
    ],
)
def test_mistral_decodes_to_codes_times_scale_and_leaves_no_description(tmp_path, grid, block, more):
    scale = scales(*grid, dtype=torch.bfloat16)
    source = Checkpoint.open(write_mistral(tmp_path / "in", scale, MISTRAL_ENTRY | more))
    source.dequantize("float32").save(tmp_path / "out")
    factors = spread(torch.atleast_2d(scale).float(), block, (192, 256))
    expected = {f"{module}.weight": codes(seed).float() * factors for seed, module in enumerate((WQ, WK))}
    assert_same_bits(read_tensors(tmp_path / "out"), expected | {"norm.weight": weights(256).float()})
    assert json.loads((tmp_path / "out" / "params.json").read_text()) == {"dim": 256}
    assert Checkpoint.open(tmp_path / "out").verify(source, max_error=0).ok


def test_mistral_stays_quantized_and_described_under_other_steps(tmp_path):
    folder = write_mistral(tmp_path / "in", torch.tensor(2.0**-12))
    source = Checkpoint.open(folder)
    stored = read_tensors(folder)
    kept = source.cast("float16").drop(WK)
    assert kept.config == source.config
    assert not [name for name in kept if name.startswith(WK)]
    for name in (f"{WQ}.weight", f"{WQ}.qscale_weight"):
        assert_same_bits(kept[name].torch(), stored[name])
    with pytest.raises(RefusedError, match=r"params\.json cannot say.*Dequantize all"):
        source.dequantize(include=WQ)


def test_mistral_without_its_scales_is_not_cast(tmp_path):
    save_file({f"{WQ}.weight": codes()}, tmp_path / "consolidated.safetensors")
    (tmp_path / "params.json").write_text(json.dumps({"quantization": MISTRAL_ENTRY}))
    with pytest.raises(RefusedError, match="No scale was found"):
        Checkpoint.open(tmp_path).cast("bfloat16")


def test_decoding_mends_the_config_of_the_weights_that_were_not_opened(tmp_path):
    tensors = {"a.weight": codes(), "a.weight_scale_inv": torch.tensor(0.01)}
    folder = write_checkpoint(tmp_path / "in", tensors, {"quantization_config": {"quant_method": "fp8"}})
    params = json.dumps({"dim": 256, "quantization": MISTRAL_ENTRY})
    (folder / "params.json").write_text(params)
    Checkpoint.open(folder).save(tmp_path / "copy")
    assert (tmp_path / "copy" / "params.json").read_text() == params
    Checkpoint.open(folder).dequantize().save(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "params.json").read_text()) == {"dim": 256}
    assert "quantization_config" not in read_config(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("style", ["marker", "descriptor", "header"])
def test_comfy_decodes_to_codes_times_scale_and_leaves_no_description(tmp_path, style, dtype):
    settings = {"format": str(dtype).removeprefix("torch.")}
    source = Checkpoint.open(write_comfy(tmp_path / "in.safetensors", style, settings, dtype))
    out = tmp_path / "out.safetensors"
    source.dequantize("float32").save(out)
    expected = {"model.norm.weight": weights(256).float(), "model.plain.weight": codes(2, dtype).float()}
    for seed, module in enumerate((WQ, WK)):
        expected[f"model.{module}.weight"] = codes(seed, dtype).float() * torch.tensor(0.003)
    assert_same_bits(read_tensors(out), expected)
    assert header_of(out)["author"] == "kept" and HEADER_KEY not in header_of(out)
    assert Checkpoint.open(out).verify(source, max_error=0).ok


@pytest.mark.parametrize("style", ["marker", "descriptor", "header"])
def test_comfy_describes_just_the_layers_that_are_still_quantized(tmp_path, style):
    source = Checkpoint.open(write_comfy(tmp_path / "in.safetensors", style))
    out = tmp_path / "out.safetensors"
    source.dequantize(include=WK).rename({f"model.{WQ}": "model.query"}).save(out)
    found = read_tensors(out)
    assert [name for name in found if WK in name or WQ in name] == [f"model.{WK}.weight"]
    assert ("model.scaled_fp8" in found) == (style == "marker")
    assert ("model.query.comfy_quant" in found) == (style == "descriptor")
    if style == "header":
        assert json.loads(header_of(out)[HEADER_KEY]) == {"format_version": "1.0", "layers": {"query": E4M3}}
    decoded = Checkpoint.open(out).dequantize()["model.query.weight"].torch()
    assert_same_bits(decoded, source.dequantize()[f"model.{WQ}.weight"].torch())


def test_a_cast_leaves_comfys_marker_and_codes_alone(tmp_path):
    path = write_comfy(tmp_path / "in.safetensors", "marker")
    expected = read_tensors(path)
    for name in ("model.norm.weight", "model.plain.weight"):
        expected[name] = expected[name].float()
    assert_same_bits(computed(Checkpoint.open(path).cast("float32")), expected)


@pytest.mark.parametrize("style", ["descriptor", "header"])
@pytest.mark.parametrize("settings", [{"format": "mxfp8"}, E4M3 | {"convrot": True}])
def test_comfys_other_formats_are_copied_but_not_decoded(tmp_path, style, settings):
    path = write_comfy(tmp_path / "in.safetensors", style, settings)
    Checkpoint.open(path).save(tmp_path / "out.safetensors")
    assert_same_bits(read_tensors(tmp_path / "out.safetensors"), read_tensors(path))
    with pytest.raises(RefusedError, match="ComfyUI's format"):
        Checkpoint.open(path).dequantize()


@pytest.mark.parametrize(
    "companion",
    ["a.alpha", "a.w_factor", "a.weight.factor", "a.weight_mult", "a_scaling", "a.quantizer.amax", "scales.a"],
)
@pytest.mark.parametrize(
    "step",
    [
        lambda source: source.cast("bfloat16"),
        lambda source: source.dequantize(),
        lambda source: source.quantize("nf4"),
        lambda source: source.fake_quantize("nf4"),
        lambda source: source.map(torch.clone, include="a.weight"),
        lambda source: source.verify(source),
    ],
)
def test_fp8_with_an_unclaimed_companion_never_passes_for_dense(tmp_path, companion, step):
    source = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": codes(), companion: torch.tensor(0.01)}))
    with pytest.raises(RefusedError, match=companion) as refusal:
        step(source)
    assert "--cast" not in str(refusal.value)


def test_the_remedies_for_an_unclaimed_companion_work(tmp_path):
    tensors = {"a.weight": codes(), "a.alpha": torch.tensor(0.5), "a.bias": weights(192)}
    source = Checkpoint.open(write_checkpoint(tmp_path, tensors))
    scaled = source.rename({"a.alpha": "a.weight_scale"}).dequantize("float32")
    assert_same_bits(scaled["a.weight"].torch(), codes().float() / 2)
    assert_same_bits(source.drop("a.alpha").cast("float32")["a.weight"].torch(), codes().float())


def test_a_scaled_weight_with_an_unknown_offset_is_not_decoded(tmp_path):
    tensors = {"a.weight": codes(), "a.weight_scale": torch.tensor(0.5), "a.weight_offset": torch.tensor(1.0)}
    with pytest.raises(RefusedError, match=r"a\.weight_offset"):
        Checkpoint.open(write_checkpoint(tmp_path, tensors)).dequantize()


def test_an_adapter_is_not_merged_into_codes_with_an_unclaimed_companion(tmp_path):
    base = write_checkpoint(tmp_path / "in", {"a.weight": codes(), "a.alpha": torch.tensor(0.5)})
    with pytest.raises(RefusedError, match=r"a\.alpha"):
        Checkpoint.open(base).lora_merge(write_adapter(tmp_path / "adapter", pair(f"{PREFIX}a", 192, 256)))

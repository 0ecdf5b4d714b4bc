"""MLX's affine format against `mx.quantize`, and whole models and adapters against mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm import utils as mlx_lm
from safetensors import safe_open

from lazyckpt import Checkpoint, HazardError, RefusedError
from lazyckpt.cli import main
from tests.formats.mlx_models.running import train_adapter
from tests.inference.support import saved
from tests.kernels.cases import BF16, F16, F32, awkward
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    read_config,
    read_tensors,
    weights,
    write_checkpoint,
)
from tools.transformers_loading import load
from tools.transformers_models import tiny_model

NAME = "model.layers.0.mlp.down_proj.weight"
IDS = [[5, 81, 17, 40, 9, 66, 23, 51, 38, 12]]
_TYPES = {torch.bfloat16: mx.bfloat16, torch.float16: mx.float16, torch.float32: mx.float32}


def to_mlx(tensor):
    return mx.array(tensor.float().numpy()).astype(_TYPES[tensor.dtype])


def to_torch(array, dtype=torch.float32):
    if array.dtype == mx.uint32:
        return torch.from_numpy(np.array(array))
    return torch.from_numpy(np.array(array.astype(mx.float32))).to(dtype)


def mlx_logits(model):
    return to_torch(model(mx.array(IDS)))


def transformers_logits(folder):
    model, misfits = load(folder)
    assert not misfits
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits


def assert_same_logits(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def write_tiny(model_type, folder, **changes):
    """In float32, with norms that are not all ones, and a rotation that is nobody's default."""
    model = tiny_model(model_type, torch.float32)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += weights(*parameter.shape, dtype=torch.float32, scale=0.2)
    if model_type == "gemma3_text":
        model.config.layer_types = ["sliding_attention", "full_attention"] * 2
    model.config.max_position_embeddings = 4096  # No more than the usual sliding windows span.
    rope = model.config.rope_parameters
    for number, section in enumerate([rope] if "rope_theta" in rope else rope.values()):
        section["rope_theta"] = 300.0 + 500 * number * (model_type == "gemma3_text")
        section |= changes
    model.save_pretrained(folder)
    return folder


@settings(max_examples=40)
@given(
    bits=st.sampled_from([2, 3, 4, 5, 6, 8]),
    group=st.sampled_from([32, 64, 128]),
    dtype=st.sampled_from([(BF16, torch.bfloat16), (F16, torch.float16), (F32, torch.float32)]),
    rows=st.integers(5, 30),
)
def test_the_bits_are_those_of_mlx(tmp_path_factory, bits, group, dtype, rows):
    carrier, dtype = dtype
    weight = torch.from_numpy(awkward((rows, 256), carrier, group)).view(dtype).clamp(-3e4, 3e4)
    folder = write_checkpoint(tmp_path_factory.mktemp("mlx"), {NAME: weight}, {"model_type": "llama"})
    quantized = Checkpoint.open(folder).quantize("mlx", bits=bits, group_size=group)
    parts = mx.quantize(to_mlx(weight), group_size=group, bits=bits)
    names = NAME, NAME.replace("weight", "scales"), NAME.replace("weight", "biases")
    assert_same_bits(
        computed(quantized), {name: to_torch(part, dtype) for name, part in zip(names, parts, strict=True)}
    )
    decoded = to_torch(mx.dequantize(*parts, group_size=group, bits=bits), dtype)
    assert quantized.dequantize(dtype)[NAME].torch().equal(decoded)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen2_moe", "deepseek_v3"])
def test_mlx_lm_gives_the_logits_of_the_decoded_weights(tmp_path, model_type):
    source = write_tiny(model_type, tmp_path / "source")
    quantized = Checkpoint.open(saved(Checkpoint.open(source).quantize("mlx", group_size=32), tmp_path / "mlx"))
    expected = transformers_logits(saved(quantized.dequantize(), tmp_path / "decoded"))
    assert_same_logits(mlx_logits(mlx_lm.load_model(tmp_path / "mlx")[0]), expected)
    if model_type != "deepseek_v3":  # Its latent keys are grouped along the other axis.
        rounded = saved(Checkpoint.open(source).fake_quantize("mlx", group_size=32), tmp_path / "fake")
        assert_same_logits(expected, transformers_logits(rounded))
    assert quantized.verify(source).failures == {}
    assert quantized.check().loaders == {"mlx-lm": "loads"}
    assert quantized.explain().total_bytes < Checkpoint.open(source).explain().total_bytes / 4


@pytest.mark.parametrize(
    ("model_type", "changes", "ignored"),
    [
        ("qwen3_moe", {"rope_parameters.rope_type": "linear", "rope_parameters.factor": 4.0}, "rope_parameters"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] + ["full_attention"] * 3}, "layer_types"),
    ],
)
def test_a_setting_that_mlx_lm_ignores_is_refused(tmp_path, model_type, changes, ignored):
    source = Checkpoint.open(write_tiny(model_type, tmp_path / "source")).with_config(changes)
    quantized = source.quantize("mlx", group_size=32)
    with pytest.raises(HazardError, match=f"mlx-lm is not known to follow {ignored}"):
        quantized.save(tmp_path / "mlx")
    found = mlx_logits(mlx_lm.load_model(saved(quantized, tmp_path / "mlx", allow="misread"))[0])
    assert (found - transformers_logits(saved(quantized.dequantize(), tmp_path / "decoded"))).abs().max() > 0.01


def test_a_setting_that_an_mlx_config_has_twice_does_not_silently_change_in_one_place(tmp_path):
    quantized = Checkpoint.open(write_tiny("llama", tmp_path / "source")).quantize("mlx")
    folder = saved(quantized, tmp_path / "mlx")
    config = read_config(folder)
    config["rope_parameters"]["rope_theta"] = 123.0
    (folder / "config.json").write_text(json.dumps(config))
    assert "not known to follow rope_parameters" in str(Checkpoint.open(folder).check())
    with pytest.raises(RefusedError, match="follows the weights"):
        quantized.with_config({"quantization_config.bits": 8})


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3"])
def test_the_stacks_of_mlx_lm_fill_a_transformers_model(tmp_path, model_type):
    source = write_tiny(model_type, tmp_path / "source")
    folder = saved(Checkpoint.open(source).quantize("mlx", group_size=32), tmp_path / "mlx")
    model, _ = load(source)
    Checkpoint.open(folder).load_into(model)
    expected, _ = load(saved(Checkpoint.open(folder).dequantize(), tmp_path / "decoded"))
    assert_same_bits(model.state_dict(), expected.state_dict())


def test_a_scaled_rotation_reaches_mlx_lm(tmp_path):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    source = write_tiny("llama", tmp_path / "source", rope_type="llama3", **scaling)
    output = saved(Checkpoint.open(source).quantize("mlx", bits=8), tmp_path / "mlx")
    expected = transformers_logits(saved(Checkpoint.open(source).fake_quantize("mlx", bits=8), tmp_path / "fake"))
    assert_same_logits(mlx_logits(mlx_lm.load_model(output)[0]), expected)


def converted_by_mlx_lm(source, folder, predicate=None):
    """From a dense folder whose config mlx-lm understands."""
    model, config = mlx_lm.load_model(source)
    model, config = mlx_lm.quantize_model(model, config, 32, 4, quant_predicate=predicate)
    mlx_lm.save_model(folder, model)
    mlx_lm.save_config(config, folder / "config.json")
    return model


def understood_by_mlx_lm(model_type, folder):
    source = write_tiny(model_type, folder.with_name("source"))
    return saved(Checkpoint.open(source).quantize("mlx", bits=8, group_size=32).dequantize(), folder)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "mixtral", "deepseek_v3"])
def test_what_mlx_lm_wrote_comes_back_with_its_logits(tmp_path, model_type):
    def mixed(path, _):
        return {"group_size": 32, "bits": 6} if "down_proj" in path else True

    dense = understood_by_mlx_lm(model_type, tmp_path / "dense")
    model = converted_by_mlx_lm(dense, tmp_path / "mlx", mixed)
    decoded = saved(Checkpoint.open(tmp_path / "mlx").dequantize(), tmp_path / "decoded")
    assert_same_logits(transformers_logits(decoded), mlx_logits(model))
    assert not {"quantization", "quantization_config"} & read_config(decoded).keys()
    assert safe_open(decoded / "model.safetensors", "pt").metadata() == {"format": "pt"}
    assert Checkpoint.open(tmp_path / "mlx").verify(dense).failures == {}


def test_what_mlx_lm_saved_unquantized_or_with_its_default_groups_comes_back(tmp_path):
    dense = understood_by_mlx_lm("qwen3_moe", tmp_path / "dense")
    model, config = mlx_lm.load_model(dense)
    mlx_lm.save_model(tmp_path / "stacked", model)
    mlx_lm.save_config(config, tmp_path / "stacked" / "config.json")
    unstacked = saved(Checkpoint.open(tmp_path / "stacked").dequantize(), tmp_path / "unstacked")
    assert_same_logits(transformers_logits(unstacked), transformers_logits(dense))

    model = converted_by_mlx_lm(dense, tmp_path / "mixed", lambda path, _: {"group_size": None, "bits": 6})
    decoded = saved(Checkpoint.open(tmp_path / "mixed").dequantize(), tmp_path / "decoded")
    assert_same_logits(transformers_logits(decoded), mlx_logits(model))


def test_the_command_writes_the_tensors_that_mlx_lm_does(smollm, tmp_path):
    source = saved(
        Checkpoint.open(smollm).drop(r"re:layers\.[1-9]\d*").with_config({"num_hidden_layers": 1}), tmp_path / "source"
    )
    assert main(["convert", str(source), str(tmp_path / "ours"), "--quantize", "mlx", "--group-size", "32"]) == 0
    converted_by_mlx_lm(source, tmp_path / "theirs")
    assert_same_bits(read_tensors(tmp_path / "ours"), read_tensors(tmp_path / "theirs"))
    assert read_config(tmp_path / "ours")["quantization"] == read_config(tmp_path / "theirs")["quantization"]


def test_widths_mix_in_one_config(tmp_path):
    source = Checkpoint.open(write_tiny("qwen3_moe", tmp_path / "source"))
    mixed = source.quantize("mlx", bits=3, group_size=32, include="switch_mlp").quantize(
        "mlx", bits=8, include="self_attn"
    )
    expected = transformers_logits(saved(mixed.dequantize(), tmp_path / "decoded"))
    assert_same_logits(mlx_logits(mlx_lm.load_model(saved(mixed, tmp_path / "mlx"))[0]), expected)
    assert mixed.check(target="transformers").loaders["transformers"] == "fails"
    with pytest.raises(RefusedError, match="one config cannot describe"):
        mixed.quantize("fp8", include="lm_head")


@pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")
@pytest.mark.parametrize(
    ("model_type", "kind", "keys"),
    [
        ("llama", "lora", ["self_attn.q_proj", "mlp.up_proj", "model.embed_tokens", "lm_head"]),
        ("qwen3", "dora", None),
        ("qwen3_moe", "lora", None),
        ("mixtral", "lora", None),
    ],
)
def test_an_adapter_of_mlx_lm_merges(tmp_path, model_type, kind, keys):
    base = understood_by_mlx_lm(model_type, tmp_path / "base")
    tuned = train_adapter(base, tmp_path / "adapter", kind, keys)
    Checkpoint.open(base).lora_merge(tmp_path / "adapter").save(tmp_path / "merged")
    assert_same_logits(transformers_logits(tmp_path / "merged"), mlx_logits(tuned))
    assert (mlx_logits(tuned) - transformers_logits(base)).abs().max() > 0.05


def test_an_adapter_merges_into_the_quantized_base_that_it_was_trained_on(tmp_path):
    source = Checkpoint.open(write_tiny("llama", tmp_path / "source"))
    base = saved(source.quantize("mlx", bits=8), tmp_path / "base")
    tuned = mlx_logits(train_adapter(base, tmp_path / "adapter", "lora"))
    merged = saved(Checkpoint.open(base).lora_merge(tmp_path / "adapter"), tmp_path / "merged")
    error = mlx_logits(mlx_lm.load_model(merged)[0]) - tuned
    assert error.norm() < 0.1 * (mlx_logits(mlx_lm.load_model(base)[0]) - tuned).norm()


def test_stacked_experts_of_an_mlx_base_must_be_decoded_before_a_merge(tmp_path):
    base = saved(
        Checkpoint.open(write_tiny("qwen3_moe", tmp_path / "source")).quantize("mlx", group_size=32), tmp_path / "base"
    )
    tuned = train_adapter(base, tmp_path / "adapter", "lora")
    with pytest.raises(RefusedError, match="dequantize"):
        Checkpoint.open(base).lora_merge(tmp_path / "adapter")
    merged = saved(Checkpoint.open(base).dequantize().lora_merge(tmp_path / "adapter"), tmp_path / "merged")
    assert_same_logits(transformers_logits(merged), mlx_logits(tuned))


def test_a_tied_head_and_multi_token_layers_are_dropped_and_reported(tmp_path):
    tensors, config = llama_tensors(layers=3)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    config |= {"tie_word_embeddings": True, "num_hidden_layers": 2, "num_nextn_predict_layers": 1, "rms_norm_eps": 1e-6}
    quantized = Checkpoint.open(write_checkpoint(tmp_path / "model", tensors, config)).quantize("mlx")
    dropped = {name for name, fate in quantized.explain().tensors.items() if fate.startswith("dropped")}
    assert dropped == {name for name in tensors if name.startswith(("lm_head", "model.layers.2."))}
    assert mlx_logits(mlx_lm.load_model(saved(quantized, tmp_path / "mlx"))[0]).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"bits": 7}, "bits: MLX takes one of 2, 3, 4, 5, 6, 8"),
        ({}, {"group_size": 16}, "group_size: MLX takes one of"),
        ({}, {"target": "vllm"}, "The target is vLLM, and it fails"),
        ({}, {"mode": "mxfp4", "calibration": "builtin"}, "has no method search"),
        ({"model_type": "zamba2"}, {}, "type is zamba2, so lazyckpt cannot write it for mlx-lm"),
        ({"model_type": "gemma"}, {}, "ties the head of every"),
    ],
)
def test_what_mlx_lm_would_misread_is_refused(tmp_path, changes, options, message):
    tensors, config = llama_tensors()
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(write_checkpoint(tmp_path, tensors, config | changes)).quantize("mlx", **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp6"}}, "mode 'mxfp6'"),
        ({"quantization": {"group_size": 32, "bits": 4}}, r"scales: expected .* of shape \[96, 4\]"),
        ({"quantization": {"group_size": 64, "bits": 3}}, "no whole groups"),
        ({"model_type": "zamba2"}, "which of its weights mlx-lm has changed"),
    ],
)
def test_an_mlx_folder_that_cannot_be_decoded_rightly_is_refused(llama, tmp_path, changes, message):
    folder = saved(Checkpoint.open(llama).quantize("mlx"), tmp_path / "mlx")
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(folder).dequantize()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, value):
    weight = weights(4, 64)
    weight[1, 9] = value
    source = Checkpoint.open(write_checkpoint(tmp_path / "model", {NAME: weight}, {"model_type": "llama"}))
    with pytest.raises(RefusedError, match="NaN or infinity"):
        source.quantize("mlx").save(tmp_path / "out", allow="config-mismatch")

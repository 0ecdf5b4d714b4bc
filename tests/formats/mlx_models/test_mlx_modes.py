"""MLX's float modes against `mx.quantize` and mlx-lm, and other programs' MXFP8."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from tests.formats.mlx_models.running import loaded_logits, logits_in, write_tiny
from tests.formats.mlx_models.tiny import SETTINGS
from tests.inference.support import saved
from tests.settings_judge import difference
from tests.support import computed, read_config, weights, write_checkpoint

MODES = ["mxfp4", "nvfp4", "mxfp8"]
NAME = "model.layers.0.mlp.down_proj.weight"
TYPES = {torch.bfloat16: mx.bfloat16, torch.float16: mx.float16, torch.float32: mx.float32}


def hard_weight(dtype):
    """Rows of every magnitude, with values on and between the codes, and zeros of both signs."""
    generator = torch.Generator().manual_seed(0)
    smooth = torch.randn(96, 256, generator=generator)
    on_ties = torch.randint(-48, 49, (96, 256), generator=generator) / 8
    sizes = 2.0 ** torch.arange(-34, 14).repeat(4)[:, None]
    weight = (torch.cat([smooth, on_ties]) * sizes).to(dtype)
    weight[0, :32], weight[1, :32] = 0.0, -0.0
    return weight


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_the_bytes_are_those_of_mlx(tmp_path, mode, dtype):
    weight = hard_weight(dtype)
    quantized = Checkpoint.open(write_checkpoint(tmp_path, {NAME: weight}, {"model_type": "llama"})).quantize(
        "mlx", mode=mode
    )
    codes, scales = mx.quantize(mx.array(weight.float().numpy()).astype(TYPES[dtype]), mode=mode)
    ours = computed(quantized)
    np.testing.assert_array_equal(ours[NAME.replace("weight", "scales")].numpy(), np.array(scales))
    np.testing.assert_array_equal(ours[NAME].view(torch.uint8).numpy(), np.array(codes.view(mx.uint8)))
    decoded = mx.dequantize(codes, scales, mode=mode, dtype=mx.float32)
    np.testing.assert_array_equal(quantized.dequantize("float32")[NAME].numpy(), np.array(decoded))


@pytest.mark.parametrize("mode", MODES)
def test_a_folder_runs_in_mlx_lm_and_comes_back(tmp_path, mode):
    write_tiny(SETTINGS["deepseek_v3"], tmp_path / "source")
    assert main(["convert", str(tmp_path / "source"), str(tmp_path / "mlx"), "--quantize", "mlx", "--mode", mode]) == 0
    assert read_config(tmp_path / "mlx")["quantization"]["mode"] == mode
    quantized = Checkpoint.open(tmp_path / "mlx")
    decoded = loaded_logits(saved(quantized.dequantize(), tmp_path / "decoded"))
    assert difference(logits_in(mlx_lm.load_model(tmp_path / "mlx")[0]), decoded) < 1e-3
    assert quantized.verify(tmp_path / "source").failures == {}


def test_mixed_modes_and_scaled_experts_of_mlx_lm_decode(tmp_path):
    write_tiny(SETTINGS["qwen3_moe"], tmp_path / "source")
    dense = saved(Checkpoint.open(tmp_path / "source").quantize("mlx", bits=8).dequantize(), tmp_path / "dense")
    others = {"q_proj": {"mode": "mxfp8", "bits": 8, "group_size": 32}, "k_proj": False}
    others |= {"v_proj": {"bits": 6, "group_size": 64}, "o_proj": {"mode": "mxfp4", "bits": 4, "group_size": 32}}

    def converted(folder, **options):
        choose = lambda path, _: others.get(path.rpartition(".")[2], True)  # noqa: E731
        model, config = mlx_lm.quantize_model(
            *mlx_lm.load_model(dense), None, None, "nvfp4", quant_predicate=choose, **options
        )
        mlx_lm.save_model(folder, model)
        mlx_lm.save_config(config, folder / "config.json")
        return model, Checkpoint.open(folder).dequantize()

    model, decoded = converted(tmp_path / "mixed")
    assert difference(logits_in(model), loaded_logits(saved(decoded, tmp_path / "decoded"))) < 1e-3
    model, decoded = converted(tmp_path / "scaled", global_scale=True)  # MLX runs this only on a GPU.
    stack = model.layers[0].mlp.switch_mlp.up_proj
    parts = {"scales": stack.scales[2], "global_scale": stack.global_scale[2]}
    expected = np.array(mx.dequantize(stack.weight[2], **parts, mode="nvfp4", dtype=mx.float32))
    np.testing.assert_allclose(decoded["model.layers.0.mlp.experts.2.up_proj.weight"].numpy(), expected, rtol=1e-6)


def test_the_experts_of_gpt_oss_keep_their_codes(tmp_path):
    write_tiny(SETTINGS["gpt_oss"], tmp_path / "dense")
    source = Checkpoint.open(saved(Checkpoint.open(tmp_path / "dense").quantize("mxfp4"), tmp_path / "source"))
    decoded = Checkpoint.open(saved(source.quantize("mlx", bits=8), tmp_path / "mlx")).dequantize()
    for name in ("model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"):
        assert decoded[name].torch().equal(source.dequantize()[name].torch())
    found = logits_in(mlx_lm.load_model(tmp_path / "mlx")[0])
    assert difference(found, loaded_logits(saved(decoded, tmp_path / "decoded"))) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fp8"}, "mode: MLX takes one of affine, mxfp4, nvfp4, mxfp8"),
        ({"mode": "mxfp4", "bits": 8}, "bits: MLX's mode mxfp4 takes only 4"),
        ({"mode": "nvfp4", "group_size": 32}, "group_size: MLX's mode nvfp4 takes only 16"),
    ],
)
def test_sizes_that_a_mode_lacks_are_refused(llama, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(llama).quantize("mlx", **options)


@pytest.mark.parametrize("mode", MODES)
def test_a_weight_that_is_not_finite_is_refused(tmp_path, mode):
    weight = weights(4, 64)
    weight[1, 9] = torch.nan
    source = Checkpoint.open(write_checkpoint(tmp_path / "model", {NAME: weight}, {"model_type": "llama"}))
    with pytest.raises(RefusedError, match="NaN or infinity"):
        source.quantize("mlx", mode=mode).save(tmp_path / "out", allow="config-mismatch")


def by_compressed_tensors(weight):
    from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor as Compressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme("MXFP8", ["Linear"])
    groups = weight.unflatten(1, (-1, 32))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    parts = Compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
    entry = {"quant_method": "compressed-tensors", "format": "mxfp8-quantized"}
    entry["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return parts, entry, Compressor.decompress(dict(parts), scheme)["weight"]


def by_modelopt(weight):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    codes, scale = MXFP8QTensor.quantize(weight)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "MXFP8", "group_size": 32}}
    parts = {"weight": codes._quantized_data, "weight_scale": scale}
    return parts, convert_hf_quant_config_format(own), codes.dequantize(weight.dtype, scale=scale)


def as_transformers_reads_it(weight):
    """As MiniMax-M3 is published."""
    parts, _, decoded = by_modelopt(weight)
    entry = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}, entry, decoded


@pytest.mark.parametrize("columns", [32, 256])
@pytest.mark.parametrize("program", [by_compressed_tensors, by_modelopt, as_transformers_reads_it])
def test_the_mxfp8_of_other_programs_decodes(tmp_path, program, columns):
    parts, entry, expected = program(weights(48, columns) * 2.0 ** torch.arange(-24, 24, dtype=torch.bfloat16)[:, None])
    tensors = {NAME.replace("weight", leaf): tensor for leaf, tensor in parts.items()}
    source = Checkpoint.open(write_checkpoint(tmp_path, tensors, {"model_type": "llama", "quantization_config": entry}))
    assert source.dequantize("bfloat16")[NAME].torch().equal(expected)

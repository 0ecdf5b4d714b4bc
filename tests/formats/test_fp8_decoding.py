"""Each FP8 layout against its own decoder, for all 256 codes."""

import json

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from tests.formats.fp8_scales import scales, spread
from tests.steps.lora.by_hand import PAIR, write_adapter
from tests.support import assert_same_bits, computed, llama_tensors, read_config, weights, write_checkpoint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
BLOCK_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")


def all_codes(rows, columns, dtype=torch.float8_e4m3fn):
    return ((torch.arange(rows)[:, None] * 7 + torch.arange(columns)) % 256).to(torch.uint8).view(dtype)


def open_with(folder, tensors, quantization=None):
    return Checkpoint.open(write_checkpoint(folder, tensors, quantization and {"quantization_config": quantization}))


@pytest.mark.parametrize("dtype", DTYPES)
def test_grok_divides_by_its_row_scale(tmp_path, dtype):
    codes, scale = all_codes(300, 256), 1 / scales(300)
    ours = open_with(tmp_path, {"a.weight": codes, "a.weight.scale": scale}).dequantize(dtype)
    assert_same_bits(computed(ours), {"a.weight": (codes.float() / scale[:, None]).to(dtype)})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(256, 384), (130, 200), (192, 576), (64, 300)])
def test_blocks_equal_compressed_tensors_when_ragged_too(tmp_path, dtype, shape):
    from compressed_tensors.entrypoints.convert import FP8BlockDequantizer

    tensors = {"a.weight": all_codes(*shape), "a.weight_scale_inv": scales(*(-(-n // 128) for n in shape))}
    ours = open_with(tmp_path, tensors, BLOCK_CONFIG).dequantize(dtype)
    assert_same_bits(computed(ours), FP8BlockDequantizer(dtype=dtype).process(dict(tensors)))
    assert "quantization_config" not in ours.config


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_dtype", DTYPES)
@pytest.mark.parametrize(
    ("settings", "grid"),
    [
        ({"strategy": "tensor"}, (1,)),
        ({"strategy": "channel"}, (130, 1)),
        ({"strategy": "block", "block_structure": [128, 128]}, (2, 2)),
        ({"strategy": "group", "group_size": 64}, (130, 4)),
    ],
)
def test_float_quantized_equals_compressed_tensors(tmp_path, dtype, scale_dtype, settings, grid):
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    settings = {"num_bits": 8, "type": "float", "symmetric": True, **settings}
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": settings}},
    }
    codes, scale = all_codes(130, 256), scales(*grid, dtype=scale_dtype)
    ours = open_with(tmp_path, {"a.weight": codes, "a.weight_scale": scale}, config).dequantize(dtype)
    assert_same_bits(
        computed(ours), {"a.weight": dequantize(codes, scale, args=QuantizationArgs(**settings)).to(dtype)}
    )


@pytest.mark.parametrize(
    ("method", "suffix", "stored", "grid", "block"),
    [
        ("fbgemm_fp8", "weight_scale", (256, 1), (256, 1), (1, 384)),
        ("fp8", "weight_scale", (), (1, 1), (256, 384)),
        ("fp8", "weight_scale_inv", (), (1, 1), (256, 384)),
        ("modelopt", "weight_scale", (), (1, 1), (256, 384)),
        ("modelopt", "weight_scale", (256,), (256, 1), (1, 384)),
        ("modelopt", "weight_scale", (2, 1, 3, 1), (2, 3), (128, 128)),
        ("fp8", "scale", (2, 3), (2, 3), (128, 128)),
    ],
)
def test_other_layouts_multiply(tmp_path, method, suffix, stored, grid, block):
    codes, scale = all_codes(256, 384), scales(*grid)
    tensors = {"a.weight": codes, f"a.{suffix}": scale.reshape(stored), "a.input_scale": torch.tensor(2.0)}
    ours = open_with(tmp_path, tensors, {"quant_method": method}).dequantize("float32")
    assert_same_bits(computed(ours), {"a.weight": codes.float() * spread(scale, block, codes.shape)})
    assert "dropped" in ours.explain().tensors["a.input_scale"]


@pytest.mark.parametrize("storage", [torch.float32, torch.float8_e8m0fnu, torch.uint8])
def test_power_of_two_scales_in_each_storage_equal_transformers(tmp_path, storage):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes, exponents = all_codes(256, 256), torch.tensor([[120, 127], [100, 131]], dtype=torch.uint8)
    scale = exponents.view(torch.float8_e8m0fnu).float() if storage is torch.float32 else exponents.view(storage)
    ours = open_with(tmp_path, {"a.weight": codes, "a.weight_scale_inv": scale}, BLOCK_CONFIG | {"scale_fmt": "ue8m0"})
    assert_same_bits(
        ours.dequantize()["a.weight"].torch(), Fp8Dequantize(None)._dequantize_one(codes, scale, torch.bfloat16)
    )


def test_stacked_experts_and_e5m2_codes(tmp_path):
    stack, grid = all_codes(3 * 130, 200).reshape(3, 130, 200), scales(3, 2, 2)
    wide = all_codes(4, 256, torch.float8_e5m2)
    tensors = {
        "experts.down_proj": stack,
        "experts.down_proj_scale_inv": grid,
        "b.weight": wide,
        "b.weight_scale": scales(1),
    }
    expected = {
        "experts.down_proj": stack.float() * spread(grid, (128, 128), stack.shape),
        "b.weight": wide.float() * scales(1),
    }
    ours = open_with(tmp_path, tensors, BLOCK_CONFIG).dequantize("float32")
    assert_same_bits(computed(ours), expected)
    assert_same_bits(
        ours["experts.down_proj"][1:, 127:, 120:135].torch(), expected["experts.down_proj"][1:, 127:, 120:135]
    )


def test_a_scale_in_another_shard_is_found_and_a_missing_one_is_refused(tmp_path):
    codes, scale = all_codes(128, 128), scales(1, 1)
    ours = open_with(tmp_path / "split", [{"a.weight": codes}, {"a.weight_scale_inv": scale}], BLOCK_CONFIG)
    assert_same_bits(computed(ours.dequantize()), {"a.weight": (codes.float() * scale).bfloat16()})
    for config in (BLOCK_CONFIG, None):
        with pytest.raises(RefusedError, match=r"No scale was found for the FP8 tensor a\.weight"):
            open_with(tmp_path / f"lost-{bool(config)}", {"a.weight": codes}, config).dequantize()


def test_a_grid_that_contradicts_the_config_is_refused(tmp_path):
    tensors = {"a.weight": all_codes(256, 256), "a.weight_scale_inv": scales(4, 4)}
    with pytest.raises(RefusedError, match=r"a\.weight has shape \[256, 256\].*\[4, 4\].*\[128, 128\]"):
        open_with(tmp_path, tensors, BLOCK_CONFIG).dequantize()


def test_only_the_main_dtype_follows_and_a_real_scale_parameter_survives(tmp_path):
    dense = {
        "embed.weight": weights(64, 16),
        "router.bias": weights(4, dtype=torch.float32),
        "norm.scale": weights(16),
        "positions": torch.arange(5),
    }
    source = open_with(tmp_path, dense | {"a.weight": all_codes(4, 16), "a.weight.scale": scales(4)})
    assert_same_bits({name: tensor for name, tensor in computed(source.dequantize()).items() if name in dense}, dense)
    halved = computed(source.dequantize("fp16"))
    assert halved.pop("a.weight").dtype is torch.float16
    assert_same_bits(halved, dense | {name: dense[name].half() for name in ("embed.weight", "norm.scale")})


def test_the_config_and_its_copy_go_with_the_last_quantized_weight(tmp_path):
    tensors = {f"{m}.{part}": t for m in "ab" for part, t in (("weight", all_codes(4, 8)), ("weight_scale", scales(1)))}
    folder = write_checkpoint(
        tmp_path / "in", tensors, {"dtype": "float16", "quantization_config": {"quant_method": "modelopt"}}
    )
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"exclude_modules": []}}))
    Checkpoint.open(folder).dequantize(include="a").save(tmp_path / "half")
    assert "a" in read_config(tmp_path / "half")["quantization_config"]["ignore"]
    assert (
        "a" in json.loads((tmp_path / "half" / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]
    )

    report = Checkpoint.open(tmp_path / "half").dequantize().save(tmp_path / "dense")
    assert read_config(tmp_path / "dense") == {"dtype": "float16"}
    assert list(report.plan.left_behind) == ["hf_quant_config.json"]
    assert {str(tensor.dtype) for tensor in Checkpoint.open(tmp_path / "dense").values()} == {"float16"}


@pytest.mark.parametrize("block", [(128, 128), (100, 110), (96, 128)])
def test_a_ragged_grid_takes_its_block_size_from_the_config(tmp_path, block):
    """Each of these sizes gives the same 2x2 grid, so only the config can tell them apart."""
    codes, grid = all_codes(130, 200), scales(2, 2)
    config = BLOCK_CONFIG | {"weight_block_size": list(block)}
    ours = open_with(tmp_path, {"a.weight": codes, "a.weight_scale_inv": grid}, config).dequantize("float32")
    assert_same_bits(computed(ours), {"a.weight": codes.float() * spread(grid, block, codes.shape)})


def test_weights_whose_tensors_look_alike_keep_the_blocks_of_their_own_groups(tmp_path):
    codes, grid = all_codes(130, 200), scales(2, 2)
    blocks = {"a": [128, 128], "b": [100, 110]}
    groups = {
        name: {"targets": [name], "weights": {"num_bits": 8, "type": "float", "block_structure": block}}
        for name, block in blocks.items()
    }
    tensors = {"a.weight": codes, "a.weight_scale": grid, "b.weight": codes.clone(), "b.weight_scale": grid.clone()}
    ours = open_with(tmp_path, tensors, {"quant_method": "compressed-tensors", "config_groups": groups})
    expected = {f"{name}.weight": codes.float() * spread(grid, block, codes.shape) for name, block in blocks.items()}
    assert_same_bits(computed(ours.dequantize("float32")), expected)


@pytest.mark.parametrize("declared", ["bfloat16", None, "float32"])
@pytest.mark.parametrize("step", ["dequantize", "lora_merge"])
def test_a_float32_router_bias_stays_whatever_the_config_declares(tmp_path, declared, step):
    tensors, config = llama_tensors()
    name, bias = "model.layers.0.mlp.gate.e_score_correction_bias", 7 + weights(8, dtype=torch.float32)
    source = Checkpoint.open(write_checkpoint(tmp_path / "in", tensors | {name: bias}, config | {"dtype": declared}))
    if step == "dequantize":
        result = source.quantize("fp8-block").dequantize("bfloat16")
    else:
        result = source.lora_merge(write_adapter(tmp_path / "adapter", PAIR), dtype="bfloat16")
    assert_same_bits(result[name].torch(), bias)

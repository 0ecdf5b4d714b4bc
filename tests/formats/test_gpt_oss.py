"""gpt-oss's experts: the stated rounding rule, torchao, transformers' decoder, and slices."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import big_experts
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.graph.evaluate import cost_of
from lazyckpt.graph.regions import whole
from tests.formats.fp4_cases import DTYPES, SMALL, TIES, assert_loads_as_decoded, awkward, tiny_model, unpack
from tests.support import assert_same_bits, computed, load_model, logits, read_tensors, weights, write_checkpoint

NAME = "model.layers.0.mlp.experts.down_proj"
CONFIG = {"model_type": "gpt_oss"}


def stated_rule(rows):
    """From `[experts, out, in]`: the scale is amax / 6 rounded up to a power of two, and ties go away from zero."""
    groups = rows.bfloat16().float().unflatten(-1, (-1, 32))
    sixth = (groups.abs().amax(-1) / 6).double()
    exponents = torch.where(sixth > 0, sixth.log2().ceil().clamp(min=-126), -127)
    quotients = groups.double() / 2 ** exponents[..., None]
    nibbles = (quotients.abs()[..., None] >= TIES).sum(-1) + 8 * groups.signbit()
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte(), (exponents + 127).byte()


def packed(folder, rows):
    source = write_checkpoint(folder, {NAME: rows.transpose(1, 2).contiguous()}, CONFIG)
    return Checkpoint.open(source).quantize("mxfp4")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return tiny_model(
        tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", **SMALL, num_local_experts=3, num_experts_per_tok=2
    )


@pytest.mark.parametrize("outputs", [24, 13])
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_follow_the_stated_rule_and_decode_as_in_transformers(tmp_path, dtype, outputs):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rows = torch.stack([awkward(dtype, outputs), weights(outputs, 416, dtype=dtype), -awkward(dtype, outputs)])
    blocks, scales = stated_rule(rows)
    quantized = packed(tmp_path, rows)
    assert_same_bits(computed(quantized), {f"{NAME}_blocks": blocks, f"{NAME}_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).to(dtype)
    assert_same_bits(computed(quantized.dequantize(dtype)), {NAME: expected})
    assert_same_bits(quantized.dequantize()[NAME].torch(), convert_moe_packed_tensors(blocks, scales))


def test_every_bfloat16_as_a_largest_value_follows_the_rule(tmp_path):
    values = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)
    rows = (values[:, None] * torch.linspace(-1, 0.9, 32)).bfloat16().reshape(1, -1, 32)
    blocks, scales = stated_rule(rows)
    assert_same_bits(computed(packed(tmp_path, rows)), {f"{NAME}_blocks": blocks, f"{NAME}_scales": scales})


def test_torchao_agrees_everywhere_but_on_ties(tmp_path):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    rows = weights(2, 64, 256)
    ours = computed(packed(tmp_path, rows))
    scales, codes = to_mx(rows, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
    assert_same_bits(ours[f"{NAME}_scales"], scales.view(torch.uint8).reshape(2, 64, 8))
    mine, theirs = unpack(ours[f"{NAME}_blocks"].flatten(-2)), unpack(codes.view(torch.uint8))
    tied = torch.isin(rows.float().abs() / scales.float().reshape(2, 64, 8).repeat_interleave(32, -1), TIES)
    assert torch.equal(mine[~tied], theirs[~tied])
    assert (mine[tied].abs() >= theirs[tied].abs()).all() and not torch.equal(mine, theirs)


def test_one_bad_value_is_refused(tmp_path):
    rows = weights(2, 16, 64)
    rows[1, 9, 33] = float("nan")
    with pytest.raises(RefusedError, match="down_proj holds NaN"):
        computed(packed(tmp_path, rows))


def test_a_model_loads_with_the_logits_of_its_decoded_weights(tmp_path, tiny):
    from transformers import Mxfp4Config

    quantized, dense = Checkpoint.open(tiny).quantize("mxfp4"), read_tensors(tiny)
    assert quantized.config["quantization_config"] == {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    }
    quantized.save(tmp_path / "packed")
    stored, untouched = read_tensors(tmp_path / "packed"), [name for name in dense if not name.endswith("_proj")]
    assert len(stored) == len(untouched) + 8
    assert_same_bits({name: stored[name] for name in untouched}, {name: dense[name] for name in untouched})

    decoded = Checkpoint.open(tmp_path / "packed").dequantize()
    assert decoded.config == Checkpoint.open(tiny).config
    assert decoded.verify(tiny)
    decoded.save(tmp_path / "decoded")
    loaded = load_model(tmp_path / "packed", quantization_config=Mxfp4Config(dequantize=True))
    assert torch.equal(logits(loaded), logits(load_model(tmp_path / "decoded")))
    assert_same_bits(computed(Checkpoint.open(tiny).fake_quantize("mxfp4")), computed(decoded))


def test_layers_that_stay_dense_are_skipped_by_transformers_rule(tiny):
    from transformers.quantizers.quantizers_utils import should_convert_module

    def converted(checkpoint):
        skipped = checkpoint.config["quantization_config"]["modules_to_not_convert"]
        return [should_convert_module(f"model.layers.{layer}.mlp.experts", skipped) for layer in range(2)]

    first = Checkpoint.open(tiny).quantize("mxfp4", include="layers.0.mlp.experts")
    both = first.quantize("mxfp4", include="layers.1.mlp.experts")
    assert converted(first) == converted(both.dequantize(include="layers.1")) == [True, False]
    assert both.config == Checkpoint.open(tiny).quantize("mxfp4").config


def test_what_the_config_cannot_express_is_refused(tiny):
    with pytest.raises(RefusedError, match="gate_up_proj would stay dense"):
        Checkpoint.open(tiny).quantize("mxfp4", include="down_proj")
    with pytest.raises(RefusedError, match="holds only the experts"):
        Checkpoint.open(tiny).quantize("mxfp4", include="q_proj")
    with pytest.raises(RefusedError, match=r"one config cannot describe"):
        Checkpoint.open(tiny).quantize("mxfp4").quantize("fp8", include="q_proj")
    with pytest.raises(RefusedError, match="transformers cannot read those in nvfp4"):
        Checkpoint.open(tiny).quantize("nvfp4", include="experts")


def test_openais_original_names_are_not_transposed(tmp_path):
    rows, name = weights(2, 64, 64), "block.0.mlp.mlp2_weight"
    blocks, scales = stated_rule(rows)
    others = {"block.0.mlp.mlp1_bias": weights(2, 128), "block.0.attn.qkv.weight": weights(64, 64)}
    tensors = {f"{name}.blocks": blocks, f"{name}.scales": scales, **others}
    decoded = Checkpoint.open(write_checkpoint(tmp_path / "packed", tensors, {"num_experts": 2})).dequantize()
    expected = (unpack(blocks) * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).bfloat16()
    assert_same_bits(computed(decoded), {name: expected, **others})
    dense = write_checkpoint(tmp_path / "dense", {name: rows, **others}, {"num_experts": 2})
    again = Checkpoint.open(dense).quantize("mxfp4")
    assert_same_bits(computed(again), tensors)
    assert again.config == {"num_experts": 2}


def test_a_rank_reads_only_its_slice(tmp_path):
    packed(tmp_path / "dense", weights(4, 128, 256)).save(tmp_path / "packed")
    stored = Checkpoint.open(tmp_path / "packed")
    lazy, total = stored.dequantize()[NAME], sum(tensor.nbytes for tensor in stored.values())
    everything = lazy.numpy()
    for index in ((slice(1, 2),), (..., slice(32, 64)), (slice(None), slice(64, 128))):
        node = lazy[index]._node
        reads = cost_of(node, whole(node.shape)).reads
        assert sum(torch.Size(stop - start for start, stop in region).numel() for _, region in reads) == total // 4

    @settings(max_examples=25)
    @given(st.tuples(st.slices(4), st.slices(256), st.slices(128)))
    def check(index):
        assert lazy[index].numpy().tobytes() == everything[index].tobytes()

    check()


def test_experts_larger_than_the_cap_go_there_and_back(tmp_path):
    figures = big_experts.run(tmp_path, experts=9)
    assert max(figures["peak_mib"].values()) < 256 < figures["dense_mib"]
    assert figures["cosine"] > 0.99


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "nvfp4", "nf4", "int8", "int4"])
def test_gpt_oss_in_another_format_is_refused_or_loads_as_decoded(tmp_path, format):
    folder = tiny_model(tmp_path / "in", "gpt_oss", **SMALL, num_local_experts=3, num_experts_per_tok=2)
    options = {"fp8-block": {"block_size": 32}, "int4": {"group_size": 32}, "int8": {"group_size": 32}}.get(format, {})
    try:
        result = Checkpoint.open(folder).quantize(format, target="transformers", **options)
    except RefusedError as error:
        assert "mxfp4" in str(error)
        return
    assert_loads_as_decoded(result, tmp_path, tolerance=0.03 if format == "nf4" else 0)

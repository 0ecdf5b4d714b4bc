"""GPTQ and AWQ: packed and decoded by AutoGPTQ's and AutoAWQ's own code, and by compressed-tensors' converter."""

import functools

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

from lazyckpt import LazyCkptWarning, RefusedError
from lazyckpt.graph.chunking import Chunker
from tests.formats.gptq_files import awq, gptq, integers
from tests.formats.integer_cases import decoded, opened
from tests.formats.integer_oracle import arguments, their_decoding
from tests.support import assert_same_bits, computed, read_tensors


def check(folder, tensors, config, expected):
    source = opened(folder, tensors, {"quantization_config": config})
    for dtype in (torch.float16, torch.bfloat16):
        dense = source.dequantize(dtype)
        assert_same_bits(computed(dense), {"a.weight": expected.to(dtype)})
        assert_same_bits(dense["a.weight"][13:51, 45:150].torch(), expected[13:51, 45:150].to(dtype))
    assert "quantization_config" not in dense.config


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_equals_autogptq(tmp_path, bits, group_size, shuffled):
    tensors, config, expected = gptq(bits, group_size, shuffled=shuffled)
    check(tmp_path / "v1", tensors, config, expected)
    tensors["a.qzeros"] += 0x11111111 if bits == 4 else 0x01010101
    check(tmp_path / "v2", tensors, config | {"checkpoint_format": "gptq_v2"}, expected)
    if not shuffled:
        del tensors["a.g_idx"]
        check(tmp_path / "plain", tensors, config | {"format": "gptq_v2"}, expected)


def test_gptq_with_bfloat16_scales_and_a_width_of_its_own(tmp_path):
    tensors, config, expected = gptq(8, dtype=torch.bfloat16)
    check(tmp_path, tensors, config | {"bits": 4, "group_size": 128, "dynamic": {"a": {"bits": 8}}}, expected)


def test_a_gptq_zero_point_of_zero_borrows_from_its_neighbour_and_is_a_hazard(tmp_path):
    tensors, config, _ = gptq()
    zeros = integers(0, 16, 5, 64)
    second = tensors | {"a.qzeros": pack_to_int32((zeros - 8).to(torch.int8), 4)}
    expected = decoded(tmp_path / "v2", second, {"quantization_config": config | {"checkpoint_format": "gptq_v2"}})
    first = tensors | {"a.qzeros": second["a.qzeros"] - 0x11111111}
    weight = opened(tmp_path / "v1", first, {"quantization_config": config}).dequantize()["a.weight"]
    with pytest.raises(RefusedError, match="zero points are 0"):
        weight.torch()
    with pytest.warns(LazyCkptWarning, match="zero points are 0"):
        assert_same_bits({"a.weight": weight.torch(allow="zero-points")}, expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("stored_as", ["gptq", "gptq_v2"])
def test_symmetric_gptq_is_read_only_if_its_zero_points_bear_its_label_out(tmp_path, bits, label, stored_as):
    tensors, config, _ = gptq(bits)
    stored = torch.full((5, 64), -(stored_as == "gptq"), dtype=torch.int8)  # Packing adds the middle code.
    tensors["a.qzeros"] = pack_to_int32(stored, bits)
    config |= {"sym": True, "checkpoint_format": label}
    dense = opened(tmp_path / "in", tensors, {"quantization_config": config}).dequantize("float32")
    if label != stored_as:
        with pytest.raises(RefusedError, match=f"checkpoint_format is {stored_as}, or sym is false"):
            dense.save(tmp_path / "out")
        return
    codes = torch.stack([tensors["a.qweight"] >> shift & 2**bits - 1 for shift in range(0, 32, bits)], 1).flatten(0, 1)
    expected = (codes - 2 ** (bits - 1)) * tensors["a.scales"].repeat_interleave(32, 0)
    assert_same_bits(dense["a.weight"].torch(), expected.T.float())


@pytest.mark.parametrize("group_size", [32, 20, -1])
def test_awq_equals_autoawq(tmp_path, group_size):
    check(tmp_path, *awq(group_size))


def test_awq_equals_the_converter_of_compressed_tensors(tmp_path):
    tensors, config, _ = awq()
    converted = AutoAWQConverter.from_autoawq_config(config | {"version": "gemm"}).process(dict(tensors))
    check(tmp_path, tensors, config, their_decoding(converted, arguments(4, 32, asymmetric=True)))


@pytest.mark.parametrize("make", [functools.partial(gptq, 4, 32, shuffled=True), awq], ids=["gptq", "awq"])
def test_several_chunks(tmp_path, make):
    tensors, config, expected = make(rows=8224, columns=256)
    opened(tmp_path / "in", tensors, {"quantization_config": config}).dequantize("float16").save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), {"a.weight": expected})


@pytest.mark.parametrize("make", [gptq, awq])
def test_conv1d_comes_back_in_its_own_orientation(tmp_path, make):
    tensors, config, expected = make(rows=64, columns=64)
    tensors = {name.replace("a.", "h.0.attn.c_proj."): tensor for name, tensor in tensors.items()}
    found = decoded(tmp_path, tensors, {"model_type": "gpt2", "quantization_config": config}, "float16")
    assert_same_bits(found, {"h.0.attn.c_proj.weight": expected.T})


@pytest.mark.parametrize(
    ("make", "change", "named"),
    [
        (gptq, {"bits": 3}, "not of 3"),
        (gptq, {"bits": 8}, r"a\.qweight"),
        (gptq, {"checkpoint_format": "marlin"}, "marlin"),
        (gptq, {"is_marlin_format": True}, "marlin"),
        (gptq, {"pack_dtype": "int16"}, "int16"),
        (gptq, {"quant_method": "hqq"}, "hqq"),
        (gptq, {"quant_method": "awq"}, r"a\.qweight"),
        (awq, {"version": "gemv"}, "gemv"),
        (awq, {"backend": "llm-awq"}, "llm-awq"),
        (awq, {"bits": 8}, "not of 8"),
        (awq, {"group_size": 16}, "group_size 16"),
        (awq, {"zero_point": False}, "zero_point"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, make, change, named):
    tensors, config, _ = make()
    with pytest.raises(RefusedError, match=named):
        opened(tmp_path, tensors, {"quantization_config": config | change}).dequantize()


def test_missing_parts_and_scaled_activations_are_refused(tmp_path):
    whole, config, _ = gptq(shuffled=True)
    for missing in whole:
        with pytest.raises(RefusedError, match=r"missing|incomplete"):
            decoded(
                tmp_path / missing, {k: v for k, v in whole.items() if k != missing}, {"quantization_config": config}
            )
    with pytest.raises(RefusedError, match="no quantization_config"):
        decoded(tmp_path / "bare", whole)
    tensors, config, _ = awq()
    with pytest.raises(RefusedError, match=r"mlp\.act.*activation"):
        decoded(tmp_path / "act", tensors | {"mlp.act.scales": torch.ones(8)}, {"quantization_config": config})


@pytest.mark.parametrize("group", [-1, 5])
def test_a_group_that_does_not_exist_is_refused(tmp_path, group):
    tensors, config, _ = gptq()
    tensors["a.g_idx"][77] = group
    with pytest.raises(RefusedError, match=r"a\.weight.*g_idx"):
        decoded(tmp_path, tensors, {"quantization_config": config})


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_large_weight_is_decoded_in_few_chunks(tmp_path, method):
    """Each chunk reads a strip across the whole of `qweight`, so narrow ones would take minutes."""
    size = 8192
    tensors = {
        "a.qweight": torch.zeros((size, size // 8) if method == "awq" else (size // 8, size), dtype=torch.int32),
        "a.qzeros": torch.zeros(size // 128, size // 8, dtype=torch.int32),
        "a.scales": torch.zeros(size // 128, size, dtype=torch.float16),
    }
    config = {"quantization_config": {"quant_method": method, "bits": 4, "group_size": 128}}
    node = opened(tmp_path, tensors, config).dequantize()._model.find("a.weight")
    rows, columns = Chunker(4 << 20, 32 << 20).tiling(node).tile
    assert rows >= 128 and columns == size

"""INT4 and INT8 against llmcompressor, and the decoders against compressed-tensors, bit for bit."""

import pytest
import torch
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.formats.integer_cases import DTYPES, awkward, decoded, opened
from tests.formats.integer_oracle import arguments, compressor, their_decoding
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint


def config_for(settings, format="pack-quantized"):
    groups = {"group_0": {"targets": ["Linear"], "weights": settings}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}}


def their_encoding(weight, settings, format="pack-quantized"):
    tool, scheme = compressor(settings, format)
    rows, columns = weight.shape
    blocks = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, settings.get("group_size"))}
    height, width = blocks.get(settings["strategy"]) or settings["block_structure"]
    cells = [band.split(width, dim=1) for band in weight.split(height)]
    low, high = (torch.tensor([[pick(cell) for cell in band] for band in cells]) for pick in (torch.min, torch.max))
    scales, zeros = calculate_qparams(low.to(weight.dtype), high.to(weight.dtype), scheme.weights)
    if settings["strategy"] == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    parts = tool.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return {f"a.{name}": part.clone(memory_format=torch.contiguous_format) for name, part in parts.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("bits", "options", "preset"),
    [
        (4, {}, "W4A16"),
        (8, {}, "W8A16"),
        (4, {"asymmetric": True}, "W4A16_ASYM"),
        (8, {"asymmetric": True, "group_size": 32}, None),
        (4, {"group_size": -1}, None),
        (8, {"group_size": -1, "asymmetric": True}, None),
    ],
)
def test_equals_llmcompressor(tmp_path, llmcompressor, dtype, bits, options, preset):
    columns, settings = 53 if options.get("group_size") == -1 else 384, arguments(bits, **options)
    tensors = {"a.weight": awkward(dtype, 27), "b.weight": weights(37, columns, dtype=dtype)}
    source = write_checkpoint(tmp_path / "in", tensors, {})
    Checkpoint.open(source).quantize(f"int{bits}", **options).save(tmp_path / "out")
    theirs = llmcompressor(source, preset or {"targets": ["Linear"], "weights": settings})
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(theirs))
    ours, expected = (read_config(folder)["quantization_config"] for folder in (tmp_path / "out", theirs))
    assert ours["format"] == expected["format"]
    (our_group,), (their_group,) = ours["config_groups"].values(), expected["config_groups"].values()
    assert our_group["weights"].items() <= their_group["weights"].items()
    dense = Checkpoint.open(theirs).dequantize(dtype)["a.weight"].torch()
    assert_same_bits(dense, their_decoding(read_tensors(theirs), settings))


@settings(max_examples=60)
@given(
    st.sampled_from([4, 8]),
    st.sampled_from([-1, 2, 6, 20, 32]),
    st.booleans(),
    st.tuples(st.integers(1, 19), st.integers(1, 7)),
    st.sampled_from(DTYPES),
)
def test_any_shape_equals_compressed_tensors(tmp_path_factory, bits, group_size, asymmetric, size, dtype):
    weight = weights(size[0], size[1] * (5 if group_size == -1 else group_size), dtype=dtype)
    settings, source = (
        arguments(bits, group_size, asymmetric=asymmetric),
        opened(tmp_path_factory.mktemp("in"), {"a.weight": weight}),
    )
    ours, theirs = (
        source.quantize(f"int{bits}", group_size=group_size, asymmetric=asymmetric),
        their_encoding(weight, settings),
    )
    assert_same_bits(computed(ours), theirs)
    assert_same_bits(ours.dequantize(dtype)["a.weight"].torch(), their_decoding(theirs, settings))


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    "layout",
    [
        {"strategy": "tensor"},
        {"strategy": "channel"},
        {"strategy": "group", "group_size": 50},
        {"strategy": "group", "group_size": 25},
        {"strategy": "block", "block_structure": [16, 64]},
    ],
    ids=lambda layout: "-".join(map(str, layout.values())),
)
def test_every_strategy_and_width_is_decoded(tmp_path, layout, symmetric):
    weight = weights(37, 200) + 0.01
    for format, bits in [("int-quantized", 8), ("int-quantized", 4), *(("pack-quantized", n) for n in range(2, 9))]:
        settings = {"num_bits": bits, "type": "int", "symmetric": symmetric, **layout}
        theirs = their_encoding(weight, settings, format)
        ours = opened(tmp_path / f"{format}{bits}", theirs, config_for(settings, format)).dequantize()
        expected = their_decoding(theirs, settings, format)
        assert_same_bits(computed(ours), {"a.weight": expected})
        assert_same_bits(ours["a.weight"][19:36, 77:190].torch(), expected[19:36, 77:190])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_reordered_groups_follow_g_idx(tmp_path, bits, asymmetric):
    """compressed-tensors no longer reads these, so it decodes the same codes in sorted order."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    settings, order = (
        arguments(bits, 32, asymmetric=asymmetric),
        torch.randperm(128, generator=torch.Generator().manual_seed(0)),
    )
    tensors = their_encoding(weights(16, 128), settings)
    expected = their_decoding(tensors, settings)[:, order]
    tensors["a.weight_packed"] = pack_to_int32(
        unpack_from_int32(tensors["a.weight_packed"], bits, (16, 128))[:, order], bits
    )
    config = config_for(settings | {"actorder": "group"})
    with pytest.raises(RefusedError, match=r"a\.weight_g_idx is missing"):
        decoded(tmp_path, tensors, config)
    assert_same_bits(
        decoded(tmp_path, tensors | {"a.weight_g_idx": (order // 32).int()}, config), {"a.weight": expected}
    )


def test_activation_scales_go_with_the_weight(tmp_path):
    settings = arguments(8, -1)
    tensors = their_encoding(weights(8, 32), settings, "int-quantized")
    tensors |= {"a.input_scale": torch.ones(1), "a.input_zero_point": torch.zeros(1, dtype=torch.int8)}
    assert list(decoded(tmp_path, tensors, config_for(settings, "int-quantized"))) == ["a.weight"]


def test_several_chunks_of_zero_points(tmp_path):
    weight, settings = weights(1501, 1024), arguments(4, 512, asymmetric=True)
    opened(tmp_path / "in", {"a.weight": weight}).quantize("int4", group_size=512, asymmetric=True).save(
        tmp_path / "out"
    )
    theirs = their_encoding(weight, settings)
    assert_same_bits(read_tensors(tmp_path / "out"), theirs)
    assert_same_bits(
        computed(Checkpoint.open(tmp_path / "out").dequantize()), {"a.weight": their_decoding(theirs, settings)}
    )


@pytest.mark.parametrize(("columns", "fitting"), [(576, 64), (100, -1)])
def test_a_weight_that_groups_do_not_divide_stays_dense_and_a_size_that_does_is_named(tmp_path, columns, fitting):
    source = opened(tmp_path, {"a.weight": weights(8, 1536), "b.weight": weights(8, columns)})
    with pytest.warns(LazyCkptWarning, match=rf"b\.weight, left dense.*group_size={fitting} "):
        quantized = source.quantize("int4", group_size=128)
    assert "a.weight_packed" in quantized
    assert_same_bits(quantized["b.weight"].torch(), source["b.weight"].torch())
    assert "b" in quantized.config["quantization_config"]["ignore"]
    assert f"its {columns} inputs do not make whole groups of 128" in str(quantized.explain())
    with pytest.raises(RefusedError, match=rf"b\.weight.*{columns} inputs.*group_size={fitting} "):
        source.quantize("int4", group_size=128, include="b")
    assert "b.weight_packed" in source.quantize("int4", group_size=fitting)


@pytest.mark.parametrize("options", [{"group_size": 0}, {"group_size": 3}, {"group_size": "64"}, {"asymmetric": 1}])
def test_bad_options_are_refused(llama, options):
    with pytest.raises(RefusedError, match=next(iter(options))):
        Checkpoint.open(llama).quantize("int4", **options)


def test_a_range_that_overflows_is_refused(tmp_path):
    weight = torch.tensor([[60000, -60000]], dtype=torch.float16)
    with pytest.raises(RefusedError, match=r"a\.weight.*range beyond float16"):
        computed(opened(tmp_path, {"a.weight": weight}).quantize("int8", group_size=2, asymmetric=True))


@pytest.mark.parametrize(
    "change",
    [
        {"num_bits": 8},
        {"num_bits": "4"},
        {"group_size": 64},
        {"group_size": None},
        {"strategy": "attn_head"},
        {"type": "codebook"},
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change):
    settings = arguments(4, 32)
    with pytest.raises(RefusedError, match=r"a\.weight"):
        decoded(tmp_path, their_encoding(weights(8, 128), settings), config_for(settings | change))


def test_a_missing_part_is_refused(tmp_path):
    settings = arguments(4, 32, asymmetric=True)
    whole = their_encoding(weights(8, 128), settings)
    for missing in whole:
        with pytest.raises(RefusedError, match=r"a\.weight_"):
            decoded(tmp_path / missing, {k: v for k, v in whole.items() if k != missing}, config_for(settings))

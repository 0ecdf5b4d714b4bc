"""MXFP4 and NVFP4 in compressed-tensors' layout, and ModelOpt's NVFP4, against their own tools."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.formats.reading import as_stored
from lazyckpt.model import Dense
from tests.formats.fp4_cases import DTYPES, awkward, unpack
from tests.support import assert_same_bits, computed, read_config, read_tensors, weights, write_checkpoint

MIB = 1 << 20
PRESETS = {"mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}


def relative_error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", PRESETS)
def test_encoding_equals_llmcompressor_and_decoding_compressed_tensors(tmp_path, llmcompressor, format, dtype):
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
    from compressed_tensors.quantization import QuantizationConfig

    tensors = {
        "awkward.weight": awkward(dtype),
        "odd.weight": weights(37, 96 if format == "mxfp4" else 48, dtype=dtype),
        "large.weight": weights(8, 64, dtype=dtype, scale=3000.0),
        "zero.weight": torch.zeros(3, 32, dtype=dtype),
    }
    source = write_checkpoint(tmp_path / "in", tensors, {})
    Checkpoint.open(source).quantize(format).save(tmp_path / "out")
    theirs = llmcompressor(source, PRESETS[format])
    assert_same_bits(read_tensors(tmp_path / "out"), read_tensors(theirs))

    def described(folder):
        group = QuantizationConfig(**read_config(folder)["quantization_config"]).config_groups.popitem()[1]
        return group.format, group.weights.model_dump(exclude={"observer"}), group.input_activations

    assert described(tmp_path / "out") == described(theirs)
    expected = CompressedTensorsDequantizer(theirs).process(read_tensors(theirs))
    assert_same_bits(computed(Checkpoint.open(theirs).dequantize("bfloat16")), expected)


def test_joined_weights_share_a_global_scale_across_shards(tmp_path, llmcompressor):
    leaves = ["a.q_proj", "a.k_proj", "a.v_proj", "a.o_proj", "b.gate_proj", "b.up_proj", "c.w1", "c.w2", "c.w3"]
    leaves += ["d.q_a_proj", "d.kv_a_proj_with_mqa", "e.q_proj", "e.v_proj", "f.wq_a", "f.wkv"]
    tensors = {f"layers.0.{leaf}.weight": weights(16, 32, seed=n, scale=0.1 + n) for n, leaf in enumerate(leaves)}
    sharded = write_checkpoint(tmp_path / "sharded", [{name: tensor} for name, tensor in tensors.items()], {})
    Checkpoint.open(sharded).quantize("nvfp4").save(tmp_path / "out", max_shard_size=400)
    ours = read_tensors(tmp_path / "out")
    assert_same_bits(ours, read_tensors(llmcompressor(write_checkpoint(tmp_path / "one", tensors, {}), "NVFP4A16")))
    assert len({float(tensor) for name, tensor in ours.items() if name.endswith("global_scale")}) == 9


def test_small_float16_weights_keep_the_global_scale_that_the_tool_overflows(tmp_path, llmcompressor):
    weight = weights(64, 64, dtype=torch.float16, scale=0.002)
    source = write_checkpoint(tmp_path, {"a.weight": weight}, {})
    theirs = Checkpoint.open(llmcompressor(source, "NVFP4A16"))
    assert float(theirs["a.weight_global_scale"].torch()) == 1
    assert relative_error(theirs.dequantize()["a.weight"].torch(), weight) > 0.5
    assert relative_error(Checkpoint.open(source).fake_quantize("nvfp4")["a.weight"].torch(), weight) < 0.1


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_values_stay_finite_in_mxfp4(tmp_path, dtype):
    weight = torch.full((1, 32), torch.finfo(dtype).max, dtype=dtype)
    found = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": weight})).fake_quantize("mxfp4")["a.weight"].torch()
    assert ((found.double() / weight.double() - 0.75).abs() < 0.01).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_modelopt_nvfp4_decodes_as_modelopt_does(tmp_path, dtype):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, global_scale = NVFP4QTensor.quantize(awkward(dtype), 16)
    tensors = {
        "a.weight": packed._quantized_data,
        "a.weight_scale": scale,
        "a.weight_scale_2": global_scale,
        "a.input_scale": torch.tensor(0.5),
    }
    write_checkpoint(tmp_path, tensors, {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    out = tmp_path.with_name(f"{tmp_path.name}-out")
    Checkpoint.open(tmp_path).dequantize(dtype).save(out)
    expected = packed.dequantize(dtype, scale=scale, double_scale=global_scale, block_sizes={-1: 16})
    assert_same_bits(read_tensors(out), {"a.weight": expected})
    assert read_config(out) == {}
    assert not (out / "hf_quant_config.json").exists()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_every_code_under_every_scale(tmp_path, dtype):
    codes, scales = torch.arange(256, dtype=torch.uint8).repeat(256, 1), torch.arange(256, dtype=torch.uint8)[:, None]
    tensors = {
        "mx.weight_packed": codes,
        "mx.weight_scale": scales.repeat(1, 16),
        "nv.weight_packed": codes.clone(),
        "nv.weight_scale": scales.repeat(1, 32).view(torch.float8_e4m3fn),
        "nv.weight_global_scale": torch.tensor([3000.0]),
    }
    expected = {
        "mx.weight": unpack(codes) * scales.view(torch.float8_e8m0fnu).float(),
        "nv.weight": unpack(codes) * (scales.view(torch.float8_e4m3fn).float() / torch.tensor([3000.0])),
    }
    found = computed(Checkpoint.open(write_checkpoint(tmp_path, tensors)).dequantize(dtype))
    assert_same_bits(found, {name: tensor.to(dtype) for name, tensor in expected.items()})


@pytest.mark.parametrize("format", PRESETS)
class TestBothFormats:
    @pytest.mark.parametrize("bad", [float("nan"), -float("inf")])
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_one_bad_value_is_refused_by_its_own_name(self, tmp_path, format, dtype, bad):
        tensors = {f"{leaf}_proj.weight": weights(64, 320, dtype=dtype) for leaf in "qkv"}
        tensors["k_proj.weight"][63, 301] = bad
        with pytest.raises(RefusedError, match=r"k_proj\.weight holds NaN or infinity"):
            Checkpoint.open(write_checkpoint(tmp_path / "in", tensors)).quantize(format).save(tmp_path / "out")
        assert not (tmp_path / "out").exists()

    def test_ragged_groups_are_refused(self, tmp_path, format):
        with pytest.raises(RefusedError, match=r"a\.weight.*40 inputs do not make whole groups.*Use fp8"):
            Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": weights(32, 40)})).quantize(format)

    def test_fake_quantize_equals_a_round_trip_through_disk(self, tmp_path, llama, format):
        Checkpoint.open(llama).quantize(format).save(tmp_path / "out")
        faked, decoded = Checkpoint.open(llama).fake_quantize(format), Checkpoint.open(tmp_path / "out").dequantize()
        assert faked.config == decoded.config == Checkpoint.open(llama).config
        assert_same_bits(computed(faked), computed(decoded))

    def test_a_detected_weight_encodes_again_under_the_same_names_and_pickles(self, llama, format):
        component = Checkpoint.open(llama).quantize(format)._model.root
        found = as_stored(component.tensors, component.config).quantized
        assert len(found) == 14
        for name, weight in found.items():
            (again,) = weight.format.encode([Dense(name, weight.decode(component.declared_dtype))])
            parts = pickle.loads(pickle.dumps(again.tensors()))
            assert {key: (part.shape, part.dtype) for key, part in parts.items()} == {
                key: (part.shape, part.dtype) for key, part in weight.tensors().items()
            }

    def test_any_slice_equals_that_slice_of_the_whole(self, tmp_path, format):
        quantized = Checkpoint.open(write_checkpoint(tmp_path, {"a.weight": awkward(torch.bfloat16)})).quantize(format)
        lazy = [quantized["a.weight_packed"], quantized["a.weight_scale"], quantized.dequantize()["a.weight"]]
        wholes = [tensor.numpy() for tensor in lazy]

        @settings(max_examples=25)
        @given(st.slices(24), st.slices(416))
        def check(rows, columns):
            for tensor, whole in zip(lazy, wholes, strict=True):
                assert tensor[rows, columns].numpy().tobytes() == whole[rows, columns].tobytes()

        check()

    def test_bytes_do_not_depend_on_chunks(self, tmp_path, format):
        weight = weights(3000, 1056)
        quantized = Checkpoint.open(write_checkpoint(tmp_path / "in", {"a.weight": weight})).quantize(format)
        for name, options in {
            "small": {"max_memory": quantized.explain().min_memory + MIB},
            "one": {"threads": 1},
        }.items():
            quantized.save(tmp_path / name, **options)
        assert_same_bits(read_tensors(tmp_path / "small"), read_tensors(tmp_path / "one"))
        assert relative_error(Checkpoint.open(tmp_path / "small").dequantize()["a.weight"].torch(), weight) < 0.12

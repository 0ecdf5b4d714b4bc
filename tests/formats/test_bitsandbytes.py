"""NF4, FP4 and int8 against bitsandbytes, bit for bit."""

import json
import pickle

import bitsandbytes.functional as bnb
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Dense
from tests.formats.bitsandbytes_files import eight_bit, serialized
from tests.formats.integer_cases import DTYPES, awkward, decoded, opened
from tests.support import assert_same_bits, computed, read_files, read_tensors, weights

pytestmark = pytest.mark.filterwarnings("ignore:Blocks of .* cross the rows")

STATE = "a.weight.quant_state.bitsandbytes__nf4"


def their_decoding(tensors):
    parts = {name: part for name, part in tensors.items() if name != "a.weight"}
    state = bnb.QuantState.from_dict(parts, torch.device("cpu"))
    shape = state.shape
    # Its native kernels vary with the processor: in subnormals, the sign of a zero, and blocks that cross rows.
    native = None if shape[-1] % state.blocksize else bnb.dequantize_4bit(tensors["a.weight"], state).reshape(shape)
    state.shape = torch.Size([shape.numel(), 1])  # A single column takes its portable path.
    with torch.compiler.set_stance("force_eager"):
        portable = bnb.dequantize_4bit(tensors["a.weight"], state).reshape(shape)
    assert native is None or ((native == portable) | (portable.float().abs() <= 2.0**-126)).all()
    return {"a.weight": portable}


def fields(tensor):
    return json.loads(bytes(tensor.tolist()))


def as_tensor(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def with_ties(dtype):
    weight, table = awkward(dtype), bnb.get_4bit_type("nf4", device="cpu")
    bounds = ((table[1:] + table[:-1]) / 2).to(dtype)
    above, below = (bounds.nextafter(torch.tensor(end, dtype=dtype)) for end in (2, -2))
    weight[16, :46] = torch.cat([torch.ones(1, dtype=dtype), bounds, above, below])
    return weight


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [32, 64, 4096])
def test_nf4_equals_bitsandbytes(tmp_path, dtype, block):
    weight = with_ties(dtype)
    theirs = serialized(weight, blocksize=block)
    opened(tmp_path / "in", {"a.weight": weight}).quantize("nf4", block_size=block).save(tmp_path / "out")
    assert_same_bits(read_tensors(tmp_path / "out"), theirs)
    assert_same_bits(computed(Checkpoint.open(tmp_path / "out").dequantize(dtype)), their_decoding(theirs))


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(3, 150), st.sampled_from(DTYPES), st.sampled_from([0.02, 0, 1e-39]))
def test_nf4_of_any_shape(tmp_path_factory, rows, columns, dtype, scale):
    weight = weights(rows, columns, dtype=dtype, scale=scale)
    ours, theirs = opened(tmp_path_factory.mktemp("in"), {"a.weight": weight}).quantize("nf4"), serialized(weight)
    assert_same_bits(computed(ours), theirs)
    assert_same_bits(computed(ours.dequantize(dtype)), their_decoding(theirs))


@pytest.mark.parametrize(
    "weight",
    [
        *(with_ties(dtype) for dtype in DTYPES),
        weights(257, 64),
        weights(37, 53),
        weights(2051, 1030),
        torch.zeros(4, 64),
    ],
    ids=["bf16", "fp16", "fp32", "257 blocks", "ragged", "several chunks", "zero"],
)
def test_double_quant_equals_bitsandbytes(tmp_path, weight):
    quantized = opened(tmp_path / "in", {"a.weight": weight}).quantize("nf4", double_quant=True)
    quantized.save(tmp_path / "out")
    ours, theirs = read_tensors(tmp_path / "out"), serialized(weight, compress_statistics=True)
    expected = their_decoding(ours)
    assert_same_bits(computed(quantized.dequantize(weight.dtype)), expected)
    assert_same_bits(computed(Checkpoint.open(tmp_path / "out").dequantize(weight.dtype)), expected)

    # Their mean depends on the order of summing, so the scales are compared at our offset.
    state, their_state = fields(ours.pop(STATE)), fields(theirs.pop(STATE))
    assert list(state) == list(their_state)
    offset = state.pop("nested_offset")
    assert offset == pytest.approx(their_state.pop("nested_offset"), rel=3e-7)
    assert state == their_state
    codes, nested = bnb.quantize_blockwise(serialized(weight)["a.weight.absmax"] - offset, blocksize=256)
    assert_same_bits(ours, theirs | {"a.weight.absmax": codes, "a.weight.nested_absmax": nested.absmax})


@pytest.mark.parametrize("double_quant", [False, True])
def test_bytes_do_not_depend_on_chunks_and_slices_agree(tmp_path, double_quant):
    tensors = {"a.weight": weights(1500, 2048), "b.weight": weights(1501, 1027)}
    quantized = opened(tmp_path / "in", tensors).quantize("nf4", double_quant=double_quant)
    quantized.save(tmp_path / "one", threads=1)
    pickle.loads(pickle.dumps(quantized)).save(tmp_path / "many", threads=3, max_memory="160MiB")
    assert read_files(tmp_path / "one")["model.safetensors"] == read_files(tmp_path / "many")["model.safetensors"]
    for checkpoint in (quantized, Checkpoint.open(tmp_path / "one")):
        for tensor in checkpoint.dequantize().values():
            assert_same_bits(tensor[700:903, 71:900].torch(), tensor.torch()[700:903, 71:900])


def test_a_chain_through_double_quant_reads_no_weight(llama, monkeypatch):
    source = Checkpoint.open(llama)
    files = {id(node.source) for _, node in source._model.items()}
    for method in ("read_into", "read_exactly_into"):
        original = getattr(Stored, method)

        def guarded(node, *arguments, original=original):
            assert id(node.source) not in files
            return original(node, *arguments)

        monkeypatch.setattr(Stored, method, guarded)
    chain = source.quantize("nf4", double_quant=True).rename({"model.layers.1": "model.layers.7"}).dequantize()
    assert chain["model.layers.7.mlp.up_proj.weight"].shape == (256, 128)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("double_quant", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, *DTYPES])
def test_four_bit_decoding_equals_bitsandbytes(tmp_path, quant_type, double_quant, storage):
    dtype = torch.bfloat16 if storage is torch.uint8 else storage
    theirs = serialized(awkward(dtype, 100), quant_type, compress_statistics=double_quant, quant_storage=storage)
    expected = their_decoding(theirs)["a.weight"]
    assert_same_bits(decoded(tmp_path, theirs, None, dtype), {"a.weight": expected})
    assert_same_bits(decoded(tmp_path, theirs, None, "float32"), {"a.weight": expected.float()})


@pytest.mark.parametrize(
    "options", [{}, {"compress_statistics": True}, {"quant_storage": torch.bfloat16, "blocksize": 128}]
)
def test_a_detected_weight_is_encoded_again_into_the_same_parts(tmp_path, options):
    (stored,) = opened(tmp_path, serialized(weights(8, 128), **options))._model.root.quantized.values()
    dense = opened(tmp_path / "dense", {"a.weight": weights(8, 128)})._model.root.tensors["a.weight"]
    (again,) = stored.format.encode([Dense("a.weight", dense)])
    assert again.tensors().keys() == stored.tensors().keys()
    for name in stored.tensors().keys() - {STATE}:
        assert (again.tensors()[name].shape, again.tensors()[name].dtype) == (
            stored.tensors()[name].shape,
            stored.tensors()[name].dtype,
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_decoding_equals_bitsandbytes(tmp_path, dtype):
    theirs = eight_bit(awkward(torch.float16, 21, 203))
    expected = bnb.int8_vectorwise_dequant(theirs["a.weight"], theirs["a.SCB"]).to(dtype)
    assert_same_bits(decoded(tmp_path, theirs, None, dtype), {"a.weight": expected})


def test_tiled_int8_is_refused(tmp_path):
    tensors = eight_bit(weights(32, 32)) | {"a.weight_format": torch.tensor(2, dtype=torch.uint8)}
    with pytest.raises(RefusedError, match=r"a\.weight_format.*tiled layout"):
        opened(tmp_path, tensors).dequantize()


@pytest.mark.parametrize(
    "change",
    [
        {"quant_type": "fp4"},
        {"blocksize": 48},
        {"blocksize": 128},
        {"dtype": "int8"},
        {"dtype": [1]},
        {"shape": [8, 64]},
        {"shape": [-8, -128]},
        {"shape": None},
        {"nested_offset": "1"},
        {"nested_offset": float("nan")},
        {"nested_blocksize": 0},
    ],
    ids=str,
)
def test_a_state_that_does_not_fit_is_refused(tmp_path, change):
    tensors = serialized(weights(8, 128), compress_statistics=True)
    tensors[STATE] = as_tensor(json.dumps(fields(tensors[STATE]) | change))
    with pytest.raises(RefusedError, match=r"a\.weight"):
        opened(tmp_path, tensors).dequantize()


def test_missing_parts_and_unknown_types_are_refused(tmp_path):
    whole = serialized(weights(8, 128), compress_statistics=True)
    broken = [{name: part for name, part in whole.items() if name != missing} for missing in whole]
    broken += [whole | {STATE: as_tensor(text)} for text in ("{", "[]", "")]
    broken.append({name.replace("__nf4", "__af4"): part for name, part in whole.items()})
    for number, tensors in enumerate(broken):
        with pytest.raises(RefusedError, match=r"a\.weight"):
            opened(tmp_path / str(number), tensors).dequantize()


@pytest.mark.parametrize("options", [{"block_size": 48}, {"block_size": [64, 64]}, {"double_quant": "no"}])
def test_bad_options_are_refused(llama, options):
    with pytest.raises(RefusedError, match=next(iter(options))):
        Checkpoint.open(llama).quantize("nf4", **options)


def test_conv1d_without_a_config_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="model_type"):
        opened(tmp_path, {"h.0.attn.c_attn.weight": weights(64, 192)}).quantize("nf4")

"""ggml's types and llama.cpp's mixes, against ggml's own library and llama-quantize."""

import re

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, LazyTensor, RefusedError
from lazyckpt.formats.codecs import ggml, ggml_types
from lazyckpt.formats.ggml_mixes import MIXES
from lazyckpt.graph.dtypes import FLOAT32, UINT8
from lazyckpt.graph.stored import constant
from tests import llama_cpp
from tests.containers.gguf.models import IDS, PROSE, VOCABULARY, add_tokenizer, sampled, write_llama, write_model
from tests.formats.imatrix_files import write_imatrix
from tests.support import read_config, read_tensors, write_checkpoint

KINDS = [kind for kind in ggml_types.BY_NUMBER.values() if kind.layout]


def awkward_weights(columns, seed):
    """Heavy tails, with rows that are constant, of one sign, tiny, large, sparse, tied or far from zero."""
    generator = np.random.default_rng(seed)
    weights = (generator.standard_t(4, (301, columns)) * 0.02).astype(np.float32)
    weights[:3] = [[0], [1], [-1]]
    weights[3] = abs(weights[3])
    weights[4] = -abs(weights[4])
    weights[5, :40] = 0
    weights[6:10] *= np.float32([[1e-6], [1e-20], [1e-33], [1e4]])
    weights[10:60] *= generator.random((50, columns)) < 0.05
    weights[60:90] = generator.integers(-3, 4, (30, columns))
    weights[90:120] *= np.repeat(10.0 ** generator.integers(-8, 1, (30, columns // 16)), 16, 1)
    weights[120:140] -= 5
    weights[140:150, ::32] = np.nextafter(np.float32(0.5), 0) * 2.0 ** np.arange(10)[:, None]
    return weights


def awkward_importance(columns, seed):
    generator = np.random.default_rng(seed)
    importance = (generator.random(columns) ** 6 * 10).astype(np.float32)
    importance[:48] = 0
    importance[256:512] *= generator.random(256) < 0.1
    return importance


def encoded(weights, kind, importance=None):
    vector = None if importance is None else constant(importance, FLOAT32)
    return LazyTensor(ggml.encode(constant(weights, FLOAT32), kind, "w", vector))


def test_the_table_of_types_is_ggmls():
    library = llama_cpp.gguf()
    for number, kind in ggml_types.BY_NUMBER.items():
        theirs = library.GGMLQuantizationType(number)
        assert (theirs.name.lower(), *library.GGML_QUANT_SIZES[theirs]) == (kind.name, kind.block, kind.size)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_bytes_are_ggmls(kind, weighted):
    columns = 768 if kind.block == 256 else 608  # The second makes tiles that cross rows.
    for seed in range(2):
        weights = awkward_weights(columns, seed)
        importance = awkward_importance(columns, seed) if weighted else None
        expected = llama_cpp.quantize(kind.name, weights, importance)
        lazy = encoded(weights, kind, importance)
        np.testing.assert_array_equal(lazy.numpy(), expected)
        np.testing.assert_array_equal(lazy[7:30, kind.size + 1 : -3].numpy(), expected[7:30, kind.size + 1 : -3])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_any_block_decodes_as_in_ggml(kind):
    blocks = np.random.default_rng(0).integers(0, 256, (200, 3 * kind.size), np.uint8)
    found = LazyTensor(ggml.decode(constant(blocks, UINT8), kind, FLOAT32, "w")).numpy()
    np.testing.assert_array_equal(found, llama_cpp.dequantize(kind.name, blocks, found.shape))


@pytest.mark.parametrize("kind", [*KINDS, ggml_types.F16], ids=str)
def test_nan_and_overflow_are_refused(kind):
    for value in (np.nan, -np.inf, 2e8, -3e9, 1e30):
        weights = np.ones((2, 256), np.float32)
        weights[1, 77] = value
        holds_it = kind is ggml_types.MXFP4 or (kind.name in ("q6_k", "iq4_xs") and value == 2e8)
        if np.isfinite(value) and holds_it:
            decoded = llama_cpp.dequantize(kind.name, encoded(weights, kind).numpy(), weights.shape)
            assert decoded[1, 77] == pytest.approx(value, rel=0.3)
            continue
        with pytest.raises(RefusedError, match=r"w .*too large" if np.isfinite(value) else "w holds NaN"):
            encoded(weights, kind).numpy()


def hollow_model(folder, model_type, layers, hidden, **settings):
    """A GGUF with every tensor of such a model, all zeros."""
    from lazyckpt.namings.gguf.blueprint import Blueprint

    config = {"model_type": model_type, "num_hidden_layers": layers, "hidden_size": hidden, "vocab_size": VOCABULARY}
    config |= {"intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8, **settings}
    places = Blueprint(config).places
    names = [name for name in places if name != "lm_head.weight" or not config.get("tie_word_embeddings")]
    tensors = {name: torch.zeros(places[name].shape, dtype=torch.bfloat16) for name in names}
    source = Checkpoint.open(add_tokenizer(write_checkpoint(folder / "source", tensors, config)))
    source.save(folder / "dense.gguf")
    return source, folder / "dense.gguf"


def our_types(checkpoint):
    from lazyckpt.containers.gguf.contents import contents_of

    return {name: tensor.kind.name for name, tensor in contents_of(checkpoint._model).tensors.items()}


def their_types(dense, mix, *options):
    types = {}
    for line in llama_cpp.run("quantize", "--dry-run", *options, dense, mix)[1].splitlines():
        if found := re.match(r"\[ *\d+/ *\d+\] +(\S+) .* type = +(\w+),(?:.*\((\w+)\)$)?", line):
            types[found[1]] = (found[3] or found[2]).lower()
    return types


_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 256}
SHAPES_OF_MODELS = {
    "shared keys": ("llama", 17, 256, {"num_key_value_heads": 2}),
    "tied and ragged": ("llama", 9, 96, {"tie_word_embeddings": True, "intermediate_size": 288}),
    "eight experts": ("mixtral", 2, 256, {"num_local_experts": 8}),
    "joined": ("phi3", 8, 256, {}),
    "70b": ("llama", 80, 32, {"num_key_value_heads": 4}),
    "hybrid": (
        "qwen3_5_moe_text",
        8,
        256,
        {"head_dim": 32, "linear_conv_kernel_dim": 4, "num_experts_per_tok": 2, **_EXPERTS}
        | {f"linear_{name}_head_dim": 64 for name in ("key", "value")}
        | {f"linear_num_{name}_heads": 4 for name in ("key", "value")},
    ),
}


@pytest.mark.parametrize("shape", sampled(SHAPES_OF_MODELS, "shared keys", "tied and ragged", "eight experts"))
def test_each_mix_picks_llama_quantizes_types(shape, tmp_path):
    model_type, layers, hidden, settings = SHAPES_OF_MODELS[shape]
    source, dense = hollow_model(tmp_path, model_type, layers, hidden, **settings)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", dense)
    for mix in MIXES:
        if mix != "q2_k_s":
            assert our_types(source.quantize(mix)) == their_types(dense, mix), mix
        if mix in ("q2_k_s", "q4_0", "q5_0", "iq4_nl", "iq4_xs"):
            expected = their_types(dense, mix, "--imatrix", imatrix)
            assert our_types(source.quantize(mix, calibration=imatrix)) == expected, mix


def assert_equals_llama_quantize(source, folder, mix, imatrix=None):
    options = ["--imatrix", imatrix] if imatrix else []
    llama_cpp.run("quantize", *options, folder / "dense.gguf", folder / "theirs.gguf", mix, 1)
    source.quantize(mix, calibration=imatrix).save(folder / "ours.gguf", overwrite=True)
    (our_keys, found), (their_keys, expected) = (
        llama_cpp.read(folder / f"{whose}.gguf") for whose in ("ours", "theirs")
    )
    assert our_keys["general.file_type"] == their_keys["general.file_type"]
    assert list(found) == list(expected)
    for name, (kind, _, data) in expected.items():
        assert (found[name][0], found[name][2].tobytes()) == (kind, data.tobytes()), name


def test_a_file_equals_llama_quantizes_with_its_own_imatrix_or_none(tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source"))
    source.save(tmp_path / "dense.gguf")
    (tmp_path / "text.txt").write_text(PROSE)
    imatrix = tmp_path / "imatrix.gguf"
    options = ["-c", 64, "--chunks", 2, "--no-ppl", "-t", 1]
    llama_cpp.run("imatrix", "-m", tmp_path / "dense.gguf", "-f", tmp_path / "text.txt", "-o", imatrix, *options)
    assert_equals_llama_quantize(source, tmp_path, "Q4_K_M")
    assert_equals_llama_quantize(source, tmp_path, "Q4_K_M", imatrix)
    assert_equals_llama_quantize(
        source, tmp_path, "q4_0", write_imatrix(tmp_path / "old.dat", tmp_path / "dense.gguf", flat=True)
    )


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3_5_moe_text", "gpt_oss"])
def test_rearranged_and_stacked_weights_get_their_own_importance(model_type, tmp_path):
    source = Checkpoint.open(write_model(tmp_path / "source", model_type, torch.bfloat16))
    source.save(tmp_path / "dense.gguf")
    assert_equals_llama_quantize(source, tmp_path, "q5_1", write_imatrix(tmp_path / "i.gguf", tmp_path / "dense.gguf"))


@pytest.mark.parametrize("model_type", ["qwen3_5_moe_text", "gpt_oss"])
def test_our_calibration_weighs_as_llama_cpps_does(model_type, tmp_path):
    """On the same tokens both measure the same, so nearly every byte agrees, which it does not without them."""
    folder = write_model(tmp_path / "source", model_type)
    source = Checkpoint.open(folder)
    source.save(tmp_path / "dense.gguf")
    (tmp_path / "text.txt").write_text(PROSE)
    (ids,) = llama_cpp.token_ids(tmp_path / "dense.gguf", [PROSE])
    options = ["-c", 256, "-b", 256, "--chunks", 1, "--no-ppl", "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    llama_cpp.run(
        "imatrix", "-m", tmp_path / "dense.gguf", "-f", tmp_path / "text.txt", "-o", tmp_path / "i.gguf", *options
    )
    tensors = {}
    for name, calibration in {"ours": [ids[:256]], "theirs": tmp_path / "i.gguf", "none": None}.items():
        source.quantize("iq4_nl", calibration=calibration).save(tmp_path / f"{name}.gguf")
        tensors[name] = llama_cpp.read(tmp_path / f"{name}.gguf")[1]
    for name, (kind, _, theirs) in tensors["theirs"].items():
        if kind == "IQ4_NL" and name.startswith("blk."):
            ours, plain = (np.mean(tensors[whose][name][2] != theirs) for whose in ("ours", "none"))
            # An expert's own statistics are blended with its layer's.
            assert ours < plain * (0.6 if "exps" in name else 0.05), name


def test_a_calibration_that_does_not_fit_is_refused_or_reported(tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source", 64, 64))
    for name, sizes in {"wide": (96, 64), "short": (64, 64, 1)}.items():
        Checkpoint.open(write_llama(tmp_path / name, *sizes)).save(tmp_path / f"{name}.gguf")
        write_imatrix(tmp_path / f"{name}-imatrix.gguf", tmp_path / f"{name}.gguf")
    short = tmp_path / "short-imatrix.gguf"
    with pytest.warns(LazyCkptWarning, match=r"has nothing for blk\.1\."):
        source.quantize("q4_0", calibration=short)
    (tmp_path / "text.dat").write_text(PROSE)
    for format, options, message in [
        ("q4_0", {"calibration": tmp_path / "wide-imatrix.gguf"}, "96 values for blk.0.*, which needs 64"),
        ("q4_0", {"calibration": tmp_path / "wide.gguf"}, "a GGUF, but not an imatrix"),
        ("q4_0", {"calibration": tmp_path / "text.dat"}, "not an imatrix"),
        ("q4_0", {"calibration": short, "method": "gptq"}, "llama.cpp's own search"),
        ("q4_0", {"calibration": short, "samples": 3}, "no data here"),
        ("q4_0", {"group_size": 32}, "no option group_size"),
        ("q4_0", {"target": "vllm"}, "is for llama.cpp"),
        ("q2_k_s", {}, "needs a calibration"),
        ("q2_k_s", {"calibration": short}, "needs every matrix's importance"),
        ("int4", {"calibration": short}, "An imatrix serves only"),
        ("iq2_xs", {}, "Unknown format .* For GGUF: f32"),
    ]:
        with pytest.raises(RefusedError, match=message):
            source.quantize(format, **options)
    data = short.read_bytes()
    short.write_bytes(data[:-64] + np.full(16, np.nan, np.float32).tobytes())
    with pytest.raises(RefusedError, match=r"importance of blk.0.* is NaN"), pytest.warns(LazyCkptWarning):
        source.quantize("q4_0", calibration=short).save(tmp_path / "m.gguf")


def test_include_and_exclude_compose_with_a_mix(tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source"))
    usual = our_types(source.quantize("q4_k"))
    assert our_types(source.quantize("q4_k_m", exclude="lm_head")) == usual | {"output.weight": "bf16"}
    two_steps = source.quantize("q8_0", include=["embed_tokens", "layers.0.mlp.up_proj"]).quantize("q4_k_m")
    assert our_types(two_steps) == usual | {"token_embd.weight": "q8_0", "blk.0.ffn_up.weight": "q8_0"}
    only = our_types(source.quantize("q4_k_m", include="down_proj"))
    assert {name: kind for name, kind in only.items() if kind.startswith("q")} == {
        name: kind for name, kind in usual.items() if "ffn_down" in name
    }
    with pytest.raises(RefusedError, match=r"Nothing is left.*dequantize"):
        two_steps.quantize("q8_0")
    with pytest.raises(RefusedError, match="is fp8 in a layout that GGUF does not have"):
        source.quantize("fp8").quantize("q4_k_m")

    mixture, _ = hollow_model(tmp_path / "mixture", "mixtral", 1, 32, num_local_experts=2)
    with pytest.raises(RefusedError, match="Choose all of them, or none"):
        mixture.quantize("q8_0", exclude="experts.1")


@pytest.mark.parametrize("mix", sampled(sorted(MIXES.keys() - {"q2_k_s"}), "f16", "q2_k", "iq4_xs", "q5_k_m"))
def test_every_mix_loads_verifies_and_comes_back(mix, tmp_path):
    source = write_llama(tmp_path / "source", layers=1)
    Checkpoint.open(source).quantize(mix).save(tmp_path / "m.gguf")
    assert np.isfinite(llama_cpp.logits(tmp_path / "m.gguf", IDS[:4])).all()
    opened = Checkpoint.open(tmp_path / "m.gguf")
    assert opened.verify(source)
    opened.dequantize("float32").save(tmp_path / "back")
    kind, _, data = llama_cpp.read(tmp_path / "m.gguf")[1]["blk.0.ffn_up.weight"]
    expected = llama_cpp.gguf().dequantize(np.array(data), llama_cpp.gguf().GGMLQuantizationType[kind])
    np.testing.assert_array_equal(read_tensors(tmp_path / "back")["model.layers.0.mlp.up_proj.weight"], expected)
    assert read_config(tmp_path / "back")["dtype"] == "float32"

"""ggml's types and llama.cpp's mixes, against ggml's own library and llama-quantize."""

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, LazyTensor, RefusedError
from lazyckpt.formats.codecs import ggml, ggml_codebooks, ggml_types
from lazyckpt.formats.ggml_mixes import MIXES
from lazyckpt.graph.dtypes import FLOAT32, UINT8
from lazyckpt.graph.stored import constant
from lazyckpt_kernels.cpu.ggml_fields import FIELD_COUNT
from tests import llama_cpp
from tests.containers.gguf.models import IDS, PROSE, VOCABULARY, add_tokenizer, sampled, write_llama, write_model
from tests.formats.imatrix_files import write_imatrix
from tests.steps.lora.by_hand import on_every_linear, write_adapter
from tests.support import read_config, read_tensors, write_checkpoint

KINDS = [kind for kind in ggml_types.BY_NUMBER.values() if kind.layout]
ONLY_DECODED = [ggml_types.TQ1_0, ggml_types.TQ2_0, ggml_types.Q1_0, ggml_types.Q2_0, ggml_types.NVFP4]
WRITTEN = [kind for kind in KINDS if kind not in ONLY_DECODED]
NEED_CALIBRATION = {mix for mix in MIXES if mix.startswith(("iq1", "iq2", "iq3_x", "q2_k_s"))}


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


def _encodings():
    """Each type with and without importance, except where ggml aborts without it."""
    for kind in WRITTEN:
        for weighted in (True,) if kind.name in ("iq1_s", "iq2_xxs", "iq2_xs") else (False, True):
            # Only the unoptimised build has IQ1_M's present order of sums, and its tables take a minute.
            marks = [pytest.mark.sweep] if kind is ggml_types.IQ1_M else []
            yield pytest.param(kind, weighted, marks=marks, id=f"{kind}-{weighted}")


@pytest.mark.parametrize(("kind", "weighted"), list(_encodings()))
def test_the_bytes_are_ggmls(kind, weighted, monkeypatch):
    monkeypatch.setattr(ggml, "NEED_IMPORTANCE", ())
    columns = 768 if kind.block == 256 else 608  # The second makes tiles that cross rows.
    for seed in range(2):
        weights = awkward_weights(columns, seed)
        if kind is ggml_types.IQ3_S:  # ggml spoils what follows 32 zeros in a block. The next test has those.
            starts = weights[1:, ::32]
            starts[starts == 0] = 1e-3
        importance = awkward_importance(columns, seed) if weighted else None
        build = llama_cpp.NEWEST if kind is ggml_types.IQ1_M else llama_cpp.PREFIX
        expected = llama_cpp.quantize(kind.name, weights, importance, build)
        lazy = encoded(weights, kind, importance)
        np.testing.assert_array_equal(lazy.numpy(), expected)
        np.testing.assert_array_equal(lazy[7:30, kind.size + 1 : -3].numpy(), expected[7:30, kind.size + 1 : -3])


def test_iq3_s_keeps_the_weights_after_32_zeros_which_ggml_misplaces():
    weights = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    weights[:, -32:] = 0
    expected = llama_cpp.dequantize("iq3_s", llama_cpp.quantize("iq3_s", weights), weights.shape)
    zeros_first = np.roll(weights, 32, axis=1)
    found = llama_cpp.dequantize("iq3_s", encoded(zeros_first, ggml_types.IQ3_S).numpy(), weights.shape)
    np.testing.assert_array_equal(found, np.roll(expected, 32, axis=1))
    theirs = llama_cpp.dequantize("iq3_s", llama_cpp.quantize("iq3_s", zeros_first), weights.shape)
    assert np.linalg.norm(theirs - zeros_first) > np.linalg.norm(zeros_first)


def test_iq1_m_equals_an_older_ggml_where_no_two_splits_tie():
    generator = np.random.default_rng(0)
    weights, importance = generator.standard_normal((64, 512), np.float32), generator.random(512, np.float32) + 0.1
    expected = llama_cpp.quantize("iq1_m", weights, importance)
    np.testing.assert_array_equal(encoded(weights, ggml_types.IQ1_M, importance).numpy(), expected)


def test_the_search_tables_are_as_small_as_the_budget_and_the_kernels_assume():
    for codebook in vars(ggml_codebooks).values():
        if isinstance(codebook, ggml_codebooks.Codebook):
            assert sum(table.nbytes for table in codebook.search_tables) <= ggml_codebooks.SEARCH_TABLE_BYTES
            assert 8 * (codebook.search_tables[0] & 0xFF).max() <= FIELD_COUNT


@pytest.mark.parametrize("kind", [*ONLY_DECODED, *ggml.NEED_IMPORTANCE], ids=str)
def test_what_cannot_be_encoded_from_the_weights_alone_is_refused(kind):
    with pytest.raises(RefusedError, match=f"w is {kind}, which .* Call dequantize"):
        encoded(np.ones((2, 256), np.float32), kind)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_any_block_decodes_as_in_ggml(kind):
    blocks = np.random.default_rng(0).integers(0, 256, (200, 3 * kind.size), np.uint8)
    found = LazyTensor(ggml.decode(constant(blocks, UINT8), kind, FLOAT32, "w")).numpy()
    np.testing.assert_array_equal(found, llama_cpp.dequantize(kind.name, blocks, found.shape))


@pytest.mark.parametrize("kind", [*WRITTEN, ggml_types.F16], ids=str)
def test_nan_and_overflow_are_refused(kind):
    importance = np.ones(256, np.float32) if kind in ggml.NEED_IMPORTANCE else None
    for value in (np.nan, -np.inf, 2e8, -3e9, 1e30):
        weights = np.ones((2, 256), np.float32)
        weights[1, 77] = value
        holds_it = kind is ggml_types.MXFP4 or (kind.name in ("q6_k", "iq4_xs") and value == 2e8)
        if np.isfinite(value) and holds_it:
            decoded = llama_cpp.dequantize(kind.name, encoded(weights, kind).numpy(), weights.shape)
            assert decoded[1, 77] == pytest.approx(value, rel=0.3)
            continue
        with pytest.raises(RefusedError, match=r"w .*too large" if np.isfinite(value) else "w holds NaN"):
            encoded(weights, kind, importance).numpy()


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
        expected, needs_imatrix = llama_cpp.planned_types(dense, mix)
        if needs_imatrix:
            with pytest.raises(RefusedError, match=f"{mix} needs a calibration"):
                source.quantize(mix)
        else:
            assert our_types(source.quantize(mix)) == expected, mix
        if needs_imatrix or mix in ("iq3_xxs", "q4_0", "q5_0", "iq4_nl", "iq4_xs"):
            expected = llama_cpp.planned_types(dense, mix, "--imatrix", imatrix)[0]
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
    assert_equals_llama_quantize(source, tmp_path, "IQ3_XS", imatrix)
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
        ("q4_0", {"calibration": short, "method": "gptq"}, "GPTQ needs the data itself"),
        ("q4_0", {"calibration": short, "samples": 3}, "no data here"),
        ("q4_0", {"group_size": 32}, "no option group_size"),
        ("q4_0", {"target": "vllm"}, "is for llama.cpp"),
        ("int4", {"calibration": short}, "An imatrix serves only"),
        ("tq2_0", {}, "Unknown format .* For GGUF: f32"),
    ]:
        with pytest.raises(RefusedError, match=message):
            source.quantize(format, **options)
    data = short.read_bytes()
    short.write_bytes(data[:-64] + np.full(16, np.nan, np.float32).tobytes())
    with pytest.raises(RefusedError, match=r"importance of blk.0.* is NaN"), pytest.warns(LazyCkptWarning):
        source.quantize("q4_0", calibration=short).save(tmp_path / "m.gguf")


@pytest.mark.parametrize("mix", ["q2_k_s", "iq2_xs"])
def test_an_imatrix_must_cover_the_matrices_of_the_smallest_types(mix, tmp_path):
    Checkpoint.open(write_llama(tmp_path / "short", layers=1)).save(tmp_path / "short.gguf")
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "short.gguf")
    source = Checkpoint.open(write_llama(tmp_path / "source"))
    with pytest.raises(RefusedError, match=rf"{mix} needs the importance of blk\.1\."):
        source.quantize(mix, calibration=imatrix)
    found = our_types(source.quantize("q8_0", include="layers.1").quantize(mix, calibration=imatrix))
    assert (found["blk.0.ffn_up.weight"], found["blk.1.ffn_up.weight"]) == (MIXES[mix].usual.name, "q8_0")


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


@pytest.mark.parametrize("mix", sampled(sorted(MIXES), "f16", "q2_k", "iq4_xs", "q5_k_m", "iq3_m", "iq1_s"))
def test_every_mix_loads_verifies_and_comes_back(mix, tmp_path):
    source = write_llama(tmp_path / "source", layers=1)
    imatrix = None
    if mix in NEED_CALIBRATION:
        Checkpoint.open(source).save(tmp_path / "dense.gguf")
        imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "dense.gguf")
    Checkpoint.open(source).quantize(mix, calibration=imatrix).save(tmp_path / "m.gguf")
    assert np.isfinite(llama_cpp.logits(tmp_path / "m.gguf", IDS[:4])).all()
    opened = Checkpoint.open(tmp_path / "m.gguf")
    assert opened.verify(source)
    opened.dequantize("float32").save(tmp_path / "back")
    kind, _, data = llama_cpp.read(tmp_path / "m.gguf")[1]["blk.0.ffn_up.weight"]
    expected = llama_cpp.gguf().dequantize(np.array(data), llama_cpp.gguf().GGMLQuantizationType[kind])
    np.testing.assert_array_equal(read_tensors(tmp_path / "back")["model.layers.0.mlp.up_proj.weight"], expected)
    assert read_config(tmp_path / "back")["dtype"] == "float32"


def test_verify_allows_a_codebook_its_spoiled_blocks_but_finds_a_lost_row(tmp_path):
    source = write_llama(tmp_path / "source", layers=1)
    Checkpoint.open(source).save(tmp_path / "dense.gguf")
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "dense.gguf", outlier=1e5)
    Checkpoint.open(source).quantize("iq3_m", calibration=imatrix).save(tmp_path / "m.gguf")
    opened = Checkpoint.open(tmp_path / "m.gguf")
    assert opened.verify(source)
    assert Checkpoint.open(source).fake_quantize("iq3_m", calibration=imatrix).verify(opened, max_error=0.01)
    opened.dequantize().save(tmp_path / "back")
    assert "differs near" in str(Checkpoint.open(tmp_path / "back").verify(source).failures)

    tensors = read_tensors(source)
    tensors["model.layers.0.mlp.up_proj.weight"][7] = 0
    other = write_checkpoint(tmp_path / "other", tensors, read_config(source))
    assert "[7, :] is not zero" in opened.verify(other).failures["model.layers.0.mlp.up_proj.weight"]


def test_an_adapter_is_merged_into_a_codebook_type_only_if_little_is_lost(tmp_path):
    source = write_llama(tmp_path / "source", layers=1)
    Checkpoint.open(source).save(tmp_path / "dense.gguf")
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", tmp_path / "dense.gguf")
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(read_tensors(source), scale=0.1))
    for mix in ("iq2_xs", "iq3_s"):
        Checkpoint.open(source).quantize(mix, calibration=imatrix).save(tmp_path / f"{mix}.gguf")
    smallest, small = (Checkpoint.open(tmp_path / f"{mix}.gguf") for mix in ("iq2_xs", "iq3_s"))
    with pytest.raises(RefusedError, match="is iq2_xs, which cannot be encoded without a calibration"):
        smallest.lora_merge(adapter)
    with pytest.raises(HazardError, match="Quantizing the merged weights again"):
        small.lora_merge(adapter, strength=1e-3).save(tmp_path / "light.gguf")
    small.lora_merge(adapter).save(tmp_path / "merged.gguf")
    assert Checkpoint.open(tmp_path / "merged.gguf").verify(small.dequantize().lora_merge(adapter), max_error=0.25)

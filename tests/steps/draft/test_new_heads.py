import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.draft_head import CAP_MIB, write_head, write_scattered_ids
from benchmarks.models import write_sparse_llama
from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from lazyckpt.engine.materialize import materialize
from lazyckpt.graph.cast import cast
from lazyckpt.graph.chunking import Chunker
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32
from lazyckpt.graph.evaluate import cost_of
from lazyckpt.graph.regions import tiles
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced
from lazyckpt.steps.draft.nodes import Uniform, pick_rows
from tests.support import assert_same_bits, computed, load_model, read_config, read_files, read_tensors, weights

AUX = "eagle_aux_hidden_state_layer_ids"


def head_of(checkpoint):
    return {key.removeprefix("draft/"): checkpoint[key].torch() for key in checkpoint if key.startswith("draft/")}


def test_the_head_has_a_folder_of_its_own_and_the_base_is_untouched(base, tmp_path):
    report = Checkpoint.open(base).add_draft_head("eagle3").save(tmp_path / "out")
    assert "must be trained before it speeds anything up" in str(report)
    assert sorted(read_files(tmp_path / "out/draft")) == ["config.json", "model.safetensors"]
    assert (tmp_path / "out/config.json").read_bytes() == (base / "config.json").read_bytes()
    source, head = read_tensors(base), read_tensors(tmp_path / "out/draft")
    assert_same_bits(read_tensors(tmp_path / "out"), source)
    assert_same_bits(head["embed_tokens.weight"], source["model.embed_tokens.weight"])
    assert_same_bits(head["lm_head.weight"], source["lm_head.weight"])
    assert len(head) == 14 and head["layers.0.self_attn.k_proj.weight"].shape == (32, 128)
    assert all((value == 1).all() for name, value in head.items() if "norm" in name)
    assert str(base) not in "".join(path.read_text() for path in (tmp_path / "out").rglob("*.json"))


def test_new_matrices_are_uniform_and_unrelated(base):
    options = {"intermediate_size": 4096, "dtype": "float32"}
    head, other = (head_of(Checkpoint.open(base).add_draft_head(seed=seed, **options)) for seed in (0, 1))
    gate = head["layers.0.mlp.gate_proj.weight"]
    assert gate.abs().max() < 1 / 8
    counts = torch.histc(gate, 16, -1 / 8, 1 / 8)
    assert (counts / counts.mean() - 1).abs().max() < 0.04
    # Independent entries put every singular value within √rows ± √columns of their deviation.
    spectrum = torch.linalg.svdvals(gate) * math.sqrt(3 * 64)
    assert spectrum.min() > 55 and spectrum.max() < 73
    for unrelated in (head["layers.0.mlp.up_proj.weight"], other["layers.0.mlp.gate_proj.weight"]):
        assert abs(torch.cosine_similarity(gate.flatten(), unrelated.flatten(), 0)) < 0.01


def test_the_generator_equals_a_plain_reference():
    def mixed(counter, first, second):
        bits = (counter * 0x9E3779B9 + first) % 2**32
        bits = ((bits ^ bits >> 16) * 0x85EBCA6B + second) % 2**32
        bits = (bits ^ bits >> 13) * 0xC2B2AE35 % 2**32
        return bits ^ bits >> 16

    node = Uniform((5, 77), FLOAT32, "key")
    first, second = node.keys
    rows = [(mixed(row, first, second), mixed(row, second, 2**32 - 1 - first)) for row in range(5)]
    bits = np.array([[mixed(column, *keys) for column in range(77)] for keys in rows], np.uint32)
    expected = (bits.view(np.int32) >> 8 | 1).astype(np.float32) * np.float32(2.0**-23 / math.sqrt(77))
    assert np.array_equal(materialize(node), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_dtype_rounds_the_same_values(base, dtype):
    wide = head_of(Checkpoint.open(base).add_draft_head(dtype="float32"))
    found = head_of(Checkpoint.open(base).add_draft_head(dtype=dtype))
    assert_same_bits(found, {name: value.to(dtype) for name, value in wide.items()})


@st.composite
def boxes(draw, shape):
    edges = [sorted(draw(st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True))) for size in shape]
    return [range(*pair) for pair in edges]


@given(boxes((50, 300)))
def test_any_part_of_a_random_matrix_equals_that_part_of_the_whole(box):
    node = Uniform((50, 300), BFLOAT16, "key")
    assert np.array_equal(materialize(sliced(node, box)), materialize(node)[np.ix_(*box)])


@given(st.sets(st.integers(0, 299), min_size=1), st.data())
def test_any_part_of_picked_rows_equals_plain_indexing(ids, data):
    table, rows = np.arange(3000, dtype=np.float32).reshape(300, 10), np.array(sorted(ids))
    node = pickle.loads(pickle.dumps(pick_rows(constant(table, FLOAT32), rows)))
    box = data.draw(boxes(node.shape))
    assert np.array_equal(materialize(sliced(node, box)), table[rows][np.ix_(*box)])


@settings(max_examples=15)
@given(st.integers(0, 7000), st.sampled_from([2, 17, 100]))
def test_no_chunk_of_picked_rows_costs_more_than_was_planned(sparse_from, gap):
    steps = np.ones(8000, np.int64)
    steps[sparse_from : sparse_from + 300] = gap
    node = pick_rows(cast(Uniform((40000, 512), BFLOAT16, "key"), FLOAT32, "table"), np.cumsum(steps))
    tiling = Chunker(4 << 20, 4 << 20).tiling(node)
    # The slack is for the bookkeeping of each read, which the estimate rounds.
    assert max(cost_of(node, region).memory for region in tiles(node.shape, tiling.tile)) <= tiling.memory * 1.02


@pytest.mark.parametrize("layout", ["subfolder", "modelopt"])
def test_the_bytes_do_not_depend_on_memory_or_threads(base, tmp_path, layout):
    def save(name, **limits):
        checkpoint = Checkpoint.open(base).add_draft_head(
            layout=layout, intermediate_size=50000, draft_vocab=[9, 2, 70]
        )
        if "threads" in limits:
            limits["max_memory"] = checkpoint.explain(**limits).min_memory
        checkpoint.save(tmp_path / name, **limits)
        return read_files(tmp_path / name)

    assert save("small", threads=1) == save("large", max_memory="2GiB")


@pytest.mark.parametrize("form", ["list", "tensor", "file", "count", "text"])
def test_a_reduced_vocabulary_maps_back_to_the_bases_rows(base, tmp_path, form):
    ids = [95, 3, 4, 5, 40] if form not in ("count", "text") else [0, 1, 2, 3, 4]
    (tmp_path / "ids.json").write_text(json.dumps(ids))
    choice = {"list": ids, "tensor": torch.tensor(ids), "file": str(tmp_path / "ids.json"), "count": 5, "text": "5"}
    head = head_of(Checkpoint.open(base).add_draft_head(draft_vocab=choice[form]))
    assert (head["d2t"].dtype, head["t2d"].dtype, head["t2d"].shape) == (torch.int64, torch.bool, (96,))
    assert (head["d2t"] + torch.arange(5)).tolist() == head["t2d"].nonzero()[:, 0].tolist() == sorted(ids)
    assert_same_bits(head["lm_head.weight"], read_tensors(base)["lm_head.weight"][sorted(ids)])


def test_two_vocabularies_of_one_size_are_two_recipes(base):
    plans = [Checkpoint.open(base).add_draft_head(draft_vocab=ids).explain() for ids in ([1, 5], [1, 6])]
    assert plans[0].to_dict()["steps"] != plans[1].to_dict()["steps"]


@pytest.mark.parametrize("format", ["fp8", "fp8-block", "mxfp4", "nvfp4", "nf4", "int8", "int4"])
def test_rows_from_a_quantized_output_head_are_its_decoded_rows(make_base, format):
    tables = {"lm_head.weight": weights(416, 64, seed=1), "model.embed_tokens.weight": weights(416, 64)}
    options = {"fp8-block": {"block_size": 32}, "int4": {"group_size": 32}, "int8": {"group_size": 32}}.get(format, {})
    quantized = Checkpoint.open(make_base(1, tables, vocab_size=416)).quantize(format, include="lm_head", **options)
    ids = [0, 1, 127, 128, 129, 300, 415]
    head = head_of(quantized.add_draft_head(draft_vocab=ids))
    decoded = quantized.dequantize()["lm_head.weight"].torch()
    assert not torch.equal(decoded, tables["lm_head.weight"])
    assert_same_bits(head["lm_head.weight"], decoded[ids])


@pytest.mark.parametrize("layout", ["subfolder", "modelopt"])
@pytest.mark.parametrize("head_first", [False, True])
def test_the_head_stays_dense_beside_an_fp8_base(base, tmp_path, layout, head_first):
    source = Checkpoint.open(base)
    dense = source.add_draft_head(layout=layout)
    if head_first:
        dense.save(tmp_path / "first")
        result = Checkpoint.open(tmp_path / "first").quantize("fp8")
    else:
        result = source.quantize("fp8").add_draft_head(layout=layout)
    result.save(tmp_path / "out")
    saved, own = Checkpoint.open(tmp_path / "out"), set(dense) - set(source)
    assert set(saved) == set(source.quantize("fp8")) | own
    assert_same_bits({key: saved[key].torch() for key in own}, {key: dense[key].torch() for key in own})
    if layout == "subfolder":
        assert "quantization_config" not in json.dumps(read_config(tmp_path / "out/draft"))
    else:
        modules = {key.removesuffix(".weight") for key in own if len(saved[key].shape) == 2}
        assert modules <= set(saved.config["quantization_config"]["ignore"])
        assert (tmp_path / "out/modelopt_state.pth").exists()


def test_a_cast_reaches_the_head_and_both_of_its_configs(base, tmp_path):
    Checkpoint.open(base).add_draft_head(draft_vocab=9).cast("float16").save(tmp_path / "out")
    config, head = read_config(tmp_path / "out/draft"), read_tensors(tmp_path / "out/draft")
    assert config["torch_dtype"] == config["transformer_layer_config"]["torch_dtype"] == "float16"
    assert {value.dtype for value in head.values()} == {torch.float16, torch.int64, torch.bool}


def test_the_whole_chain_runs_as_one_command(base, tmp_path, capsys):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    get_peft_model(load_model(base), lora).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    Checkpoint.open(base).quantize("fp8").save(tmp_path / "fp8")
    steps = ["--dequantize", "--lora", str(tmp_path / "adapter"), "--quantize", "fp8", "--draft-head", "eagle3"]
    assert main(["convert", str(tmp_path / "fp8"), str(tmp_path / "out"), *steps]) == 0
    assert "must be trained" in capsys.readouterr().out

    merged = Checkpoint.open(tmp_path / "fp8").dequantize().lora_merge(tmp_path / "adapter")
    assert_same_bits(read_tensors(tmp_path / "out"), computed(merged.quantize("fp8")))
    output_head = load_model(tmp_path / "out").lm_head.weight.data
    assert not torch.equal(output_head, read_tensors(base)["lm_head.weight"])
    assert_same_bits(read_tensors(tmp_path / "out/draft")["lm_head.weight"], output_head)

    assert main(["inspect", str(tmp_path / "out")]) == 0
    assert "draft/: LlamaForCausalLMEagle3" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["subfolder", "modelopt", "alone"])
def test_a_second_head_changes_nothing_and_says_so(base, tmp_path, layout):
    Checkpoint.open(base).add_draft_head(layout=layout).save(tmp_path / "once")
    again = Checkpoint.open(tmp_path / "once").add_draft_head(seed=1)
    with pytest.raises(RefusedError, match=r"already has an eagle3 draft head.*nothing was changed.*seed"):
        again.save(tmp_path / "twice")
    with pytest.warns(LazyCkptWarning, match="nothing was changed"):
        again.save(tmp_path / "twice", allow="draft-mismatch")
    once, twice = (read_files(tmp_path / name) | {"lazyckpt.json": b""} for name in ("once", "twice"))
    assert once == twice


def test_a_dropped_head_makes_room_for_a_new_one(base):
    source = Checkpoint.open(base)
    for layout, pattern in (("subfolder", "draft/*"), ("modelopt", "eagle_module")):
        again = source.add_draft_head(layout=layout).drop(pattern).add_draft_head(layout=layout, seed=1)
        assert_same_bits(computed(again), computed(source.add_draft_head(layout=layout, seed=1)))


def test_a_head_saved_alone_is_the_same_head_and_nothing_else(base, tmp_path):
    (base / "tokenizer.json").write_text("{}")
    Checkpoint.open(base).add_draft_head().save(tmp_path / "both")
    report = Checkpoint.open(base).add_draft_head(layout="alone").save(tmp_path / "alone")
    Checkpoint.open(tmp_path / "both").add_draft_head(layout="alone").save(tmp_path / "extracted")
    for name in ("alone", "extracted"):
        assert read_files(tmp_path / name) | {"lazyckpt.json": b""} == read_files(tmp_path / "both/draft") | {
            "lazyckpt.json": b""
        }
    assert "copied" not in report.plan.tensors.values() and "tokenizer.json" in report.plan.left_behind


def test_multi_token_tensors_pass_through(make_base):
    extra = {"mtp.fc.weight": weights(64, 128), "model.layers.8.embed_tokens.weight": weights(96, 64, seed=77)}
    source = Checkpoint.open(make_base(tensors=extra, num_nextn_predict_layers=1))
    result = source.add_draft_head()
    assert_same_bits({name: result[name].torch() for name in extra}, extra)
    assert_same_bits(result["draft/embed_tokens.weight"].torch(), source["model.embed_tokens.weight"].torch())


@pytest.mark.parametrize("layers", range(1, 10))
def test_default_auxiliary_layers_exist_and_differ(make_base, layers):
    config = Checkpoint.open(make_base(layers)).add_draft_head(layout="alone").config
    chosen = config["eagle_config"][AUX]
    assert chosen == sorted(set(chosen) & set(range(layers))) and len(chosen) == min(layers, 3)
    assert config[AUX] == [number + 1 for number in chosen]
    assert layers < 7 or config[AUX] == [2, layers // 2, layers - 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "medusa"}, "Choose from: eagle3"),
        ({"layers": 2}, "no option layers"),
        ({"layout": "flat"}, "subfolder, modelopt, alone"),
        ({"seed": 1.5}, "seed: expected a whole number"),
        ({"dtype": "int8"}, "Expected bfloat16"),
        ({"draft_vocab": 0}, "from 1 to 96"),
        ({"draft_vocab": "97"}, "from 1 to 96"),
        ({"draft_vocab": []}, "expected a list"),
        ({"draft_vocab": [1, 96, -1]}, "found 96, -1"),
        ({"draft_vocab": [4, 4]}, "4 repeated"),
        ({"draft_vocab": torch.ones(96, dtype=torch.bool)}, "expected whole numbers"),
        ({"draft_vocab": "absent.json"}, "absent.json"),
        ({"draft_vocab": __file__}, "not a JSON list"),
        ({"aux_layers": [1, 3, 8]}, "0 to 7"),
        ({"aux_layers": [3, 1, 5]}, "increasing"),
        ({"aux_layers": "1,2,3"}, "expected a list"),
        ({"hidden_size": 128}, "must have its base's, 64"),
        ({"vocab_size": 32}, "use draft_vocab"),
        ({"intermediate_size": -1}, "from 1 to"),
        ({"num_attention_heads": 5}, "divisor of 64"),
        ({"num_key_value_heads": 3}, "divisor of the 4 heads"),
        ({"head_dim": 15}, "even head size"),
        ({"rope_theta": math.nan}, "positive number"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "cannot use"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3 with factor, low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": [object()]}}, "expected a dict"),
        ({"rms_norm_eps": 10**400}, "positive number"),
    ],
)
def test_a_mistaken_option_is_refused_at_the_call(base, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(base).add_draft_head(**options)


def test_other_content_in_the_heads_folder_is_not_overwritten(base):
    (base / "draft").mkdir()
    (base / "draft/config.json").write_text("{}")
    assert "draft/config.json" in Checkpoint.open(base).explain().left_behind
    with pytest.raises(RefusedError, match=r"draft/config\.json"):
        Checkpoint.open(base).add_draft_head().explain(copy="draft/*")


def test_a_head_larger_than_the_cap_is_written_under_it(tmp_path):
    base = write_sparse_llama(tmp_path / "base", hidden=1024, mlp=28672, vocabulary=128256, layers=80)
    run = write_head(base, tmp_path / "head", "--draft-vocab", write_scattered_ids(tmp_path / "ids.json", 128256))
    assert run.peak_mib < CAP_MIB < (tmp_path / "head/model.safetensors").stat().st_size / 2**20


@pytest.mark.parametrize(("format", "key"), [("fp8-block", "modules_to_not_convert"), ("nf4", "llm_int8_skip_modules")])
def test_other_configs_do_not_claim_an_embedded_head(base, format, key):
    source = Checkpoint.open(base).quantize(format, block_size=32)
    result = source.add_draft_head(layout="modelopt")
    modules = {name.removesuffix(".weight") for name in set(result) - set(source) if len(result[name].shape) == 2}
    assert modules and modules <= set(result.config["quantization_config"][key])

"""`keep_layers`, `resize_vocab` and `text_only`, against the same edits made to a loaded model."""

import functools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.containers.gguf.models import write_llama
from tests.steps.edit import sweep
from tests.support import (
    MTP,
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_config,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
    write_with_mtp,
)

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

EDITS = ["layers-reorder", "vocabulary-grow", "vocabulary-shrink", "load_into", "extract_lora"]
SAMPLE = [
    *((model_type, case) for model_type in ("llama", "qwen3_moe", "gpt_oss", "gemma3", "qwen3_vl") for case in EDITS),
    *((model_type, "text_only") for model_type in ("gemma3", "qwen3_vl", "qwen3_vl_moe")),
    *(("gpt2", case) for case in ("layers-cut", "extract_lora")),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return sweep.saved(model_type, folder), folder

    return save


@pytest.mark.parametrize(("model_type", "case"), SAMPLE)
def test_an_edit_gives_the_logits_of_the_same_edit_in_memory(saved, tmp_path, model_type, case):
    sweep.run_case(case, *saved(model_type), tmp_path / "out")


def test_layers_keep_their_kind_of_attention_where_the_config_only_implies_it(saved, tmp_path):
    """As in the published configs of Gemma 3, which have a period and no list."""
    _, folder = saved("gemma3")
    config = read_config(folder)
    text = {key: value for key, value in config["text_config"].items() if "layer_types" not in key}
    text |= {"sliding_window_pattern": 2, "sliding_window": 3}
    source = write_checkpoint(tmp_path / "in", read_tensors(folder), config | {"text_config": text})
    model = sweep.loaded(type(saved("gemma3")[0]), source)
    sweep.check_layers(model, source, tmp_path / "out", [1, 2, 3])
    kinds = read_config(tmp_path / "out")["text_config"]["layer_types"]
    assert kinds == ["full_attention", "sliding_attention", "full_attention"]


def test_edits_of_a_quantized_multimodal_model_equal_those_of_its_decoded_form(saved, tmp_path):
    def edit(checkpoint):
        return checkpoint.keep_layers([3, 0, 0]).resize_vocab(520).text_only()

    quantized = Checkpoint.open(saved("gemma3")[1]).quantize("int8", exclude="language_model.*layers.3.mlp")
    expected = sweep.reloaded(edit(quantized.dequantize()), tmp_path / "dense")
    sweep.assert_same_outputs(sweep.reloaded(edit(quantized), tmp_path / "out"), expected)


def mixed(model):
    """Layer 0 has a dense MLP, layer 1 is INT8, and the rest is INT4, so the config names layers by number."""
    return model.quantize("int8", include="layers.1").quantize("int4", exclude=["layers.0.mlp", "layers.1"])


@pytest.mark.parametrize(
    "quantize",
    [mixed, lambda model: model.quantize("fp8-block", exclude="layers.2"), lambda model: model.quantize("nf4")],
    ids=["mixed", "fp8-block", "nf4"],
)
def test_the_quantization_config_follows_the_layers(tmp_path, quantize):
    source = Checkpoint.open(write_checkpoint(tmp_path / "dense", *llama_tensors(layers=4)))
    quantize(source).save(tmp_path / "in")
    order = [2, 1, 0, 1, 3, 0]
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--layers", "2,1,0-1,3,0"]) == 0
    out = Checkpoint.open(tmp_path / "out")
    assert out.check().ok and out.check().loaders == Checkpoint.open(tmp_path / "in").check().loaders
    assert_same_bits(computed(out.dequantize()), computed(quantize(source).dequantize().keep_layers(order)))
    quantize(source).keep_layers(order).save(tmp_path / "chained")
    assert_same_bits(read_tensors(tmp_path / "chained"), read_tensors(tmp_path / "out"))

    model = load_model(tmp_path / "in")
    logits(model)  # compressed-tensors decodes on the first call, and takes no layer twice.
    model.model.layers = torch.nn.ModuleList(model.model.layers[old] for old in order)
    model.config.num_hidden_layers = len(order)
    model.config.use_cache = False
    assert torch.equal(logits(load_model(tmp_path / "out")), logits(model))


@pytest.mark.parametrize(
    "pattern", ["model.layers.1", r"re:.*layers\.(0|1)\..*", "re:model.layers.[01].*", r"re:.*\.1\.mlp"]
)
def test_a_skip_list_of_any_spelling_does_not_go_stale(tmp_path, pattern):
    source = Checkpoint.open(write_checkpoint(tmp_path / "dense", *llama_tensors(layers=3)))
    source.quantize("fp8", include="layers.2").save(tmp_path / "in")
    config = read_config(tmp_path / "in")
    config["quantization_config"]["ignore"] = ["lm_head", r"re:.*layers\.\d+\.mlp\.gate$", pattern]
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    ignored = Checkpoint.open(tmp_path / "in").keep_layers([0, 2, 1]).config["quantization_config"]["ignore"]
    assert ignored[:2] == config["quantization_config"]["ignore"][:2] and pattern not in ignored
    assert "model.layers.2.mlp.up_proj" in ignored and not any("layers.1" in entry for entry in ignored)


@settings(max_examples=15)
@given(first=st.lists(st.integers(-3, 2), min_size=1, max_size=5), picks=st.lists(st.integers(0, 99), min_size=1))
def test_two_selections_are_one(first, picks):
    tensors, config = llama_tensors(hidden=8, mlp=8, layers=3, vocabulary=8)
    lists = {"layer_types": ["a", "b", "c"], "mlp_only_layers": [1], "eos_token_id": [5, 6, 7]}
    model = Checkpoint.from_tensors(tensors, config=config | lists)
    second = [pick % len(first) for pick in picks[:6]]
    order = [first[index] % 3 for index in second]
    twice = model.keep_layers(first).keep_layers(second)
    assert_same_bits(computed(twice), computed(model.keep_layers(order)))
    assert twice.config == config | {
        "num_hidden_layers": len(order),
        "layer_types": ["abc"[old] for old in order],
        "mlp_only_layers": [new for new, old in enumerate(order) if old == 1],
        "eos_token_id": [5, 6, 7],
    }


def test_multi_token_layers_follow_the_layers_and_the_vocabulary(tmp_path):
    edited = Checkpoint.open(write_with_mtp(tmp_path / "in")).keep_layers([1]).resize_vocab(100)
    assert torch.equal(edited["model.layers.1.eh_proj.weight"].torch(), MTP["model.layers.2.eh_proj.weight"])
    assert edited["model.layers.1.shared_head.head.weight"].shape == (100, 128)
    assert edited["model.layers.1.embed_tokens.weight"].shape == (100, 128)
    assert edited.check().contradictions == []


@pytest.mark.parametrize(
    ("changes", "order", "message"),
    [
        ({}, [], "expected the numbers of layers"),
        ({}, "0-1", "expected the numbers of layers"),
        ({}, [0, 4], "has layers 0 to 3, and no layer 4"),
        ({}, [0] * 10_001, "the limit is 10000"),
        ({"first_k_dense_replace": 1}, [1, 0], "first_k_dense_replace is 1"),
        ({"attn_layer_period": 2}, [0, 2], "Move layers by multiples of 2"),
        ({"special_layer_ids": [2]}, [1, 2], r"special_layer_ids is \[2\]"),
        ({"num_kv_shared_layers": 2}, [0, 1], "ties this model's layers to one another"),
        ({"is_encoder_decoder": True}, [0], "several lists of layers"),
    ],
)
def test_an_order_that_no_config_describes_is_refused(changes, order, message):
    tensors, config = llama_tensors(hidden=8, mlp=8, layers=4, vocabulary=8)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.from_tensors(tensors, config=config | changes).keep_layers(order)


def test_a_model_of_an_unknown_type_is_edited_by_its_names():
    tensors, config = llama_tensors(layers=3)
    edited = Checkpoint.from_tensors(tensors, config=config | {"model_type": "novel"}).keep_layers([2]).resize_vocab(99)
    assert (edited.config["num_hidden_layers"], edited.config["vocab_size"], len(edited)) == (1, 99, 12)
    assert len(edited["lm_head.weight"]) == 99 and "unknown" in str(edited.explain())
    with pytest.raises(RefusedError, match="no model type 'novel'"):
        edited.text_only()


def test_a_draft_head_must_go_first(tmp_path):
    model = Checkpoint.open(write_checkpoint(tmp_path / "in", *llama_tensors(layers=8))).add_draft_head()
    for edit in (lambda: model.keep_layers([0]), lambda: model.resize_vocab(100)):
        with pytest.raises(RefusedError, match=r"has a draft head \(draft/\)"):
            edit()


def test_the_mean_row_is_exact_under_any_cap(tmp_path):
    table = weights(20_000, 512) + 0.01
    source = write_checkpoint(tmp_path / "in", {"embed_tokens.weight": table}, {"vocab_size": len(table)})
    job = Checkpoint.open(source).resize_vocab(20_100)
    job.save(tmp_path / "roomy")
    job.save(tmp_path / "tight", max_memory=job.explain().min_memory, threads=1)
    assert read_files(tmp_path / "roomy") == read_files(tmp_path / "tight")
    expected = torch.cat([table, table.double().mean(0).float().bfloat16().expand(100, -1)])
    assert_same_bits(read_tensors(tmp_path / "tight"), {"embed_tokens.weight": expected})


def test_a_quantized_head_keeps_its_values(llama, tmp_path):
    quantized = Checkpoint.open(llama).quantize("int8", include=["*_proj", "lm_head"])
    quantized.save(tmp_path / "in")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--resize-vocab", "128"]) == 0
    assert Checkpoint.open(tmp_path / "out").check().ok
    assert torch.equal(logits(load_model(tmp_path / "out"))[..., :96], logits(load_model(tmp_path / "in")))


def test_cutting_off_special_tokens_is_a_hazard(llama, tmp_path):
    model = Checkpoint.open(llama).with_config({"pad_token_id": 95, "eos_token_id": [2, 90]})
    with pytest.raises(RefusedError, match=r"ids from 80 up.*eos_token_id \[2, 90\]"):
        model.resize_vocab(80).save(tmp_path / "out")
    assert model.resize_vocab(91).explain().warnings == []
    (llama / "vocab.txt").write_text("\n".join(f"t{number}" for number in range(93)))
    with pytest.raises(RefusedError, match="the tokenizer's 't91', the tokenizer's 't92' needs"):
        Checkpoint.open(llama).resize_vocab(91).explain()
    with pytest.warns(LazyCkptWarning, match="Allowed: tokenizer-mismatch"):
        model.resize_vocab(80).save(tmp_path / "out", allow="tokenizer-mismatch")
    load_model(tmp_path / "out")
    with pytest.raises(RefusedError, match="expected a number of tokens"):
        model.resize_vocab(0)


def test_text_only_leaves_the_processor_and_keeps_its_template(saved, llama, tmp_path):
    _, folder = saved("qwen3_vl")
    source = write_checkpoint(tmp_path / "in", read_tensors(folder), read_config(folder))
    (source / "preprocessor_config.json").write_text("{}")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ é }}"}))
    assert main(["convert", str(source), str(tmp_path / "out"), "--text-only"]) == 0
    files = read_files(tmp_path / "out")
    assert sorted(files) == ["chat_template.jinja", "config.json", "lazyckpt.json", "model.safetensors"]
    assert files["chat_template.jinja"].decode() == "{{ é }}"
    with pytest.raises(RefusedError, match="a llama model has no language model as a part"):
        Checkpoint.open(llama).text_only()


def test_an_older_config_without_a_text_section_is_edited_at_its_top(tmp_path):
    """As Qwen2.5-VL was published."""
    whole = sweep.saved("qwen2_5_vl", tmp_path / "new")
    config = read_config(tmp_path / "new")
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    del text["layer_types"]
    older = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    source = write_checkpoint(tmp_path / "old", read_tensors(tmp_path / "new"), text | config | older)
    for case in ("layers-reorder", "vocabulary-grow", "text_only"):
        sweep.run_case(case, whole, source, tmp_path / case)


def test_single_quantized_experts_go_to_the_text_class_as_they_are(saved):
    model = Checkpoint.open(saved("qwen3_vl_moe")[1])
    text = model.quantize("int8", target="vllm").text_only()
    assert text.check().ok
    rounded = model.text_only().fake_quantize("int8", group_size=32)  # As chosen for vLLM, to span two GPUs.
    assert_same_bits(computed(text.dequantize()), computed(rounded))


def test_a_resized_dense_head_in_place_of_a_quantized_one_changes_both_settings(llama):
    quantized = Checkpoint.open(llama).quantize("int8", include=["*_proj", "lm_head"])
    edited = quantized.with_tensors(dict.fromkeys(("lm_head.weight", "model.embed_tokens.weight"), weights(50, 128)))
    assert edited.config["vocab_size"] == 50 and "lm_head" in edited.config["quantization_config"]["ignore"]


def test_a_setting_of_the_quantization_that_goes_by_layer_is_refused(llama, tmp_path):
    Checkpoint.open(llama).quantize("fp8").save(tmp_path / "in")
    config = read_config(tmp_path / "in")
    config["quantization_config"]["dynamic"] = {r"-:.*layers\.1\..*": {}}
    (tmp_path / "in" / "config.json").write_text(json.dumps(config))
    with pytest.raises(RefusedError, match="the dynamic of the quantization config picks layers by number"):
        Checkpoint.open(tmp_path / "in").keep_layers([1, 0])


def test_mlxs_settings_for_single_layers_follow_them(llama, tmp_path):
    """Four bits in groups of 64 and eight in groups of 32 differ in no shape that would give a mistake away."""
    model = Checkpoint.open(llama).quantize("mlx", bits=8, group_size=32, include="layers.0.mlp")
    model = model.quantize("mlx", include=["self_attn", "layers.1.mlp"])
    model.keep_layers([1, 0, 0]).save(tmp_path / "out")
    found = Checkpoint.open(tmp_path / "out").dequantize()
    assert_same_bits(computed(found), computed(model.dequantize().keep_layers([1, 0, 0])))


def test_a_gguf_is_edited_and_merged_as_its_decoded_form_is(tmp_path):
    write_llama(tmp_path / "dense", 128, 256)
    Checkpoint.open(tmp_path / "dense").quantize("q8_0").save(tmp_path / "in.gguf")
    model = Checkpoint.open(tmp_path / "in.gguf")
    size = model.config["vocab_size"] + 8
    model.keep_layers([1, 0, 0]).resize_vocab(size).save(tmp_path / "out.gguf")
    expected = model.dequantize().keep_layers([1, 0, 0]).resize_vocab(size)
    assert_same_bits(
        computed(Checkpoint.open(tmp_path / "out.gguf").dequantize("bfloat16").cast("bfloat16")),
        computed(expected.cast("bfloat16")),
    )
    assert model.merge(tmp_path / "dense").verify(tmp_path / "dense", max_error=0.01).ok

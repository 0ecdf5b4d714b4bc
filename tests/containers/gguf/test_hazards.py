"""A GGUF that llama.cpp would misread is refused, and `check` says the same beforehand."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, processors

from lazyckpt import Checkpoint, HazardError
from tests import llama_cpp
from tests.containers.gguf.models import IDS, distance, transformers_logits, write_llama, write_model
from tests.support import read_config, read_tensors, weights, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
EMBEDDING = "model.embed_tokens.weight"


def assert_refused(checkpoint, folder, name, said):
    with pytest.raises(HazardError, match=said) as refusal:
        checkpoint.save(folder / "refused.gguf")
    assert refusal.value.hazards == [name] and not (folder / "refused.gguf").exists()
    assert not checkpoint.check(target="llama.cpp")


def test_an_ignored_window_becomes_the_context(tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source", 64, 64, model_type="mistral", sliding_window=16))
    assert "states its 16 tokens as the context" in str(source.save(tmp_path / "m.gguf").plan)
    assert llama_cpp.read(tmp_path / "m.gguf")[0]["llama.context_length"] == 16


def with_two_start_tokens(tokenizer, folder):
    ends = [("<|start|>", 1), ("<|end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> <|end|> $A", special_tokens=ends)


def with_an_end_token_in_one_file(tokenizer, folder):
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    (folder / "tokenizer_config.json").write_text('{"add_eos_token": true, "eos_token": "<|end|>"}')


def with_many_stops(tokenizer, folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 40, 41, 42]}))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tokenizer, _: tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)]), "spaces beside <mask>"),
        (lambda tokenizer, _: tokenizer.add_tokens([AddedToken("levy", single_word=True)]), "levy within words"),
        (with_two_start_tokens, "at most one token at each end"),
        (with_an_end_token_in_one_file, "add_eos_token"),
        (with_many_stops, "at most three stop tokens"),
    ],
)
def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(tmp_path, change, said):
    source = write_llama(tmp_path / "source", 8, 8, 1)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    change(tokenizer, source)
    tokenizer.save(str(source / "tokenizer.json"))
    assert_refused(Checkpoint.open(source), tmp_path, "tokenizer-mismatch", said)


def test_a_stop_token_that_llama_cpp_knows_by_its_text_leaves_its_key_to_another(tmp_path):
    source = write_llama(tmp_path / "source", 8, 8, 1)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(source / "tokenizer.json"))
    stops = [2, tokenizer.token_to_id("<|im_end|>"), 40, 41]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    keys, _ = llama_cpp.read(tmp_path / "m.gguf")
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [2, 40, 41]


@pytest.mark.parametrize(
    ("model_type", "layers", "said"),
    [("deepseek_v3", [0] + [1] * 26, "for a Lite one"), ("gemma3_text", [0, 1, 2], "full attention")],
)
def test_a_depth_that_llama_cpp_cannot_load_is_refused(tmp_path, model_type, layers, said):
    source = Checkpoint.open(write_model(tmp_path / "source", model_type))
    assert_refused(source.keep_layers(layers), tmp_path, "unloadable", said)


def test_weights_in_a_subfolder_are_left_out_only_on_request(tmp_path):
    source = write_llama(tmp_path / "source", 64, 64)
    write_checkpoint(source / "2_Dense", {"linear.weight": weights(8, 64)}, {"in_features": 64})
    assert_refused(Checkpoint.open(source), tmp_path, "unused-weights", r"--drop '2_Dense/\*'")
    assert Checkpoint.open(source).drop("2_Dense/*").save(tmp_path / "m.gguf").warnings == []


def with_head(folder, model_type, offset):
    source = write_model(folder, model_type, tie_word_embeddings=True)
    tensors = read_tensors(source)
    head = tensors[EMBEDDING].clone()
    head[-1] += offset
    return write_checkpoint(source, tensors | {"lm_head.weight": head}, read_config(source))


def test_a_stored_head_that_differs_from_its_tied_embedding_is_kept_or_refused(tmp_path):
    llama = with_head(tmp_path / "llama", "llama", 1)
    Checkpoint.open(llama).save(tmp_path / "llama.gguf")
    assert distance(llama_cpp.logits(tmp_path / "llama.gguf", IDS), transformers_logits(llama)) < 1e-4

    Checkpoint.open(with_head(tmp_path / "copy", "gemma2", 0)).quantize("q8_0").save(tmp_path / "copy.gguf")
    apart = Checkpoint.open(with_head(tmp_path / "apart", "gemma2", 1))
    for checkpoint in (apart, apart.quantize("q8_0")):
        with pytest.raises(HazardError, match="--allow untied-head"):
            checkpoint.save(tmp_path / "apart.gguf", overwrite=True)
    assert not (tmp_path / "apart.gguf").exists()


def test_a_forgotten_rope_base_is_refused_until_it_is_set(tmp_path):
    rope = {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    folder = write_llama(tmp_path / "source", 64, 64, **rope)
    config = {key: value for key, value in read_config(folder).items() if key != "rope_theta"}
    source = Checkpoint.open(write_checkpoint(folder, read_tensors(folder), config))
    assert_refused(source.quantize("q8_0"), tmp_path, "config-mismatch", "--set rope_theta=500000.0")
    source.with_config({"rope_theta": 5e5}).save(tmp_path / "m.gguf")
    keys, _ = llama_cpp.read(tmp_path / "m.gguf")
    assert (keys["llama.rope.freq_base"], keys["llama.rope.scaling.factor"]) == (5e5, 2)


@pytest.mark.parametrize(("decoder", "expected"), [({"added_tokens_decoder": {}}, None), ({}, 2)])
def test_a_null_special_token_is_read_as_transformers_reads_it(tmp_path, decoder, expected):
    from transformers import AutoTokenizer

    folder = write_llama(tmp_path / "source", 64, 64)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": None, **decoder}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text('{"pad_token": "<|end|>"}')
    Checkpoint.open(folder).save(tmp_path / "m.gguf")
    keys, _ = llama_cpp.read(tmp_path / "m.gguf")
    assert keys.get("tokenizer.ggml.padding_token_id") == AutoTokenizer.from_pretrained(folder).pad_token_id == expected

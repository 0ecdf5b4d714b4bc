"""`with_config` either changes what transformers reads, or is refused."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING, GenerationConfig

from lazyckpt import Checkpoint, HazardError

BASE = 5e5
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SPELLINGS = [
    {"rope_theta": BASE},
    {"rope_theta": BASE, "rope_scaling": LINEAR},
    {"rope_parameters": {"rope_type": "default", "rope_theta": BASE}},
    {"rope_parameters": {**LINEAR, "rope_theta": BASE}},
    {"rope_parameters": {**LINEAR, "rope_theta": BASE}, "rope_theta": BASE, "rope_scaling": LINEAR},
]
EDITS = [
    ("rope_theta", 7e4),
    ("rope_parameters.rope_theta", 9e4),
    ("rope_scaling", YARN),
    ("rope_scaling", None),
    ("rope_parameters", YARN),
    ("rope_parameters", {**LINEAR, "rope_theta": 3e4}),
]


def configured(**config):
    return Checkpoint.from_tensors({"a": torch.ones(1)}, config=config)


def as_read(checkpoint):
    return CONFIG_MAPPING[checkpoint.config["model_type"]].from_dict(checkpoint.config)


def refusal_of(checkpoint):
    try:
        checkpoint.explain("out.safetensors")
    except HazardError as error:
        return str(error)
    return None


@settings(max_examples=150)
@given(
    st.sampled_from(["llama", "qwen3", "glm4"]),
    st.sampled_from(SPELLINGS),
    st.lists(st.sampled_from(EDITS), max_size=3),
)
def test_rope_is_set_in_any_spelling_and_keeps_what_was_not_set(model_type, spelling, edits):
    checkpoint = configured(model_type=model_type, **spelling)
    expected = as_read(checkpoint).rope_parameters
    for key, value in edits:
        checkpoint = checkpoint.with_config({key: value})
        kept = {name: expected[name] for name in ("rope_theta", "partial_rotary_factor") if name in expected}
        is_base = key.endswith("rope_theta")
        expected = expected | {"rope_theta": value} if is_base else kept | (value or {"rope_type": "default"})
    assert as_read(checkpoint).rope_parameters == expected
    assert checkpoint.config.get("rope_theta", expected["rope_theta"]) == expected["rope_theta"]
    assert refusal_of(checkpoint) is None


@pytest.mark.parametrize("is_older", [True, False])
def test_rope_by_type_of_layer(is_older):
    text = {"model_type": "gemma3_text", "rope_theta": BASE, "rope_local_base_freq": 2e4}
    text = text if is_older else CONFIG_MAPPING["gemma3_text"].from_dict(text).to_dict()
    edits = {"text_config.rope_scaling": LINEAR, "text_config.rope_local_base_freq": 3e4}
    assert as_read(
        configured(model_type="gemma3", text_config=text).with_config(edits)
    ).text_config.rope_parameters == {
        "full_attention": {**LINEAR, "rope_theta": BASE},
        "sliding_attention": {"rope_type": "default", "rope_theta": 3e4},
    }


def test_a_config_of_transformers_4_gets_a_new_scaling_in_its_own_spelling_too():
    config = configured(model_type="llama", rope_theta=BASE).with_config({"rope_parameters": YARN}).config
    assert (config["rope_scaling"], config["rope_theta"]) == (YARN, BASE)


def test_a_key_of_the_text_config_is_set_where_transformers_4_wrote_it():
    checkpoint = configured(model_type="qwen2_5_vl", hidden_size=64).with_config({"text_config.rms_norm_eps": 0.1})
    found = as_read(checkpoint).text_config
    assert (found.hidden_size, found.rms_norm_eps) == (64, 0.1)


def test_another_spelling_of_a_key_follows():
    found = as_read(
        configured(model_type="gpt2", n_head=2, dtype="float32").with_config(
            {"num_attention_heads": 4, "torch_dtype": "float16"}
        )
    )
    assert (found.n_head, found.dtype) == (4, torch.float16)


FULL = ["full_attention"] * 2


@pytest.mark.parametrize(
    ("config", "edit", "why"),
    [
        ({"model_type": "llama"}, {"rope_thta": 1.0}, "no such setting, though it has rope_theta"),
        ({"model_type": "llama"}, {"temperature": 0.7}, "no such setting"),
        ({"model_type": "llama"}, {"rope_scaling.factor": 4.0}, "does not read factor"),
        ({"model_type": "llama"}, {"rope_parameters.rope_thta": 4.0}, "does not read rope_thta"),
        ({"model_type": "gemma2"}, {"hidden_act": "relu"}, "though it has hidden_activation"),
        ({"model_type": "gpt_oss"}, {"hidden_act": "relu"}, "no layer of this model type reads it"),
        ({"model_type": "qwen2"}, {"sliding_window": 64}, "only with use_sliding_window"),
        ({"model_type": "gemma3_text", "layer_types": FULL}, {"sliding_window_pattern": 2}, "layer_types overrules"),
        ({"model_type": "gemma3", "text_config": {}}, {"sliding_window": 64}, "own is text_config.sliding_window"),
        ({"model_type": "gemma3_text"}, {"rope_parameters": {"rope_theta": 5e5}}, "RoPE for each type of layer"),
        ({"model_type": "gemma3_text"}, {"rope_parameters.rope_theta": 5e5}, "RoPE for each type of layer"),
    ],
)
def test_a_setting_that_transformers_would_ignore_is_refused(config, edit, why):
    assert why in refusal_of(configured(**config).with_config(edit))


@pytest.mark.parametrize(
    ("config", "edit"),
    [
        ({"model_type": "llama"}, {"max_position_embeddings": 8192, "use_cache": False, "hidden_act": "silu"}),
        ({"model_type": "llama"}, {"num_key_value_heads": 32, "head_dim": 128}),
        ({"model_type": "qwen2"}, {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}),
        ({"model_type": "llama", "auto_map": {}}, {"of_its_own_code": 1}),
        ({"model_type": "of_remote_code"}, {"anything": 1}),
    ],
)
def test_a_setting_that_takes_effect_or_holds_already_passes(config, edit):
    assert refusal_of(configured(**config).with_config(edit)) is None


def test_a_stop_token_reaches_the_generation_config_which_generate_prefers(llama, tmp_path):
    (llama / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "max_new_tokens": 9}))
    Checkpoint.open(llama).with_config({"eos_token_id": [7, 2]}).save(tmp_path / "out")
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.eos_token_id, generation.max_new_tokens) == ([7, 2], 9)

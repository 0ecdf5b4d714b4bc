"""A config's settings, judged by the config objects that transformers makes of it."""

import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING
from transformers.configuration_utils import _LEGACY_LAYER_TYPE_REMAP

from lazyckpt.architectures.settings import RENAMED_LAYER_TYPES, ModelSettings, is_same
from lazyckpt.architectures.settings_rope import with_rope_key
from lazyckpt.architectures.settings_table import SETTINGS_TABLE, schema_of
from tools.settings_table import built, generated, plain, value_in

COMMON = [
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma2", "gemma3_text", "phi3", "olmo3"),
    *("smollm3", "glm4", "deepseek_v3", "gpt_oss", "gpt2", "gpt_neox", "granitemoe", "bert", "t5", "cohere2"),
]
# These rewrite a key that a config states, or hold whole configs outside their sections.
IRREGULAR = ["dory", "hrm_text", "longcat_flash", "rag"]
OTHERS = [name for name in CONFIG_MAPPING.keys() if name not in COMMON + IRREGULAR and schema_of(name)]  # noqa: SIM118
MODEL_TYPES = [*COMMON, *(pytest.param(name, marks=pytest.mark.sweep) for name in OTHERS)]
YARN = {"factor": 4.0, "original_max_position_embeddings": 512}
OLDER_ROPES = [{}, {"rope_theta": 5e4}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_theta": 7e4}]


def test_the_table_is_what_the_installed_transformers_gives():
    table = json.loads(SETTINGS_TABLE.read_text())
    fresh = generated(["llama", "qwen2", "gemma3", "gpt2", "exaone"])
    assert plain(fresh) == {name: table[name] for name in fresh}


@pytest.mark.parametrize("model_type", ["exaone", "internlm3", "iquestcoder", "sarvam_mla", "sarvam_moe", "param2moe"])
def test_a_type_that_runs_on_the_code_of_another_has_that_ones_settings(model_type):
    usual = ModelSettings({"model_type": model_type})
    changed = ModelSettings({"model_type": model_type, "rms_norm_eps": 0.1, "hidden_act": "relu"})
    assert {difference.key for difference in usual.differences(changed)} == {"rms_norm_eps", "hidden_act"}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_an_omitted_key_has_the_value_that_transformers_gives_it(model_type):
    depth = schema_of(model_type).aliases.get("num_hidden_layers", "num_hidden_layers")
    for stated in ({}, {depth: 7}):
        if (config := built(CONFIG_MAPPING[model_type], stated)) is None:
            continue
        found = ModelSettings({"model_type": model_type, **stated})
        # These three are compared by what they compute, below.
        keys = {key for key in found if "." not in key} - {"model_type", "rope_parameters", "sliding_window"}
        keys = {key for key in keys if key in vars(config) and key not in stated}
        config.allow_global_per_layer_attribute_access = True  # Or it hides a setting that some layers override.
        assert {key: found[key] for key in keys} == {key: value_in(config, key) for key in keys}


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_config_has_the_same_settings_once_transformers_has_saved_it_again(model_type):
    for stated in OLDER_ROPES if schema_of(model_type).rope else [{}]:
        if (config := built(CONFIG_MAPPING[model_type], stated)) is not None:
            saved = json.loads(config.to_json_string(use_diff=False))
            assert ModelSettings({**stated, "model_type": saved["model_type"]}).differences(ModelSettings(saved)) == []


@pytest.mark.parametrize(
    "older",
    [
        {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
        {"model_type": "zamba2", "num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"]},
        {"model_type": "gemma", "hidden_act": "gelu"},
        {"model_type": "paligemma", "text_config": {"model_type": "gemma"}},
        {"model_type": "minimax_m2", "rotary_dim": 64, "head_dim": 128},
        {"model_type": "mimo_v2_flash", "sliding_window": 128, "sliding_window_size": 128},
        {"model_type": "llama4_text", "no_rope_layers": []},
        {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_ff_dim": 96},
        {"model_type": "nemotron_h", "num_hidden_layers": 3, "hybrid_override_pattern": "M*-"},
        {"model_type": "gemma4_text", "attention_k_eq_v": True, "num_global_key_value_heads": 2, "global_head_dim": 64},
        {"model_type": "gemma4_vision", "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_value_that_transformers_rewrites_on_loading_is_no_difference(older):
    saved = json.loads(CONFIG_MAPPING[older["model_type"]].from_dict(plain(older)).to_json_string())
    assert ModelSettings(older).differences(ModelSettings(saved)) == []


def test_the_older_names_of_layers_are_those_that_transformers_knows():
    assert RENAMED_LAYER_TYPES == _LEGACY_LAYER_TYPE_REMAP


@pytest.mark.parametrize(
    ("model_type", "change", "key"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_theta": 5e5}, "rope_parameters"),
        ("llama", {"rope_scaling": {"type": "yarn", **YARN}}, "rope_parameters"),
        ("granite", {"attention_multiplier": 0.5}, "attention_multiplier"),
        ("gemma3_text", {"rope_local_base_freq": 5e4}, "rope_parameters"),
        ("gemma3_text", {"sliding_window_pattern": 2}, "layer_types"),
        ("gemma3", {"text_config": {"query_pre_attn_scalar": 4}}, "text_config.query_pre_attn_scalar"),
        ("lfm2", {"full_attn_idxs": [1]}, "layer_types"),
        ("nemotron_h", {"hybrid_override_pattern": "M*E-"}, "layers_block_type"),
        ("mistral", {"sliding_window": 64}, "sliding_window"),
        ("of_remote_code", {"scale_depth": 2.0}, "scale_depth"),
    ],
)
def test_a_change_of_the_arithmetic_is_a_difference(model_type, change, key):
    plain_config = {"model_type": model_type, "text_config": {}, "scale_depth": 1.4}
    found = ModelSettings(plain_config).differences(ModelSettings(plain_config | change))
    assert [difference.key for difference in found] == [key]


@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": False, "attention_dropout": 0.1, "torch_dtype": "float16", "eos_token_id": 7},
        {"max_position_embeddings": 131072},
        {"sliding_window": 512, "max_window_layers": 2, "use_sliding_window": False},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}, "rope_scaling": None},
        {"head_dim": 128, "num_key_value_heads": None},
    ],
)
def test_what_computes_alike_is_no_difference(change):
    config = {"model_type": "qwen2"}
    assert ModelSettings(config).differences(ModelSettings(config | change)) == []


def test_the_rope_of_step3p5s_sliding_layers_is_compared():
    def with_base(theta):
        rope = {"full_attention": {"rope_theta": 5e6}, "sliding_attention": {"rope_theta": theta}}
        layers = {"num_hidden_layers": 2, "layer_types": list(rope)}
        return ModelSettings({"model_type": "step3p5", **layers, "rope_parameters": rope})

    assert [difference.key for difference in with_base(1e4).differences(with_base(5e4))] == ["rope_parameters"]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["yarn", "su", "full_attention", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "rope_type", "factor", "full_attention", "model_type"]), inner)
    ),
)
KEYS = st.sampled_from(
    [
        *(
            "rope_scaling",
            "rope_parameters",
            "rope_theta",
            "layer_types",
            "num_hidden_layers",
            "hidden_size",
            "id2label",
        ),
        *("num_attention_heads", "sliding_window_pattern", "text_config", "max_position_embeddings", "model_type"),
        "original_max_position_embeddings",
    ]
)


@settings(phases=[Phase.generate])
@given(st.sampled_from([*COMMON, "gemma3", "unknown"]), st.dictionaries(KEYS, JSON))
def test_any_json_has_settings_that_equal_themselves(model_type, stated):
    first, second = (ModelSettings(plain({"model_type": model_type, **stated})) for _ in range(2))
    assert is_same(dict(first), dict(second))


@pytest.mark.parametrize("order", [list, reversed])
def test_an_older_key_that_two_types_of_layer_share_keeps_the_value_of_those_that_always_heed_it(order):
    schemas = dict(order(list(schema_of("dots3_note_text").rope.items())))
    changed = with_rope_key({"rope_theta": 8e7}, schemas, "rope_scaling", {"rope_type": "linear", "factor": 2.0})
    assert changed["rope_theta"] == 8e7
    assert changed["rope_parameters"]["sliding_attention"]["rope_theta"] == 5e4

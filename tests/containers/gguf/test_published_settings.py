"""Configs as their publishers spell them, and the keys that other writers give those."""

import copy
import json

import pytest
from transformers import CONFIG_MAPPING

from lazyckpt.architectures.settings import is_same
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.reading import config_from_gguf
from tests.containers.gguf import published

AS_STATED = {
    **published.CONFIGS,
    "MiniMax-M2": {"model_type": "minimax_m2", "head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000},
    "MiniMax-M2 with the default head": {"model_type": "minimax_m2", "rotary_dim": 64},
}


def read_back(blueprint, **changed_keys):
    return config_from_gguf(blueprint.record.name, blueprint.keys | changed_keys, blueprint.tensor_names, {})


@pytest.mark.parametrize("name", AS_STATED)
def test_a_published_config_has_the_keys_that_it_has_once_transformers_has_saved_it(name):
    stated = AS_STATED[name]
    loaded = CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))
    assert is_same(Blueprint(stated).keys, Blueprint(json.loads(loaded.to_json_string(use_diff=False))).keys)


def test_minimax_m2_rotates_only_its_rotary_dim():
    assert Blueprint(AS_STATED["MiniMax-M2"]).keys["rope.dimension_count"] == 64


def test_a_phi3_whose_context_is_longer_than_its_window_is_read():
    """The converter writes Phi-3-mini-4k so."""
    blueprint = Blueprint({"model_type": "phi3", "max_position_embeddings": 4096, "sliding_window": 2047})
    assert blueprint.keys["context_length"] == 2047
    config = read_back(blueprint, context_length=4096)
    assert (config["max_position_embeddings"], config["sliding_window"]) == (4096, 2047)


def test_kimi_k2s_ramp_is_stated_and_comes_back():
    rope = {"type": "yarn", "factor": 32.0, "beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    blueprint = Blueprint({"model_type": "kimi_k2", "rope_scaling": rope})
    assert blueprint.record.deviation(blueprint.settings)[1] == "Run it with --yarn-beta-fast 1.0."
    assert read_back(blueprint)["rope_scaling"]["beta_fast"] == 1


def test_a_limit_beyond_float32_is_no_limit():
    config = published.CONFIGS["Nemotron-3-Nano-30B-A3B"]
    assert Blueprint(config | {"time_step_limit": [0.0, 1e308]}).keys == Blueprint(config).keys

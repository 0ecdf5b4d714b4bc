"""Configs as their publishers spell them, and the keys that other writers give those."""

import copy
import json

import pytest
from transformers import CONFIG_MAPPING

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.architectures.settings import is_same
from lazyckpt.namings.gguf.blueprint import Blueprint
from tests import llama_cpp
from tests.containers.gguf import published
from tests.containers.gguf.models import IDS, distance, transformers_logits, write_model
from tests.containers.gguf.sweep import TOLERANCE
from tests.support import read_config

AS_STATED = {
    **published.CONFIGS,
    "MiniMax-M2": {"model_type": "minimax_m2", "head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000},
    "MiniMax-M2 with the default head": {"model_type": "minimax_m2", "rotary_dim": 64},
}


@pytest.mark.parametrize("name", AS_STATED)
def test_a_published_config_has_the_keys_that_it_has_once_transformers_has_saved_it(name):
    stated = AS_STATED[name]
    loaded = CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))
    assert is_same(Blueprint(stated).keys, Blueprint(json.loads(loaded.to_json_string(use_diff=False))).keys)


def test_minimax_m2_rotates_only_its_rotary_dim(tmp_path):
    source = write_model(tmp_path / "source", "minimax_m2")
    expected, config = transformers_logits(source), read_config(source)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config.pop("partial_rotary_factor", None)
    (source / "config.json").write_text(json.dumps(config | {"rotary_dim": 16}))
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), expected) < TOLERANCE


def test_a_phi3_whose_context_is_longer_than_its_window_is_read(tmp_path):
    """The converter writes Phi-3-mini-4k so."""
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": 2047}
    source = write_model(tmp_path / "source", "phi3", **lengths, rope_parameters={"rope_type": "default"})
    back = Checkpoint.open(llama_cpp.convert(source, tmp_path / "theirs.gguf"))
    assert back.verify(source, max_error=0)
    assert {key: back.config[key] for key in lengths} == lengths


def test_kimi_k2s_ramp_is_a_hazard_and_comes_back(tmp_path):
    rope = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    source = Checkpoint.open(write_model(tmp_path / "source", "deepseek_v3", rope_parameters=rope))
    with pytest.raises(RefusedError, match="--yarn-beta-fast 1"):
        source.save(tmp_path / "m.gguf")
    with pytest.warns(match="beta_fast"):
        source.save(tmp_path / "m.gguf", allow=["misread"])
    assert Checkpoint.open(tmp_path / "m.gguf").config["rope_scaling"]["beta_fast"] == 1


def test_a_limit_beyond_float32_is_no_limit():
    config = published.CONFIGS["Nemotron-3-Nano-30B-A3B"]
    assert Blueprint(config | {"time_step_limit": [0.0, 1e308]}).keys == Blueprint(config).keys

"""Models whose layers differ: their published spellings and layouts, and where llama.cpp departs from transformers."""

import contextlib

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.reading import config_from_gguf
from tests import llama_cpp
from tests.containers.gguf import models, published
from tests.containers.gguf.models import IDS, distance, sampled, transformers_logits, write_model
from tests.containers.gguf.sweep import TOLERANCE
from tests.containers.gguf.tiny import recent
from tests.containers.gguf.tiny.decoders import YARN
from tests.support import read_config, read_tensors, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:The GGUF leaves out .* tower")


def assert_runs_alike(source, path):
    Checkpoint.open(source).save(path)
    expected = transformers_logits(source)
    assert distance(llama_cpp.logits(path, IDS), expected) < TOLERANCE
    Checkpoint.open(path).save(path.with_name("back"))
    assert distance(transformers_logits(path.with_name("back")), expected) < 1e-5


@pytest.mark.parametrize("name", published.CONFIGS)
def test_a_published_config_needs_no_option_and_comes_back(name):
    before = Blueprint(published.CONFIGS[name])
    assert not before.record.obstacle(before.settings) and not before.record.deviation(before.settings)
    config = config_from_gguf(before.record.name, before.keys, before.tensor_names, before.vectors, before.model_type)
    after = Blueprint(config)
    assert (after.keys, after.tensor_names) == (before.keys, before.tensor_names)
    for tensor, vector in before.vectors.items():
        np.testing.assert_allclose(after.vectors[tensor], vector, rtol=1e-5)


@pytest.mark.parametrize("model_type", sampled([*recent.SETTINGS, *recent.WRAPPERS], "deepseek_v4", "step3p7"))
def test_the_published_layout_of_the_way_back_gives_the_same_tensors(model_type, tmp_path):
    Checkpoint.open(write_model(tmp_path / "source", model_type)).save(tmp_path / "first.gguf")
    Checkpoint.open(tmp_path / "first.gguf").save(tmp_path / "back")
    Checkpoint.open(tmp_path / "back").save(tmp_path / "second.gguf")
    first, second = (llama_cpp.read(tmp_path / f"{name}.gguf")[1] for name in ("first", "second"))
    assert first.keys() == second.keys()
    for name, (_, _, data) in first.items():
        np.testing.assert_allclose(second[name][2], data, rtol=1e-6, atol=1e-7)


def test_a_nemotron_h_without_experts_is_given_by_letters(tmp_path):
    source = write_model(tmp_path / "source", "nemotron_h", layers_block_type=None, hybrid_override_pattern="M-*-")
    config = read_config(source) | {"hybrid_override_pattern": "M-*-"}
    del config["layers_block_type"]
    assert_runs_alike(write_checkpoint(source, read_tensors(source), config), tmp_path / "m.gguf")
    assert llama_cpp.read(tmp_path / "m.gguf")[0]["general.architecture"] == "nemotron_h"


def test_gemma4s_keys_in_layers_that_share_them_are_left_out_both_ways(tmp_path):
    source = write_model(tmp_path / "source", "gemma4_text")
    tensors = read_tensors(source)
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.2.self_attn.{name}.weight"] = tensors[f"model.layers.0.self_attn.{name}.weight"].clone()
    write_checkpoint(source, tensors, read_config(source))
    report = Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert report.plan.tensors["model.layers.2.self_attn.k_proj.weight"] == "left out, as the model never uses it"
    theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf")
    assert "blk.2.attn_k.weight" in llama_cpp.read(theirs)[1]
    assert Checkpoint.open(theirs).verify(source, max_error=0)


def test_a_ramp_that_llama_cpp_does_not_read_is_a_hazard(tmp_path):
    rope = recent.SETTINGS["laguna"]["rope_parameters"] | {recent.FULL: YARN | {"beta_fast": 4.0}}
    source = write_model(tmp_path / "source", "laguna", rope_parameters=rope)
    with pytest.raises(RefusedError, match="--yarn-beta-fast 4"):
        Checkpoint.open(source).save(tmp_path / "m.gguf")
    with pytest.warns(match="beta_fast"):
        Checkpoint.open(source).save(tmp_path / "m.gguf", allow=["misread"])
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)) > TOLERANCE
    assert Checkpoint.open(tmp_path / "m.gguf").config["rope_parameters"][recent.FULL]["beta_fast"] == 4


def test_qwen4s_indexer_agrees_wherever_the_unfinished_group_is_longest(tmp_path):
    """Elsewhere llama.cpp fills the rest of that group's room with tokens of the next best group."""
    source = write_model(tmp_path / "source", "qwen4_exp_text", indexer_budget=12)
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    found, expected = llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)
    assert distance(found[:15], expected[:15]) < TOLERANCE
    assert distance(found[2::4], expected[2::4]) < TOLERANCE
    assert distance(found[19::4], expected[19::4]) > TOLERANCE


def test_qwen4s_stored_hash_constants_decide_over_its_seed(tmp_path):
    source = write_model(tmp_path / "source", "qwen4_exp_text")
    tensors = read_tensors(source)
    tensors["model.layers.1.ple.ple_embedding.layer_multipliers"] = torch.tensor([2**54 + 1, 2**53 + 3, 12345])
    assert_runs_alike(write_checkpoint(source, tensors, read_config(source)), tmp_path / "m.gguf")


def test_deepseek_v4s_heavy_compression_begins_after_128_tokens(tmp_path, monkeypatch):
    ids = [(7 * position * position + 11 * position) % models.VOCABULARY for position in range(150)]
    monkeypatch.setattr("tests.settings_judge.IDS", ids)
    source = write_model(tmp_path / "source", "deepseek_v4")
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", ids)[128:], transformers_logits(source)[128:]) < TOLERANCE


def test_muse_glimmers_made_up_norms_must_all_agree():
    blueprint = Blueprint(models.settings_of("muse_glimmer"))
    vectors = {**blueprint.vectors, "blk.1.attn_k_norm.weight": np.full(32, 2, np.float32)}
    with pytest.raises(RefusedError, match=r"cannot express .*blk\.1\.attn_k_norm"):
        config_from_gguf("muse-glimmer", blueprint.keys, blueprint.tensor_names, vectors)


_JUNK = (
    None,
    -1,
    0,
    2**70,
    1e300,
    "x",
    True,
    [],
    [None],
    [[1]] * 4,
    ["x"] * 4,
    [-1] * 4,
    {"x": 1},
    {"full_attention": 1},
)


@pytest.mark.parametrize("model_type", sampled([*recent.SETTINGS, *recent.TEXT_SETTINGS], "gemma4_text", "step3p5"))
def test_junk_in_a_setting_or_a_key_is_taken_or_refused(model_type):
    config = models.settings_of(model_type)
    good = Blueprint(config)
    for junk in _JUNK:
        for name in sorted(good.settings.keys() - {"model_type"}):
            with contextlib.suppress(RefusedError):
                assert Blueprint(config | {name: junk}).places
        for name in good.keys:
            with contextlib.suppress(RefusedError):
                keys = good.keys | {name: junk}
                assert Blueprint(config_from_gguf(good.record.name, keys, good.tensor_names, good.vectors)).places


def test_deepseek_v4s_fp4_experts_are_repacked_as_the_converter_does(tmp_path):
    Checkpoint.open(write_model(tmp_path / "dense", "deepseek_v4")).save(tmp_path / "dense.gguf")
    source = tmp_path / "source"
    Checkpoint.open(tmp_path / "dense.gguf").save(source)
    tensors, generator = read_tensors(source), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if ".ffn.experts." in name]:
        rows, columns = tensors[name].shape
        tensors[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8, generator=generator)
        exponents = torch.randint(120, 124, (rows, columns // 32), dtype=torch.uint8, generator=generator)
        tensors[name.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
    published = {
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_key_value_heads": 1,
        "scoring_func": "sqrtsoftplus",
    }
    write_checkpoint(source, tensors, read_config(source) | published)
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf")
    found, expected = llama_cpp.read(tmp_path / "m.gguf")[1], llama_cpp.read(theirs)[1]
    assert found.keys() == expected.keys() and found["blk.0.ffn_up_exps.weight"][0] == "MXFP4"
    for name, (kind, shape, data) in expected.items():
        assert found[name][:2] == (kind, shape) and np.array_equal(found[name][2], data), name
    assert np.array_equal(llama_cpp.logits(tmp_path / "m.gguf", IDS), llama_cpp.logits(theirs, IDS))
    assert Checkpoint.open(theirs).verify(source, max_error=0)

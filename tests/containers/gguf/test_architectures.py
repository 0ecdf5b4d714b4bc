"""Each architecture both ways, against llama.cpp, its converter and transformers."""

import copy
import dataclasses
import functools
import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.namings.gguf import keys, rules
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.record import GgufArchitecture
from lazyckpt.namings.gguf.table import MULTIMODAL, RECORDS
from tests import llama_cpp
from tests.containers.gguf import models, sweep
from tests.containers.gguf.models import IDS, distance, sampled, transformers_logits, write_llama, write_model
from tests.containers.gguf.sweep import TOLERANCE, tolerance_of
from tests.containers.gguf.tiny import decoders, recent
from tests.settings_judge import FAULTS, Outcome
from tests.support import read_config, read_tensors, write_checkpoint


def test_every_record_has_a_model_here():
    assert RECORDS.keys() == models.SETTINGS.keys()
    assert sweep.rows_in_manual().keys() == set(models.RUNNABLE)
    assert MULTIMODAL.keys() == models.WRAPPERS.keys()


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    @functools.cache
    def run(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        source = write_model(folder / "source", model_type)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The GGUF leaves out .* tower")
            Checkpoint.open(source).save(folder / "m.gguf")
        return source, folder / "m.gguf", transformers_logits(source)

    return run


@pytest.fixture
def converted(convert, model_type):
    """A model's folder, its GGUF, and its logits in transformers."""
    return convert(model_type)


EACH_TYPE = pytest.mark.parametrize("model_type", models.RUNNABLE)
_SAMPLE = ("llama", "qwen3_5_moe_text", "deepseek_v3", "granitemoehybrid", "falcon")
_BEYOND_THE_CONVERTER = decoders.BEYOND_THE_CONVERTER | recent.BEYOND_THE_CONVERTER
_CONVERTIBLE = [name for name in models.RUNNABLE if name not in _BEYOND_THE_CONVERTER]
SOME_TYPES = pytest.mark.parametrize("model_type", sampled(models.RUNNABLE, *_SAMPLE))


@EACH_TYPE
def test_llama_cpp_gives_transformers_logits(converted, model_type):
    _, path, expected = converted
    tolerance = TOLERANCE if model_type == "gpt_oss" else tolerance_of(model_type)  # This one has no YaRN.
    assert distance(llama_cpp.logits(path, IDS), expected) < tolerance
    try:
        older = llama_cpp.logits(path, IDS, llama_cpp.PREFIX)
    except llama_cpp.LoadError:  # An older release may lack the model, but must not misread it.
        return
    assert distance(older, expected) < tolerance


@pytest.mark.parametrize("model_type", _SAMPLE)
def test_llama_cpp_follows_a_sample_of_changed_settings_or_they_are_refused(model_type):
    findings = sweep.findings_of(model_type, lambda cases: random.Random(0).sample(cases, 20))
    assert [str(finding) for finding in findings if finding.outcome in FAULTS] == []
    assert sum(finding.outcome is Outcome.FOLLOWED for finding in findings) > 3


def test_the_sweep_finds_a_setting_that_a_record_wrongly_passes_over(monkeypatch):
    monkeypatch.setitem(RECORDS, "arcee", dataclasses.replace(RECORDS["arcee"], inert=["hidden_act"]))
    findings = sweep.findings_of("arcee", lambda cases: [case for case in cases if case.label == 'hidden_act = "silu"'])
    assert [finding.outcome for finding in findings] == [Outcome.FOLLOWED, Outcome.SILENT]
    assert sweep.special_layer_counts("gemma2") == [46]


@EACH_TYPE
def test_the_way_back_gives_the_originals_logits(converted, tmp_path):
    source, path, expected = converted
    opened = Checkpoint.open(path)
    assert opened.check().loaders == {"llama.cpp": "loads"}
    assert opened.verify(source, max_error=1e-6)
    opened.dequantize().save(tmp_path / "back")
    assert distance(transformers_logits(tmp_path / "back"), expected) < 1e-5


@pytest.mark.parametrize("model_type", sampled(_CONVERTIBLE, *_SAMPLE))
def test_the_converter_writes_the_same_tensors_and_its_file_comes_back(converted, model_type, tmp_path):
    source, path, _ = converted
    published = {}
    if model_class := recent.CONVERTED_FROM_THE_WAY_BACK.get(model_type):
        source = tmp_path / "source"
        Checkpoint.open(path).save(source)
        # The converter lets transformers respell the config, unless that does not know the model type.
        published = {"architectures": [model_class], "model_type": "unknown"}
    else:
        source = shutil.copytree(source, tmp_path / "source")
    (source / "config.json").write_text(json.dumps(models.as_published(read_config(source)) | published))
    theirs = llama_cpp.convert(source, tmp_path / "theirs.gguf")
    found, expected = llama_cpp.read(path)[1], llama_cpp.read(theirs)[1]
    assert found.keys() == expected.keys()
    for name, (kind, shape, data) in expected.items():
        assert found[name][:2] == (kind, shape), name
        np.testing.assert_allclose(found[name][2], data, rtol=2e-6 if name.endswith(("ssm_a", "freqs.weight")) else 0)
    # The converter leaves some unusual settings out, so its file is judged by what llama.cpp makes of it.
    Checkpoint.open(theirs).save(tmp_path / "back")
    assert distance(transformers_logits(tmp_path / "back"), llama_cpp.logits(theirs, IDS)) < tolerance_of(model_type)


@SOME_TYPES
def test_a_quantized_model_decodes_as_in_llama_cpp(converted, model_type, tmp_path):
    source, _, expected = converted
    Checkpoint.open(source).quantize("q8_0").save(tmp_path / "q.gguf")
    opened = Checkpoint.open(tmp_path / "q.gguf")
    assert opened.verify(source, max_error=0.02)
    assert opened.verify(Checkpoint.open(source).fake_quantize("q8_0").cast("bfloat16"), max_error=0.005)
    assert llama_cpp.logits(tmp_path / "q.gguf", IDS).shape == expected.shape
    if model_type in recent.BEYOND_THE_OLDER_BUILD:
        return
    llama_cpp.run("quantize", "--allow-requantize", tmp_path / "q.gguf", tmp_path / "decoded.gguf", "f32", 1)
    assert Checkpoint.open(tmp_path / "decoded.gguf").verify(opened.dequantize("float32"), max_error=0)


@pytest.mark.parametrize("model_type", sampled(RECORDS, *_SAMPLE, "gemma3_text", "qwen2_moe", "phi3", "gpt_oss"))
def test_the_defaults_are_those_of_transformers(model_type):
    """A config that leaves a setting out gives the keys and shapes of one that states its default."""
    from transformers import AutoConfig

    changed = (decoders.NOT_BY_DEFAULT | recent.NOT_BY_DEFAULT).get(model_type, {})
    full = AutoConfig.for_model(model_type, **copy.deepcopy(changed)).to_dict()
    expected = Blueprint(full)
    places = places_of_first_expert(Blueprint(full))
    for name in full.keys() - {"model_type", *changed}:
        found = Blueprint({key: value for key, value in full.items() if key != name})
        assert found.keys == expected.keys, name
        assert found.expert_count == expected.expert_count, name
        assert found.settings.get("tie_word_embeddings") == full.get("tie_word_embeddings"), name
        assert places_of_first_expert(found) == places, name


def places_of_first_expert(blueprint):
    blueprint.expert_count = min(blueprint.expert_count, 1)  # For speed.
    return blueprint.places


def test_a_decoder_with_other_names_takes_one_record(monkeypatch, tmp_path):
    layer = [*rules.USUAL_NORMS, *rules.ATTENTION, *rules.mlp()]
    monkeypatch.setitem(RECORDS, "helium", GgufArchitecture("llama", "HeliumForCausalLM", layer, keys.DENSE))
    monkeypatch.setitem(models.SETTINGS, "helium", {"head_dim": 16})
    source = write_model(tmp_path / "source", "helium")
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)) < TOLERANCE
    assert Checkpoint.open(tmp_path / "m.gguf").verify(source, max_error=0)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_5_moe_text"])
def test_fused_experts_give_the_same_file(model_type, tmp_path):
    for fused in (False, True):
        source = write_model(tmp_path / f"{fused}", model_type, fused=fused)
        Checkpoint.open(source).quantize("q8_0").save(tmp_path / f"{fused}.gguf")
    assert any(name.endswith("gate_up_proj") for name in read_tensors(source))
    assert (tmp_path / "True.gguf").read_bytes() == (tmp_path / "False.gguf").read_bytes()
    assert Checkpoint.open(tmp_path / "True.gguf").verify(source)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen2", {"head_dim": 32}),
        ("olmo2", {"head_dim": 32}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2, "num_hidden_layers": 2}),
        ("deepseek_v3", {"rms_norm_eps": 1e-3}),
        ("deepseek_v3", {"n_group": 2, "topk_group": 2}),
    ],
)
def test_a_stored_file_that_would_not_be_written_today_still_comes_back(model_type, changes, tmp_path, monkeypatch):
    source = write_model(tmp_path / "source", model_type, **changes)
    with pytest.raises(RefusedError, match="would fail, or compute something else"):
        Checkpoint.open(source).save(tmp_path / "m.gguf")
    with monkeypatch.context() as without_limits:
        without_limits.setattr(Blueprint, "_refuse_beyond_limits", lambda blueprint: None)
        Checkpoint.open(source).save(tmp_path / "m.gguf")
    Checkpoint.open(tmp_path / "m.gguf").save(tmp_path / "back")
    assert distance(transformers_logits(tmp_path / "back"), transformers_logits(source)) < 1e-6
    assert Checkpoint.open(tmp_path / "m.gguf").verify(source, max_error=1e-6)


def test_latent_attention_without_a_rank_for_queries(tmp_path):
    source = write_model(tmp_path / "source", "deepseek_v3", q_lora_rank=None, rope_parameters=None)
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)) < TOLERANCE
    assert Checkpoint.open(tmp_path / "m.gguf").config["q_lora_rank"] is None


def test_yarn_with_an_attention_factor_of_its_own(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "attention_factor": 2.0}
    source = write_llama(tmp_path / "source", 64, 64, rope_scaling=scaling)
    Checkpoint.open(source).cast("float32").save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)) < TOLERANCE
    assert Checkpoint.open(tmp_path / "m.gguf").config["rope_scaling"]["attention_factor"] == pytest.approx(2)


@pytest.mark.parametrize(("truncate", "tolerance"), [(True, TOLERANCE), (False, 2e-3)])
def test_gpt_osss_yarn_differs_only_by_llama_cpps_rounded_ramp(truncate, tolerance, tmp_path):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "rope_theta": 1.5e5}
    source = write_model(tmp_path / "source", "gpt_oss", rope_parameters=rope | {"truncate": truncate}, head_dim=64)
    Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert distance(llama_cpp.logits(tmp_path / "m.gguf", IDS), transformers_logits(source)) < tolerance


def test_gpt_oss_keeps_its_mxfp4_and_its_rope(tmp_path):
    dense = write_model(tmp_path / "dense", "gpt_oss", torch.bfloat16, rope_parameters=None, head_dim=64)
    Checkpoint.open(dense).quantize("mxfp4").save(tmp_path / "packed")
    packed = Checkpoint.open(tmp_path / "packed")
    expected = llama_cpp.read(llama_cpp.convert(tmp_path / "packed", tmp_path / "theirs.gguf", "MOSTLY_BF16"))[1]
    for name, checkpoint in {"plain": packed, "mixed": packed.quantize("q4_k_m")}.items():
        checkpoint.save(tmp_path / f"{name}.gguf")
        found = llama_cpp.read(tmp_path / f"{name}.gguf")[1]
        stacks = [name for name, (kind, _, _) in expected.items() if kind == "MXFP4"]
        assert len(stacks) == 6
        assert all(found[name][0] == "MXFP4" and np.array_equal(found[name][2], expected[name][2]) for name in stacks)
    back = Checkpoint.open(tmp_path / "plain.gguf").dequantize()
    assert back.quantize("mxfp4").verify(packed, max_error=0)
    back.save(tmp_path / "back")
    packed.dequantize().save(tmp_path / "original")
    original = transformers_logits(tmp_path / "original")
    assert distance(transformers_logits(tmp_path / "back"), original) < 1e-6


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_a_tower_is_left_out_and_reported(model_type, tmp_path):
    source = Checkpoint.open(write_model(tmp_path / "source", model_type))
    with pytest.warns(LazyCkptWarning, match="leaves out .*, as it is part of a vision or audio tower"):
        report = source.save(tmp_path / "m.gguf")
    assert all(
        ("vis" in name or "projector" in name) == ("left out" in fate) for name, fate in report.plan.tensors.items()
    )
    comparison = Checkpoint.open(tmp_path / "m.gguf").verify(source, max_error=1e-6)
    assert comparison and "tower" in comparison.warnings[0]


def test_multi_token_layers_that_llama_cpp_does_not_run_are_left_out_and_reported(tmp_path):
    source = write_model(tmp_path / "source", "sarvam_mla", num_hidden_layers=4)
    config = read_config(source) | {"num_hidden_layers": 3, "num_nextn_predict_layers": 1}
    write_checkpoint(source, read_tensors(source), config)
    with pytest.warns(LazyCkptWarning, match=r"leaves out model\.layers\.3\..*multi-token"):
        Checkpoint.open(source).save(tmp_path / "m.gguf")
    assert Checkpoint.open(tmp_path / "m.gguf").config["num_hidden_layers"] == 3
    assert llama_cpp.logits(tmp_path / "m.gguf", IDS).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "opt"}, "cannot write the model type opt"),
        ({"model_type": None}, "needs a transformers config"),
        ({"hidden_act": "gelu"}, "only with hidden_act = 'silu'"),
        ({"partial_rotary_factor": 0.5}, "only with partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "no rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 16}}, "beta_fast .* expected 32"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ({"rope_theta": "big"}, "rope_theta .* expected a positive number"),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"no place for model\.layers\.1"),
        ({"num_hidden_layers": 10**9}, "from 1 to 512"),
        ({"num_key_value_heads": 2}, r"k_proj.weight has shape \[64, 64\], but the config says \[32, 64\]"),
        ({"attention_bias": True}, "lacks .*q_proj.bias"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "only with norm_topk_prob = True"),
        ({"model_type": "gemma2", "head_dim": 16}, "only with query_pre_attn_scalar = 16"),
        ({"model_type": "smollm3", "no_rope_layers": [0, 1]}, "only with no_rope_layers"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "only with use_sliding_window"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(settings, message, tmp_path):
    source = Checkpoint.open(write_llama(tmp_path / "source", 64, 64, **settings))
    with pytest.raises(RefusedError, match=message):
        source.quantize("q8_0")
    with pytest.raises(RefusedError, match=message):
        source.save(tmp_path / "m.gguf")
    assert source.check(target="llama.cpp").loaders == {"llama.cpp": "fails"}
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("seed", range(4))
def test_any_llama3_rope_comes_back(seed):
    from lazyckpt.namings.gguf.reading import config_from_gguf

    generator = np.random.default_rng(seed)
    for _ in range(50):
        low = generator.uniform(0.5, 4)
        scaling = {"rope_type": "llama3", "factor": generator.uniform(1, 40), "low_freq_factor": low}
        scaling["high_freq_factor"] = low * generator.uniform(1.01, 8)
        scaling["original_max_position_embeddings"] = int(generator.integers(100, 50000))
        config = models.SETTINGS["olmo2"] | {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 1}
        config |= {"num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8, "rope_scaling": scaling}
        before = Blueprint(config | {"head_dim": int(generator.choice([8, 64, 128])), "rope_theta": 5e5})
        after = Blueprint(config_from_gguf("llama", before.keys, (), before.vectors))
        np.testing.assert_allclose(after.vectors["rope_freqs.weight"], before.vectors["rope_freqs.weight"], rtol=1e-5)


LINEAR = {"rope_type": "linear", "factor": 8.0}


def gemma3_with(**rope):
    return {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", **rope}}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": LINEAR, "rope_theta": 5e5, "rope_local_base_freq": 70.0},
        {"rope_parameters": {"full_attention": LINEAR | {"rope_theta": 5e5}, "sliding_attention": {"rope_theta": 70}}},
    ],
)
def test_a_gemma3_keeps_its_rope_in_either_spelling(rope):
    found = Blueprint(gemma3_with(**rope)).keys
    names = ("scaling.type", "scaling.factor", "freq_base", "freq_base_swa")
    assert [found[f"rope.{name}"] for name in names] == ["linear", 8, 5e5, 70]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_parameters": LINEAR},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_parameters": {"rope_theta": 5e5}, "rope_scaling": LINEAR},
        {
            "rope_parameters": {"full_attention": {"rope_type": "default"}},
            "rope_scaling": {"type": "linear", "factor": 8},
        },
    ],
)
def test_a_rope_that_gemma3_would_ignore_is_refused_until_it_names_its_layers(tmp_path, rope):
    folder = write_model(tmp_path / "source", "gemma3_text")
    source = Checkpoint.open(write_checkpoint(folder, read_tensors(folder), read_config(folder) | rope))
    with pytest.raises(RefusedError, match=r"transformers ignores rope_t.*full_attention"):
        source.save(tmp_path / "m.gguf")
    source.with_config({"rope_parameters": {"full_attention": LINEAR | {"rope_theta": 5e5}}}).save(tmp_path / "m.gguf")
    found, _ = llama_cpp.read(tmp_path / "m.gguf")
    assert (found["gemma3.rope.freq_base"], found["gemma3.rope.scaling.factor"]) == (5e5, 8)


def test_a_flat_rope_that_says_what_gemma3_does_anyway_is_written():
    flat = gemma3_with(rope_parameters={"rope_type": "default", "rope_theta": 1_000_000})
    assert Blueprint(flat).keys == Blueprint(gemma3_with()).keys

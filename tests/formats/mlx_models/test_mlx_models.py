"""Each model type's tiny model in mlx-lm, and back in transformers."""

import pytest
from huggingface_hub import snapshot_download
from mlx_lm import stream_generate
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint, HazardError
from lazyckpt.namings.mlx.record import CODE_TABLE
from lazyckpt.namings.mlx.table import MODEL_TYPES, records_of
from tests.formats.mlx_models.running import (
    converted_logits,
    loaded_logits,
    logits_in,
    step_alone,
    write_dense,
    write_tiny,
)
from tests.formats.mlx_models.sweep import PAGE, findings_of
from tests.formats.mlx_models.tiny import ONLY_IN_MLX_VLM, SETTINGS, STEP, SWEPT
from tests.inference.support import saved
from tests.settings_judge import FAULTS, Outcome, config_from, difference, logits_of
from tests.support import llama_tensors, read_config, read_tensors, weights, write_checkpoint
from tools import mlx_table

SAMPLE = ("llama", "qwen3_5_moe", "gemma4", "granitemoehybrid", "gpt_oss", "kimi_linear", "muse_glimmer")
TYPES = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.sweep) for name in SETTINGS]


@pytest.mark.parametrize("name", TYPES)
def test_a_model_runs_in_mlx_lm_and_comes_back(tmp_path, name):
    source = tmp_path / "source"
    expected = logits_of(write_tiny(SETTINGS[name], source))
    assert difference(converted_logits(source), expected) < 1e-3
    quantized = Checkpoint.open(saved(Checkpoint.open(source).quantize("mlx", group_size=32), tmp_path / "four"))
    assert quantized.check().loaders == {"mlx-lm": "loads"}
    assert quantized.verify(source).failures == {}
    assert quantized.explain().total_bytes < Checkpoint.open(source).explain().total_bytes * 0.8
    decoded = loaded_logits(saved(quantized.dequantize(), tmp_path / "decoded"))
    assert difference(logits_in(mlx_lm.load_model(tmp_path / "four")[0]), decoded) < 1e-3


@pytest.mark.parametrize("name", TYPES)
def test_what_mlx_lm_saves_unquantized_comes_back(tmp_path, name):
    source = tmp_path / "source"
    write_tiny(SETTINGS[name], source)
    expected = write_dense(source, tmp_path / "dense")
    dense = Checkpoint.open(tmp_path / "dense")
    assert difference(converted_logits(tmp_path / "dense"), expected) < 1e-3
    if name in ("minimax_m3_vl", "muse_glimmer"):
        with pytest.raises(HazardError, match="has no vision tower"):
            dense.dequantize().save(tmp_path / "decoded")
    else:
        assert difference(loaded_logits(saved(dense.dequantize(), tmp_path / "decoded")), expected) < 1e-3


@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "qwen3_5_moe_text", "deepseek_v32", "nemotron_h", "lfm2"])
def test_a_sample_of_settings_is_followed_or_refused_by_name(name):
    findings = findings_of(name, lambda cases: cases[::9])
    assert [str(finding) for finding in findings if finding.outcome in FAULTS] == []
    assert sum(finding.outcome is Outcome.FOLLOWED for finding in findings) > 1


def test_the_table_of_mlx_lms_code_is_current():
    assert CODE_TABLE.read_text() == mlx_table.table()


def test_the_manual_has_each_model_type():
    assert [name for name in SWEPT if f"| {name} |" not in PAGE.read_text()] == []
    tried = {each.get("text_config", each)["model_type"] for each in SETTINGS.values()} | {*SWEPT, *ONLY_IN_MLX_VLM}
    assert set(MODEL_TYPES) - tried == {"kimi_k2"}  # transformers runs it as DeepSeek-V3.


RECENT = """qwen3_5 qwen3_5_moe gemma4 gemma4_unified qwen3_vl qwen3_vl_moe glm_moe_dsa deepseek_v32 muse_glimmer
    nemotron_h qwen3_next ministral3 mistral4 glm4_moe_lite minimax_m2 minimax_m3_vl kimi_k25 kimi_linear mimo_v2_flash
    bailing_hybrid laguna gpt_oss"""


@pytest.mark.parametrize("model_type", RECENT.split())
def test_the_default_config_of_a_recent_model_is_followed(model_type):
    config = config_from({"model_type": model_type}).to_dict()
    records = records_of(config)
    assert records.unfollowed(records.config_for_mlx(config, is_tied=False)[0]) == {}


def test_norms_that_were_shifted_in_bfloat16_pass_verify(tmp_path):
    write_tiny(SETTINGS["qwen3_5_text"], tmp_path / "wide")
    source = Checkpoint.open(tmp_path / "wide").cast("bfloat16")
    assert source.quantize("mlx").verify(source).failures == {}


def test_a_weight_for_which_mlx_lm_has_no_module_is_refused(tmp_path):
    tensors, config = llama_tensors()
    source = write_checkpoint(tmp_path / "source", tensors | {"v_head.summary.weight": weights(1, 64)}, config)
    with pytest.raises(HazardError, match=r"no place for v_head\.summary\.weight"):
        Checkpoint.open(source).quantize("mlx").save(tmp_path / "mlx")


@pytest.mark.sweep
@pytest.mark.parametrize("repo", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_granite_answers_and_stops(tmp_path, repo):
    source = Checkpoint.open(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
    model, tokenizer = mlx_lm.load(saved(source.quantize("mlx", bits=8), tmp_path / "mlx"))
    question = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name the capital of France."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)
    pieces = list(stream_generate(model, tokenizer, prompt, max_tokens=20))
    assert "Paris" in "".join(piece.text for piece in pieces) and pieces[-1].finish_reason == "stop"


def test_a_setting_is_refused_though_the_written_config_replaces_it(tmp_path):
    write_tiny(SETTINGS["mimo_v2_flash"] | {"add_full_attention_sink_bias": True}, tmp_path / "source")
    with pytest.raises(HazardError, match="add_full_attention_sink_bias"):
        Checkpoint.open(tmp_path / "source").quantize("mlx").save(tmp_path / "mlx")


def test_step_3_5_as_it_is_published_runs_and_comes_back(tmp_path):
    newer = ("rope_parameters", "mlp_layer_types", "num_sliding_attention_heads")
    text = {key: value for key, value in STEP["text_config"].items() if key not in newer}
    # Each list has an item for the multi-token layer.
    text |= {key: text[key] + text[key][:1] for key in ("layer_types", "swiglu_limits", "swiglu_limits_shared")}
    text |= {
        "num_nextn_predict_layers": 1,
        "moe_layers_enum": "1",
        "attention_other_setting": {"num_attention_heads": 6},
    }
    text |= {"rope_theta": [40.0, 300.0, 40.0], "partial_rotary_factors": [1.0, 0.5, 1.0]}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    whole = tmp_path / "whole"
    expected = logits_of(write_tiny(STEP | {"text_config": text}, whole))
    source = write_checkpoint(tmp_path / "source", read_tensors(step_alone(whole)), text)
    assert difference(converted_logits(source), expected) < 1e-3

    quantized = saved(Checkpoint.open(source).quantize("mlx", group_size=32), tmp_path / "four")
    decoded = saved(Checkpoint.open(quantized).dequantize(), tmp_path / "decoded")
    config = read_config(whole) | {"text_config": read_config(decoded)}
    again = write_checkpoint(tmp_path / "again", read_tensors(whole) | read_tensors(decoded), config)
    assert difference(logits_in(mlx_lm.load_model(quantized)[0]), loaded_logits(again)) < 1e-3


def test_yarns_unrounded_ramp_is_accepted_only_as_gpt_oss_is_published(tmp_path):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "rope_theta": 1.5e5}
    published = SETTINGS["gpt_oss"] | {"head_dim": 64, "rope_parameters": rope | {"truncate": False}}
    expected = logits_of(write_tiny(published, tmp_path / "source"))
    assert difference(converted_logits(tmp_path / "source"), expected) < 1e-3
    other = Checkpoint.open(tmp_path / "source").with_config({"rope_parameters.original_max_position_embeddings": 16})
    with pytest.raises(HazardError, match="truncate"):
        other.quantize("mlx").save(tmp_path / "other")

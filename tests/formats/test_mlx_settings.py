"""Under any setting, an MLX folder gives transformers' logits in mlx-lm, or the job is refused."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint, HazardError
from lazyckpt.architectures.settings import ModelSettings
from tests.support import read_config, read_tensors, weights, write_checkpoint
from tools.transformers_models import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

IDS = [[(7 * place * place + 11) % 290 for place in range(24)]]
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
LAST_MATRICES = r"re:.*layers\.3\..*(down|c)_proj"  # They come after every router, whose choice a rounding could flip.
FULL, SLIDING = "full_attention", "sliding_attention"
SHORT = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, **SHORT}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": YARN,
    "yarn ramp": YARN | {"beta_fast": 2.0, "beta_slow": 0.5},
    "yarn factor": YARN | {"attention_factor": 1.5},
    "yarn mscale": YARN | {"mscale": 2.0},
    "yarn mscales": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0},
    "longrope": {"rope_type": "longrope", "long_factor": [4.0] * 16, "short_factor": [1.0] * 16, "factor": 2.0},
    "half": {"partial_rotary_factor": 0.5},
}
CHANGES = {
    "window": {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 2},
    "alternating": {"sliding_window": 4, "use_sliding_window": True, "layer_types": [SLIDING, FULL] * 2},
    "irregular": {"sliding_window": 4, "use_sliding_window": True, "layer_types": [SLIDING, FULL, FULL, SLIDING]},
    "only sliding": {"sliding_window": 4, "layer_types": [SLIDING] * 4},
    "relu": {"hidden_act": "relu", "hidden_activation": "relu"},
    "wide heads": {"head_dim": 64},
    "one expert": {"num_experts_per_tok": 1},
    "groups": {"n_group": 2, "topk_group": 1},
    "no query rank": {"q_lora_rank": None},
    "caps": {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "clip": {"clip_qkv": 0.1},
    "dense layer": {"mlp_only_layers": [1]},
}


def base_config(model_type):
    """Its context is short, so that the usual windows span it."""
    config = tiny_config(model_type).to_dict() | {"max_position_embeddings": 64, "pad_token_id": None}
    if model_type == "gemma3_text":
        config["layer_types"] = [SLIDING, SLIDING, SLIDING, FULL]
    if model_type == "phi3":
        config["original_max_position_embeddings"] = 32
    return config


def with_rope(config, changes):
    rope = config["rope_parameters"]
    return {"rope_parameters": rope | {FULL: rope[FULL] | changes} if FULL in rope else rope | changes}


def variations(model_type):
    """The changes above, and another value for each flag and each real number that transformers' config has."""
    config = base_config(model_type)
    found = {name: with_rope(config, rope) for name, rope in ROPES.items()} | CHANGES
    for key, value in config.items():
        if type(value) in (bool, float) and key in ModelSettings(config):
            found[key] = {key: (not value) if type(value) is bool else 1.5 * value + 0.01}
    return found


def write_model(folder, model_type, changes):
    torch.manual_seed(0)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(base_config(model_type) | changes))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.float().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(read_config(folder) | {"model_type": model_type}))
    return folder


def transformers_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def mlx_error(folder, expected):
    found = np.array(mlx_lm.load_model(folder)[0](mx.array(IDS)))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def is_followed(source):
    """False if the job is refused. Little is quantized, so that the source's logits are the reference."""
    output = source.with_name(f"{source.name}-mlx")
    try:
        Checkpoint.open(source).quantize("mlx", bits=8, group_size=32, include=LAST_MATRICES).save(output)
    except HazardError as error:
        assert error.hazards == ["misread"]
        return False
    assert mlx_error(output, transformers_logits(source)) < 5e-3, source.name
    return True


@pytest.mark.parametrize(
    ("model_type", "variation", "expected"),
    [
        ("llama", "yarn", True),
        ("llama", "yarn factor", True),
        ("llama", "yarn mscale", True),
        ("llama", "relu", False),
        ("llama", "alternating", False),
        ("mistral", "window", False),
        ("mistral", "irregular", True),
        ("qwen2", "alternating", False),
        ("qwen2", "wide heads", False),
        ("gemma2", "window", False),
        ("gemma3_text", "alternating", True),
        ("gemma3_text", "linear", True),
        ("gemma3_text", "irregular", False),
        ("gemma3_text", "only sliding", False),
        ("gemma3_text", "caps", False),
        ("olmo3", "irregular", True),
        ("phi3", "longrope", False),
        ("phi3", "half", True),
        ("qwen2_moe", "norm_topk_prob", False),
        ("qwen2_moe", "tie_word_embeddings", True),
        ("qwen3_moe", "linear", False),
        ("deepseek_v3", "yarn mscales", True),
        ("deepseek_v3", "one expert", False),
    ],
)
def test_a_setting_is_followed_or_refused(tmp_path, model_type, variation, expected):
    assert is_followed(write_model(tmp_path / "model", model_type, variations(model_type)[variation])) == expected


def test_a_window_that_mlx_lm_ignores_can_be_stated_as_the_context(tmp_path):
    source = Checkpoint.open(write_model(tmp_path / "model", "gemma2", {"sliding_window": 24}))
    with pytest.raises(HazardError, match="--set max_position_embeddings=24"):
        source.quantize("mlx", bits=8).save(tmp_path / "mlx")
    source.with_config({"max_position_embeddings": 24}).quantize("mlx", bits=8).save(tmp_path / "mlx")
    assert mlx_error(tmp_path / "mlx", transformers_logits(tmp_path / "model")) < 0.05


def test_a_long_window_that_mlx_lm_ignores_becomes_the_context(tmp_path):
    source = write_model(tmp_path / "model", "mistral", {"sliding_window": 4096, "max_position_embeddings": 32768})
    report = Checkpoint.open(source).quantize("mlx").save(tmp_path / "mlx")
    assert read_config(tmp_path / "mlx")["max_position_embeddings"] == 4096
    assert "is now 4096 tokens" in str(report)


def test_defaults_that_the_config_leaves_out_are_transformers_own(tmp_path):
    defaults = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
    source = write_model(tmp_path / "model", "gemma3_text", defaults)
    config = {key: value for key, value in read_config(source).items() if key not in {*defaults, "rope_parameters"}}
    (source / "config.json").write_text(json.dumps(config))
    assert is_followed(source)


def with_stored_head(folder, model_type, changed_rows):
    source = write_model(folder, model_type, {"tie_word_embeddings": True})
    tensors = read_tensors(source)
    head = tensors[EMBEDDING].clone()
    head[changed_rows] += weights(*head[changed_rows].shape, dtype=torch.float32, scale=0.5)
    return write_checkpoint(source, tensors | {HEAD: head}, read_config(source))


def test_a_stored_head_is_kept_if_it_was_trained_apart_and_dropped_if_it_is_a_copy(tmp_path):
    assert is_followed(with_stored_head(tmp_path / "apart", "llama", slice(None)))
    assert HEAD in read_tensors(tmp_path / "apart-mlx")
    assert is_followed(with_stored_head(tmp_path / "copy", "llama", slice(0)))
    assert HEAD not in read_tensors(tmp_path / "copy-mlx")


@pytest.mark.parametrize(("model_type", "rows"), [("llama", slice(300, 301)), ("gemma", slice(None))])
def test_a_head_that_differs_is_never_dropped(tmp_path, model_type, rows):
    source = Checkpoint.open(with_stored_head(tmp_path / "model", model_type, rows))
    with pytest.raises(HazardError, match="the stored one differs") as refusal:
        source.quantize("mlx", bits=8).save(tmp_path / "mlx")
    assert refusal.value.hazards == ["untied-head"] and not (tmp_path / "mlx").exists()

"""LoRA adapters as GGUF, both ways, against PEFT and llama.cpp."""

import json

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, RefusedError
from lazyckpt.cli import main
from lazyckpt.containers.gguf.lora import adaptable_kinds, tensor_kind
from tests import llama_cpp
from tests.containers.gguf import lora_sweep, models
from tests.containers.gguf.models import IDS, distance, sampled, write_model
from tests.containers.gguf.sweep import tolerance_of
from tests.containers.gguf.tiny import decoders
from tests.settings_judge import logits_of
from tests.support import load_model


def trained(base, folder, **settings):
    """Saves a random adapter by PEFT, and returns the adapted model's logits."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    model = load_model(base, dtype=torch.float32, attn_implementation="eager")
    adapted = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_" in name and "magnitude" not in name:
                parameter.normal_(std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return logits_of(adapted.eval())


_EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 20}}),
        ("qwen2", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("gpt_neox", {"target_modules": "all-linear"}),
        ("granitemoehybrid", {"target_modules": ["q_proj", "in_proj", "shared_mlp.input_linear"]}),
        ("qwen3_moe", _EXPERTS),
        ("gpt_oss", _EXPERTS),
    ],
)
def test_llama_cpp_gives_pefts_logits_and_the_file_merges_alike(model_type, settings, tmp_path):
    base = write_model(tmp_path / "base", model_type)
    expected = trained(base, tmp_path / "adapter", **settings)
    tolerance = tolerance_of(model_type)
    assert distance(models.transformers_logits(base), expected) > 0.05
    Checkpoint.open(base).save(tmp_path / "base.gguf")
    assert main(["convert", str(tmp_path / "adapter"), str(tmp_path / "a.gguf"), "--like", str(base)]) == 0
    assert distance(llama_cpp.logits(tmp_path / "base.gguf", IDS, lora=tmp_path / "a.gguf"), expected) < tolerance
    for name, source in (("folder", base), ("file", tmp_path / "base.gguf")):
        Checkpoint.open(source).lora_merge(tmp_path / "a.gguf").save(tmp_path / name)
        assert distance(models.transformers_logits(tmp_path / name), expected) < 1e-4


@pytest.mark.parametrize("model_type", sampled(decoders.SETTINGS, "falcon", "granitemoeshared", "deepseek_v3"))
def test_merging_an_adapter_of_every_adaptable_tensor_gives_what_llama_cpp_does(model_type, tmp_path):
    base = Checkpoint.open(write_model(tmp_path / "base", model_type))
    base.save(tmp_path / "base.gguf")
    architecture, shapes = lora_sweep.matrices_in(tmp_path / "base.gguf")
    shapes = {name: shape for name, shape in shapes.items() if tensor_kind(name) in adaptable_kinds(architecture)}
    assert shapes
    lora = lora_sweep.write_lora(tmp_path / "a.gguf", architecture, shapes)
    base.lora_merge(lora).save(tmp_path / "merged.gguf")
    expected = llama_cpp.logits(tmp_path / "base.gguf", IDS, lora=lora)
    assert distance(llama_cpp.logits(tmp_path / "merged.gguf", IDS), expected) < tolerance_of(model_type)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("deepseek_v3", {"target_modules": ["q_a_proj"]}, "applies no adapter to blk.0.attn_q_a"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "factors cannot follow"),
        ("llama", {"target_modules": ["q_proj"], "use_dora": True}, "only plain LoRA factors"),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "whole weights: .*lm_head"),
        ("qwen2", {"target_modules": ["embed_tokens"]}, "token_embd|tied"),
    ],
)
def test_an_adapter_that_llama_cpp_would_apply_only_in_part_is_refused(model_type, settings, message, tmp_path):
    base = write_model(tmp_path / "base", model_type)
    trained(base, tmp_path / "adapter", **settings)
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(tmp_path / "adapter", like=base).save(tmp_path / "a.gguf")


def test_what_a_gguf_lora_needs_and_cannot_hold_is_said(tmp_path):
    base = write_model(tmp_path / "base", "llama")
    adapter = tmp_path / "adapter"
    trained(base, adapter, target_modules=["q_proj"])
    with pytest.raises(RefusedError, match="--like BASE"):
        Checkpoint.open(adapter).save(tmp_path / "a.gguf")
    placed = Checkpoint.open(adapter, like=base)
    with pytest.raises(RefusedError, match=r"does not end in \.gguf"):
        placed.save(tmp_path / "folder")
    with pytest.raises(RefusedError, match="pairs of factors"):
        placed.drop("*lora_a").save(tmp_path / "a.gguf")
    placed.cast("float16").save(tmp_path / "a.gguf")
    assert {kind for kind, _, _ in llama_cpp.read(tmp_path / "a.gguf")[1].values()} == {"F16"}
    with pytest.raises(RefusedError, match="expected the base's, qwen2"):
        Checkpoint.open(write_model(tmp_path / "other", "qwen2")).lora_merge(tmp_path / "a.gguf")

    settings = json.loads((models.add_tokenizer(adapter) / "tokenizer_config.json").read_text())
    Checkpoint.open(adapter, like=base).save(tmp_path / "same.gguf")
    (adapter / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    with pytest.raises(HazardError, match="its own chat template"):
        Checkpoint.open(adapter, like=base).save(tmp_path / "b.gguf")

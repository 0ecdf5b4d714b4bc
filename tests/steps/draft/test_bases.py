"""Sizing a head from each kind of base, and refusing those that cannot have one."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import assert_same_bits, weights, write_checkpoint

SMALL = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": 96}
SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rope_theta")
NO_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}


def saved(folder, class_name, **settings):
    import transformers

    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings))
    model.save_pretrained(folder)
    return model


def sizes_of(head):
    from transformers import LlamaConfig

    LlamaConfig(**head.config["transformer_layer_config"])
    return tuple(head.config[key] for key in SIZES)


@pytest.mark.parametrize(
    ("class_name", "settings", "expected"),
    [
        ("Qwen3ForCausalLM", SMALL | {"num_key_value_heads": 2, "head_dim": 32}, (48, 80, 6, 2, 32, 10000)),
        ("GPT2LMHeadModel", {"n_embd": 48, "n_layer": 2, "n_head": 4, "vocab_size": 96}, (48, 192, 4, 4, 12, 10000)),
        ("GPTNeoXForCausalLM", SMALL, (48, 80, 6, 6, 8, 10000)),
        ("FalconForCausalLM", SMALL | {"intermediate_size": None}, (48, 192, 6, 1, 8, 10000)),
        ("MixtralForCausalLM", SMALL | {"num_key_value_heads": 3, "num_local_experts": 2}, (48, 80, 6, 3, 8, 1e6)),
        ("Gemma3ForCausalLM", SMALL | {"num_key_value_heads": 1, "head_dim": 4}, (48, 80, 6, 1, 4, 1e6)),
        # Ten heads do not divide 48, which a Llama config demands.
        (
            "Qwen3ForCausalLM",
            SMALL | {"num_attention_heads": 10, "num_key_value_heads": 2, "head_dim": 8},
            (48, 80, 8, 2, 8, 10000),
        ),
        (
            "LlavaForConditionalGeneration",
            {"text_config": SMALL | {"model_type": "llama", "rope_theta": 5e5}, "vision_config": VISION},
            (48, 80, 6, 6, 8, 5e5),
        ),
    ],
)
def test_a_head_is_sized_from_what_transformers_saves(tmp_path, class_name, settings, expected):
    model = saved(tmp_path, class_name, **settings, **NO_TOKENS)
    head = Checkpoint.open(tmp_path).add_draft_head(layout="alone")
    assert sizes_of(head) == expected
    assert_same_bits(head["embed_tokens.weight"].torch(), model.get_input_embeddings().weight.data)
    assert_same_bits(head["lm_head.weight"].torch(), model.get_output_embeddings().weight.data)


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("BertForMaskedLM", SMALL),
        ("BertLMHeadModel", SMALL),
        ("LlamaForSequenceClassification", SMALL),
        ("LlamaModel", SMALL),
        ("T5ForConditionalGeneration", {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_layers": 1, "vocab_size": 96}),
        ("ViTModel", VISION),
    ],
)
def test_a_model_that_is_not_a_decoder_only_language_model_is_refused(tmp_path, class_name, settings):
    saved(tmp_path, class_name, **settings)
    with pytest.raises(RefusedError, match="needs a decoder-only language model"):
        Checkpoint.open(tmp_path).add_draft_head()


def test_a_nested_config_that_omits_its_defaults_is_completed(tmp_path):
    tensors = {"language_model.model.embed_tokens.weight": weights(96, 64)}
    tensors |= {f"language_model.model.layers.{number}.mlp.up_proj.weight": weights(72, 64) for number in range(12)}
    tensors["vision_tower.layers.30.mlp.up_proj.weight"] = weights(8, 8)
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "hidden_size": 8}
    config["text_config"] = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    head = Checkpoint.open(write_checkpoint(tmp_path, tensors, config)).add_draft_head(layout="alone")
    assert sizes_of(head) == (64, 72, 8, 4, 256, 1e6)
    assert head.config["eagle_aux_hidden_state_layer_ids"] == [2, 6, 9]
    assert head.config["rope_scaling"] == {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"type": "mrope", "mrope_section": [2, 3, 3]}, None),
        ({"type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.5}, {"rope_type": "yarn", "factor": 4.0}),
        ({"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0] * 6}, None),
    ],
)
def test_rope_keeps_only_what_a_llama_layer_can_use(make_base, rope, expected):
    head = Checkpoint.open(make_base(1, rope_scaling=rope)).add_draft_head(layout="alone")
    assert head.config["rope_scaling"] == expected


def test_a_head_is_sized_from_mistrals_params(tmp_path):
    tensors = {"tok_embeddings.weight": weights(96, 64), "output.weight": weights(96, 64, seed=1)}
    write_checkpoint(tmp_path, tensors).joinpath("model.safetensors").rename(tmp_path / "consolidated.safetensors")
    params = {"dim": 64, "n_layers": 32, "head_dim": 32, "hidden_dim": 112, "n_heads": 4, "n_kv_heads": 2}
    params |= {"norm_eps": 1e-5, "vocab_size": 96, "rope_theta": 1e6, "vision_encoder": VISION}
    (tmp_path / "params.json").write_text(json.dumps(params))
    head = Checkpoint.open(tmp_path).add_draft_head(layout="alone")
    assert sizes_of(head) == (64, 112, 4, 2, 32, 1e6) and head.config["rms_norm_eps"] == 1e-5
    assert_same_bits(head["lm_head.weight"].torch(), tensors["output.weight"])
    with pytest.raises(RefusedError, match=r"modelopt layout cannot be used.*params\.json"):
        Checkpoint.open(tmp_path).add_draft_head(layout="modelopt")


def write_nemo(path, tensors, **changes):
    config = {
        "target": "nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel",
        "hidden_size": 64,
        "ffn_hidden_size": 176,
        "num_layers": 24,
        "num_attention_heads": 8,
        "num_query_groups": 2,
        "kv_channels": None,
        "layernorm_epsilon": "1e-5",
        "rotary_base": 500000,
        "encoder_seq_length": 4096,
        "max_position_embeddings": "${.encoder_seq_length}",
        "virtual_pipeline_model_parallel_size": None,
    }
    state = io.BytesIO()
    torch.save(tensors, state)
    members = {
        "./model_config.yaml": yaml.safe_dump(config | changes).encode(),
        "./model_weights.ckpt": state.getvalue(),
    }
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


MEGATRON = {
    "model.embedding.word_embeddings.weight": weights(128, 64),
    "model.embedding.position_embeddings.weight": weights(32, 64),
    "model.output_layer.weight": weights(128, 64, seed=1),
}


def test_a_head_is_sized_from_a_nemo_config(tmp_path):
    source = Checkpoint.open(write_nemo(tmp_path / "model.nemo", MEGATRON))
    source.add_draft_head().save(tmp_path / "out")
    head = Checkpoint.open(tmp_path / "out/draft")
    assert sizes_of(head) == (64, 176, 8, 2, 8, 500000)
    others = [head.config[key] for key in ("vocab_size", "max_position_embeddings", "rms_norm_eps")]
    assert others == [128, 4096, 1e-5] and head.config["eagle_aux_hidden_state_layer_ids"] == [2, 12, 21]
    assert_same_bits(head["lm_head.weight"].torch(), MEGATRON["model.output_layer.weight"])
    with pytest.warns(LazyCkptWarning, match="already has"):
        Checkpoint.open(tmp_path / "out").add_draft_head()
    with pytest.raises(RefusedError):
        source.add_draft_head().save(tmp_path / "out.nemo")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"virtual_pipeline_model_parallel_size": 2}, "incompatible with virtual pipeline parallelism"),
        ({"target": "nemo.collections.nlp.models.language_modeling.MegatronT5Model"}, "is a MegatronT5Model"),
    ],
)
def test_an_unsuitable_nemo_model_is_refused(tmp_path, changes, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(write_nemo(tmp_path / "model.nemo", MEGATRON, **changes)).add_draft_head()


def test_a_head_is_sized_from_a_nemo_2_folder(tmp_path):
    def write_config(**changes):
        inner = {"hidden_size": hidden, "ffn_hidden_size": 176, "num_layers": 2, "num_attention_heads": 2}
        config = {"_target_": "nemo.collections.llm.gpt.model.llama.LlamaModel", "config": inner | changes}
        (tmp_path / "context/model.yaml").write_text(yaml.safe_dump(config))

    shutil.copytree(Path(__file__).parents[2] / "containers/samples/megatron-torch-dist", tmp_path / "weights")
    (tmp_path / "context").mkdir()
    embedding = Checkpoint.open(tmp_path / "weights")["model.embedding.word_embeddings.weight"].torch()
    hidden = embedding.shape[1]
    write_config(kv_channels=16)
    head = Checkpoint.open(tmp_path).add_draft_head(layout="alone")
    assert sizes_of(head) == (hidden, 176, 2, 2, 16, 10000)
    assert_same_bits(head["lm_head.weight"].torch(), embedding)
    write_config(virtual_pipeline_model_parallel_size=5)
    with pytest.raises(RefusedError, match="virtual pipeline"):
        Checkpoint.open(tmp_path).add_draft_head()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"lm_head.weight": None}}, "no output head"),
        ({"tensors": {"model.embed_tokens.weight": None}}, "no token embedding"),
        ({"tensors": {"lm_head.weight": weights(90, 64)}}, r"lm_head.weight has shape \[90, 64\]"),
        ({"tensors": {"lm_head.weight": weights(96, 64).to(torch.float8_e4m3fn)}}, "without a scale"),
        ({"hidden_size": 32}, "Does the config belong"),
        ({"num_attention_heads": "many", "model_type": "new"}, "Pass num_attention_heads"),
        ({"tensors": {"medusa_heads.0.1.weight": weights(96, 64)}}, r"another kind of draft head \(medusa\)"),
        ({"tensors": {"eagle_module.layers.0.mlp.up_proj.weight": weights(96, 64)}}, r"another kind.*\(eagle\)"),
    ],
)
def test_a_base_that_cannot_have_the_head_is_refused(make_base, changes, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(make_base(1, **changes)).add_draft_head()


def test_a_head_of_another_kind_in_a_subfolder_is_refused(base):
    write_checkpoint(base / "speculator", {"fc.weight": weights(8, 8)}, {"speculators_model_type": "dflash"})
    with pytest.raises(RefusedError, match=r"another kind of draft head \(dflash\) in speculator/"):
        Checkpoint.open(base).add_draft_head()


def test_a_checkpoint_without_a_config_is_refused(base):
    (base / "config.json").unlink()
    with pytest.raises(RefusedError, match="has none"):
        Checkpoint.open(base).add_draft_head()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {"lm_head.weight": None, "language_model.lm_head.weight": weights(96, 64)}}, "no output head"),
        ({"model_type": "gemma3_text"}, "RoPE differs from layer to layer"),
    ],
)
def test_the_modelopt_layout_is_refused_where_modelopt_would_misread_it(make_base, changes, message):
    with pytest.raises(RefusedError, match=f"modelopt layout cannot be used.*{message}"):
        Checkpoint.open(make_base(1, **changes)).add_draft_head(layout="modelopt")

"""Transforms of a folder that is in mlx-lm's layout."""

import pytest
from mlx_lm.utils import load_model
from peft import LoraConfig, get_peft_model

from lazyckpt import Checkpoint, RefusedError
from tests.formats.mlx_models.running import loaded_logits, logits_in, train_adapter, write_dense, write_tiny
from tests.formats.mlx_models.tiny import SETTINGS
from tests.inference.support import saved
from tests.settings_judge import difference, logits_of


def dense_folder(name, tmp_path):
    """A tiny model in transformers, the same as mlx-lm saves it unquantized, and its logits there."""
    model = write_tiny(SETTINGS[name], tmp_path / "source")
    expected = write_dense(tmp_path / "source", tmp_path / "dense")
    return model, Checkpoint.open(tmp_path / "dense"), expected


def test_a_dense_folder_is_resharded_loaded_and_merged(tmp_path):
    model, dense, expected = dense_folder("qwen3_next", tmp_path)
    dense.merge(dense).save(tmp_path / "shards", max_shard_size="100KB")
    assert difference(logits_in(load_model(tmp_path / "shards")[0]), expected) < 1e-3
    dense.load_into(model)
    assert difference(logits_of(model), expected) < 1e-3
    for first, second in ((dense, tmp_path / "source"), (Checkpoint.open(tmp_path / "source"), dense)):
        with pytest.raises(RefusedError, match="Call dequantize"):
            first.merge(second)
    with pytest.raises(RefusedError):
        dense.save(tmp_path / "model.gguf")


def test_text_only_is_refused_where_mlx_lm_could_not_load_the_result(tmp_path):
    _, dense, _ = dense_folder("qwen3_5", tmp_path)
    for folder in (dense, Checkpoint.open(tmp_path / "ours")):
        with pytest.raises(RefusedError, match="mlx-lm has no qwen3_5_text"):
            folder.text_only()


def test_a_square_matrix_of_gpt2_is_not_taken_for_transposed(tmp_path):
    _, dense, _ = dense_folder("gpt2", tmp_path)
    tuned = train_adapter(tmp_path / "dense", tmp_path / "adapter", "lora", ["attn.c_proj"])
    merged = saved(dense.lora_merge(tmp_path / "adapter"), tmp_path / "merged")
    assert difference(logits_in(load_model(merged)[0]), logits_in(tuned)) < 1e-3


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe"])
def test_an_adapter_of_stacked_experts_merges_after_dequantize(tmp_path, name):
    _, dense, _ = dense_folder(name, tmp_path)
    tuned = train_adapter(tmp_path / "dense", tmp_path / "adapter", "lora")
    with pytest.raises(RefusedError, match="Call dequantize"):
        dense.lora_merge(tmp_path / "adapter")
    merged = saved(dense.dequantize().lora_merge(tmp_path / "adapter"), tmp_path / "merged")
    assert difference(loaded_logits(merged), logits_in(tuned)) < 1e-3


def test_a_norm_of_transformers_does_not_replace_a_shifted_one(tmp_path):
    model, dense, _ = dense_folder("qwen3_next", tmp_path)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(RefusedError, match=r"input_layernorm.*Call dequantize"):
        dense.lora_merge(tmp_path / "adapter")

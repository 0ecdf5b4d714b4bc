"""Where an adapter's tensors land, and what is refused before anything is written."""

import json
import warnings

import pytest
import torch
from safetensors.torch import save_file

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.steps.lora.by_hand import PAIR, PREFIX, pair, plus, write_adapter
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    read_config,
    read_tensors,
    weights,
    write_checkpoint,
    write_with_mtp,
)

LAYER = "layers.0.self_attn.q_proj"
Q = f"{PREFIX}model.{LAYER}"


def base_of(tmp_path, *modules, config=None):
    tensors = {f"{module}.weight": weights(8, 8, seed=seed) for seed, module in enumerate(modules)}
    return Checkpoint.open(write_checkpoint(tmp_path / "base", tensors, config)), tensors


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        (f"model.{LAYER}", f"{PREFIX}{LAYER}"),
        (f"model.{LAYER}", f"{PREFIX}{PREFIX}model.{LAYER}"),
        (f"model.{LAYER}", f"{PREFIX}backbone.model.{LAYER}"),
        (f"model.{LAYER}", f"module._orig_mod.{PREFIX}model.{LAYER}"),
        (f"language_model.model.{LAYER}", f"{PREFIX}model.language_model.{LAYER}"),
        (f"vision_tower.vision_model.encoder.{LAYER}", f"{PREFIX}model.vision_tower.encoder.{LAYER}"),
        (f"bert.encoder.{LAYER}", f"{PREFIX}encoder.{LAYER}"),
    ],
)
def test_shifted_prefixes_resolve(tmp_path, stored, named):
    base, tensors = base_of(tmp_path, stored, f"mtp.{LAYER}")
    factors = pair(named, 8, 8)
    found = computed(base.lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest"))
    assert_same_bits(found, tensors | {f"{stored}.weight": plus(tensors[f"{stored}.weight"], factors, 2)})


@pytest.mark.parametrize(
    ("stored", "named", "message"),
    [
        ([f"model.encoder.{LAYER}", f"model.decoder.{LAYER}"], [LAYER], "could mean any of"),
        ([f"model.{LAYER}", f"transformer.{LAYER}"], [LAYER], "could mean any of"),
        ([f"model.{LAYER}"], [f"mtp.{LAYER}"], "no place for"),
        ([f"model.{LAYER}"], [f"visual.{LAYER}"], "no place for"),
        ([f"model.{LAYER}"], [f"model.{LAYER}", f"other.{LAYER}"], r"no place for the adapter's \S+other"),
        ([f"model.{LAYER}"], [f"model.{LAYER}", LAYER], "would go into"),
    ],
)
def test_a_name_with_no_single_reading_is_refused(tmp_path, stored, named, message):
    factors = {key: factor for module in named for key, factor in pair(PREFIX + module, 8, 8).items()}
    with pytest.raises(RefusedError, match=message):
        base_of(tmp_path, *stored)[0].lora_merge(write_adapter(tmp_path / "adapter", factors))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (PAIR | pair(Q.replace("0", "7"), 128, 128), {}, r"no place for .*layers\.7.* nearest names"),
        (PAIR | {f"{PREFIX}score.weight": weights(2, 128)}, {"task_type": "CAUSAL_LM"}, "task head"),
        (PAIR | pair(f"{PREFIX}score", 2, 128), {"task_type": "SEQ_CLS"}, "task head"),
        (pair(Q, 128, 64), {}, r"\[2, 64\].* does not fit .*\[128, 128\]"),
        (pair(f"{PREFIX}model.layers.0.mlp.up_proj", 128, 256), {}, "does not fit"),
        (dict([next(iter(PAIR.items()))]), {}, "one pair of factors"),
        (PAIR | {f"{Q}.lora_A.weight": weights(3, 128)}, {}, "share no rank"),
        (PAIR | {f"{Q}.lora_A.weight": weights(0)}, {}, "ZeRO-3"),
        (PAIR | {f"{PREFIX}lm_head.weight": weights(0)}, {}, "saved empty.*ZeRO-3"),
        (PAIR | {f"{PREFIX}lm_head.weight": weights(96 * 64)}, {}, "saved flattened.*FSDP"),
        (PAIR | {f"{PREFIX}score.weight": weights(0)}, {"task_type": "SEQ_CLS"}, "saved empty.*ZeRO-3"),
        ({}, {}, "no tensor.*ZeRO-3"),
        (PAIR | {f"{Q}.lora_A.weight": torch.ones(2, 128, dtype=torch.int8)}, {}, "expected floats"),
        (PAIR | {f"{Q}.lora_A.other.weight": weights(2, 128)}, {}, "holds both"),
        (PAIR | {f"{Q}.lora_B.bias": weights(128)}, {}, "the base has no .*bias"),
        (PAIR | {f"{Q}.lora_magnitude_vector": weights(64)}, {}, "each of 128 outputs"),
        (PAIR | {f"{Q}.lora_E": weights(2, 1)}, {}, "lora_E belongs to"),
        (PAIR | {f"{Q}.dora_scale": weights(1, 128)}, {}, "dora_scale belongs to"),
        (PAIR | {"model.norm.weight": weights(64)}, {}, "which it replaces"),
        (PAIR | {"model.embed_tokens.weight": weights(99, 128)}, {}, "but not lm_head"),
        ({"model.norm.weight": weights(128)}, {}, "no LoRA factors"),
        ({"model.embed_tokens.trainable_tokens_delta": weights(1, 128)}, {"token_indices": [96]}, "token 96"),
        (PAIR, {"r": 4}, "rank 4, but its factors have rank 2"),
        (PAIR, {"use_dora": True}, "has no magnitudes"),
        (PAIR, {"fan_in_fan_out": True}, "nothing shows whether"),
        (PAIR, {"lora_alpha": "4"}, "lora_alpha to be a number"),
        (PAIR, {"rank_pattern": {"(": 2}}, "not valid"),
        (PAIR, {"peft_type": "ADALORA"}, "ADALORA"),
        (PAIR, {"alora_invocation_tokens": [1]}, "aLoRA"),
        (PAIR, {"arrow_config": {"top_k": 3}}, "Arrow"),
        *[(PAIR, {key: 2}, f"sets {key}, which") for key in ("use_mora", "enable_lora", "lora_scale", "use_lr")],
        (PAIR, {"use_qalora": True}, "QA-LoRA"),
        (PAIR, {"use_bdlora": {"nblocks": 2}}, "BD-LoRA"),
        (PAIR, {"kasa_config": {"beta": 1}}, "KaSA"),
        (PAIR, {"layer_replication": [[0, 2], [1, 2]]}, "repeats the base's layers"),
        *[(PAIR, {"init_lora_weights": start}, "rewrite") for start in ("corda", "astra", "loftq", "lora_ga", "new")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_at_the_call(llama, tmp_path, tensors, config, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", tensors, **config))


@pytest.mark.parametrize("scaling", [float("nan"), float("inf"), "2", True, 10**400])
def test_scaling_must_be_a_finite_number(llama, tmp_path, scaling):
    with pytest.raises(RefusedError, match="scaling: expected"):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", PAIR), scaling=scaling)


@pytest.mark.parametrize("module", [Q, f"model.{LAYER}", f"transformer.{LAYER}"])
def test_a_lone_file_needs_the_config_beside_it_or_a_scaling(llama, tmp_path, module):
    file = write_adapter(tmp_path / "adapter", pair(module, 128, 128)) / "adapter_model.safetensors"
    expected = computed(Checkpoint.open(llama).lora_merge(file))
    file.with_name("adapter_config.json").unlink()
    with pytest.raises(RefusedError, match="pass scaling"):
        Checkpoint.open(llama).lora_merge(file)
    assert_same_bits(computed(Checkpoint.open(llama).lora_merge(file, scaling=2)), expected)


@pytest.mark.parametrize("key", ["unsloth_version", "lorap_lr_ratio", "lora_dtype", "_commit_hash", "merge_weights"])
def test_an_unknown_setting_that_only_records_the_training_is_warned_of(llama, tmp_path, key):
    adapter = write_adapter(tmp_path / "adapter", PAIR, use_novelty=False, idle=None, **{key: "1"})
    with pytest.warns(LazyCkptWarning, match=f"sets {key}, which"):
        merged = Checkpoint.open(llama).lora_merge(adapter, rounding="nearest")
    name = f"model.{LAYER}.weight"
    assert_same_bits(merged[name].torch(), plus(read_tensors(llama)[name], PAIR, 2))


@pytest.mark.parametrize("model_type", ["mllama", "not_yet_invented"])
@pytest.mark.parametrize("wrapper", ["model.", "", "module.model."])
def test_a_vision_delta_stays_out_of_the_language_model(tmp_path, model_type, wrapper):
    vision = f"vision_model.transformer.{LAYER}"
    base, tensors = base_of(tmp_path, f"language_model.model.{LAYER}", vision, config={"model_type": model_type})
    factors = pair(f"{PREFIX}{wrapper}{vision}", 8, 8)
    found = computed(base.lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest"))
    assert_same_bits(found, tensors | {f"{vision}.weight": plus(tensors[f"{vision}.weight"], factors, 2)})


@pytest.mark.parametrize("wrapper", ["model", "other"])
def test_a_vision_delta_is_refused_by_a_base_without_the_tower(llama, tmp_path, wrapper):
    factors = pair(f"{PREFIX}{wrapper}.vision_model.transformer.{LAYER}", 128, 128)
    with pytest.raises(RefusedError, match="no place for"):
        Checkpoint.open(llama).lora_merge(write_adapter(tmp_path / "adapter", factors))


@pytest.mark.parametrize(
    ("named", "is_guessed"),
    [(f"model.language_model.{LAYER}", False), (f"language_model.{LAYER}", False), (f"model.{LAYER}", True)],
)
def test_the_plan_says_when_names_were_matched_by_their_endings(tmp_path, named, is_guessed):
    stored = f"language_model.model.{LAYER}"
    base, tensors = base_of(tmp_path, stored, config={"model_type": "gemma3"})
    merged = base.lora_merge(
        write_adapter(tmp_path / "adapter", factors := pair(PREFIX + named, 8, 8)), rounding="nearest"
    )
    assert_same_bits(computed(merged), {f"{stored}.weight": plus(tensors[f"{stored}.weight"], factors, 2)})
    assert any("by their endings" in note for note in merged.explain().notes) is is_guessed


def test_conv1d_of_an_unknown_architecture_is_told_by_its_other_weights(tmp_path):
    tensors = {"h.0.square.weight": weights(8, 8), "h.0.wide.weight": weights(8, 24)}
    pairs = {"h.0.square": pair("h.0.square", 8, 8), "h.0.wide": pair("h.0.wide", 24, 8)}
    adapter = write_adapter(tmp_path / "adapter", pairs["h.0.square"] | pairs["h.0.wide"], fan_in_fan_out=True)
    found = computed(
        Checkpoint.open(write_checkpoint(tmp_path / "base", tensors)).lora_merge(adapter, rounding="nearest")
    )
    expected = {f"{name}.weight": plus(tensors[f"{name}.weight"].T, factors, 2).T for name, factors in pairs.items()}
    assert_same_bits(found, expected)


def test_a_larger_embedding_and_head_untie_the_base_and_bring_their_tokenizer(tmp_path):
    tensors, config = llama_tensors()
    del tensors["lm_head.weight"]
    tensors["mtp.fc.weight"] = weights(4, 4)
    base = write_checkpoint(tmp_path / "base", tensors, config | {"tie_word_embeddings": True})
    ends = {"model.embed_tokens.weight": weights(99, 128, seed=8), "lm_head.weight": weights(99, 128, seed=9)}
    adapter = write_adapter(tmp_path / "adapter", PAIR | {PREFIX + name: value for name, value in ends.items()})
    for path in (base / "tokenizer.json", base / "added_tokens.json", adapter / "tokenizer.json"):
        path.write_text(json.dumps(path.parent.name))
    report = Checkpoint.open(base).lora_merge(adapter, rounding="nearest").save(out := tmp_path / "out")

    name = f"model.{LAYER}.weight"
    assert_same_bits(read_tensors(out), tensors | ends | {name: plus(tensors[name], PAIR, 2)})
    assert read_config(out) == config | {"vocab_size": 99}
    assert (out / "tokenizer.json").read_text() == '"adapter"' and not (out / "added_tokens.json").exists()
    assert report.to_dict()["steps"][0]["other_inputs"][f"{PREFIX}lm_head.weight"] == "replaces lm_head.weight"
    assert str(tmp_path) not in (out / "lazyckpt.json").read_text()


def test_a_multimodal_model_is_untied_in_its_language_part(tmp_path):
    config = {"model_type": "llava", "text_config": {"vocab_size": 8, "tie_word_embeddings": True}, "vision_config": {}}
    base, tensors = base_of(tmp_path, "language_model.model.embed_tokens", "embed_vision.embedding", config=config)
    factors = pair(f"{PREFIX}lm_head", 8, 8)
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest")
    head = plus(tensors["language_model.model.embed_tokens.weight"], factors, 2)
    assert_same_bits(computed(merged), tensors | {"language_model.lm_head.weight": head})
    assert merged.config["tie_word_embeddings"] is merged.config["text_config"]["tie_word_embeddings"] is False


def test_a_model_whose_flag_does_more_than_tie_is_not_untied(tmp_path):
    base, _ = base_of(tmp_path, "shared", config={"model_type": "t5", "vocab_size": 8})
    with pytest.raises(RefusedError, match="t5 model cannot be untied"):
        base.lora_merge(write_adapter(tmp_path / "adapter", pair(f"{PREFIX}lm_head", 8, 8)))


@pytest.mark.parametrize("changed", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_changed_adapter_is_not_resumed(llama, tmp_path, changed):
    factors = PAIR | pair(f"{PREFIX}model.layers.1.self_attn.v_proj", 128, 128)
    file = write_adapter(tmp_path / "adapter", factors) / "adapter_model.safetensors"

    def interrupt(done, total):
        if done > total * 0.9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Checkpoint.open(llama).lora_merge(file).save(tmp_path / "out", max_shard_size="50KB", progress=interrupt)
    if changed == file.name:
        save_file({key: -value.flip(0) for key, value in factors.items()}, file)
    else:
        file.with_name(changed).write_text(json.dumps({"r": 2, "lora_alpha": 9}))
    job = Checkpoint.open(llama).lora_merge(file)
    assert job.save(tmp_path / "out", max_shard_size="50KB").resumed_files == ()
    assert_same_bits(read_tensors(tmp_path / "out"), computed(job))


@pytest.mark.parametrize("layout", [{}, {"layout": "modelopt"}], ids=str)
def test_a_draft_head_is_left_alone(tmp_path, layout):
    llama = write_checkpoint(tmp_path / "llama", *llama_tensors(layers=8))
    with warnings.catch_warnings(action="ignore"):
        base = Checkpoint.open(llama).add_draft_head(**layout)
    before, name = computed(base), f"model.{LAYER}.weight"
    merged = base.lora_merge(
        write_adapter(tmp_path / "adapter", factors := pair(PREFIX + LAYER, 128, 128)), rounding="nearest"
    )
    assert_same_bits(computed(merged), before | {name: plus(before[name], factors, 2)})
    if not layout:
        with pytest.raises(RefusedError, match=r"draft head keeps the earlier.*--allow draft-mismatch"):
            base.lora_merge(write_adapter(tmp_path / "head", pair(f"{PREFIX}lm_head", 96, 128))).explain()


def test_a_torch_file_shows_that_it_is_tied_by_storing_the_weight_once(tmp_path):
    table = weights(8, 8)
    torch.save({"transformer.wte.weight": table, "lm_head.weight": table}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "vocab_size": 8}))
    base, factors = Checkpoint.open(tmp_path), pair(f"{PREFIX}lm_head", 8, 8)
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", factors), rounding="nearest")
    assert_same_bits(computed(merged), {"transformer.wte.weight": table, "lm_head.weight": plus(table, factors, 2)})
    assert merged.config["tie_word_embeddings"] is False


def test_a_stored_head_that_differs_from_the_embedding_in_one_value_is_kept(tmp_path):
    table = weights(4096, 8)
    head, trained = table.clone(), table.flip(0).contiguous()
    head[1234, 5] += 1
    tensors = {"model.embed_tokens.weight": table, "lm_head.weight": head, "model.layers.0.q.weight": weights(8, 8)}
    base = write_checkpoint(tmp_path / "base", tensors, {"model_type": "llama", "tie_word_embeddings": True})
    adapter = pair(f"{PREFIX}model.layers.0.q", 8, 8) | {f"{PREFIX}model.embed_tokens.weight": trained}
    merged = computed(Checkpoint.open(base).lora_merge(write_adapter(tmp_path / "adapter", adapter)))
    assert_same_bits(merged["model.embed_tokens.weight"], trained)
    assert_same_bits(merged["lm_head.weight"], head)


def test_a_resized_vocabulary_does_not_silently_leave_multi_token_tables_at_the_old_size(tmp_path):
    ends = {"model.embed_tokens.weight": weights(99, 128, seed=8), "lm_head.weight": weights(99, 128, seed=9)}
    adapter = write_adapter(tmp_path / "adapter", PAIR | {PREFIX + name: value for name, value in ends.items()})
    (adapter / "tokenizer.json").write_text("{}")
    with pytest.raises(RefusedError, match=r"resized, but not in .*layers\.2\.embed_tokens.*--allow draft-mismatch"):
        Checkpoint.open(write_with_mtp(tmp_path / "in")).lora_merge(adapter).explain()


def test_new_token_rows_do_not_reach_a_head_that_only_text_config_calls_tied(tmp_path):
    embedding, head = "model.language_model.embed_tokens", "lm_head"
    text = {"model_type": "gemma3_text", "vocab_size": 8, "hidden_size": 8, "tie_word_embeddings": True}
    config = {"model_type": "gemma3", "tie_word_embeddings": False, "text_config": text}
    base, tensors = base_of(tmp_path, embedding, head, config=config)
    rows = weights(1, 8, seed=9)
    adapter = write_adapter(tmp_path / "adapter", {f"{embedding}.trainable_tokens_delta": rows}, token_indices=[3])
    merged = computed(base.lora_merge(adapter))
    assert_same_bits(merged[f"{embedding}.weight"][3], rows[0])
    assert_same_bits(merged[f"{head}.weight"], tensors[f"{head}.weight"])


def test_a_stored_head_that_text_config_ties_is_untied_when_the_adapter_changes_it(tmp_path):
    text = {"vocab_size": 8, "tie_word_embeddings": True}
    config = {"model_type": "llava", "tie_word_embeddings": False, "text_config": text}
    table = weights(8, 8)
    tensors = {"model.language_model.embed_tokens.weight": table, "lm_head.weight": table.clone()}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", tensors, config))
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", pair(f"{PREFIX}lm_head", 8, 8)))
    assert merged.config["text_config"]["tie_word_embeddings"] is False


@pytest.mark.parametrize(("model_type", "is_tied"), [("llama", False), ("gemma", True), ("homemade", True)])
def test_shared_storage_ties_a_head_unless_the_model_types_default_is_untied(tmp_path, model_type, is_tied):
    table, rows = weights(8, 8), weights(1, 8, seed=9)
    torch.save({"model.embed_tokens.weight": table, "lm_head.weight": table}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "vocab_size": 8}))
    base = Checkpoint.open(tmp_path)
    trained = {"model.embed_tokens.trainable_tokens_delta": rows}
    merged = computed(base.lora_merge(write_adapter(tmp_path / "adapter", trained, token_indices=[3])))
    assert_same_bits(merged["lm_head.weight"][3], rows[0] if is_tied else table[3])

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_config,
    read_files,
    weights,
    write_checkpoint,
)

BASE, CONFIG = llama_tensors(hidden=16, mlp=24)
TRAINED = {name: tensor.float() + 0.5 for name, tensor in BASE.items()}
HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


def under(prefix, tensors=TRAINED):
    return {prefix + name: tensor.clone() for name, tensor in tensors.items()}


def without(name, tensors):
    return {other: tensor for other, tensor in tensors.items() if other != name}


def opened(folder, tensors, base=BASE, **config):
    write_checkpoint(folder / "base", base, CONFIG | config)
    torch.save(tensors, folder / "run.pt")
    return Checkpoint.open(folder / "run.pt", like=folder / "base")


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["module.", "model.", "_orig_mod.", "_fsdp_wrapped_module.", "net."]), max_size=3),
    st.sampled_from(["", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module._orig_mod."]),
)
def test_wrappers_come_off_at_any_depth(tmp_path_factory, outer, inner):
    run = {name.replace(".mlp.", f".{inner}mlp."): tensor for name, tensor in under("".join(outer)).items()}
    assert_same_bits(computed(opened(tmp_path_factory.mktemp("like"), run)), TRAINED)


def test_the_base_gives_config_and_side_files_and_every_tensor_is_accounted_for(tmp_path, llama):
    tensors, _ = llama_tensors(dtype=torch.float32)
    state = {"optimizer.state.model.norm.weight.exp_avg": torch.ones(3), "step": torch.tensor(7)}
    run = write_checkpoint(tmp_path / "run", under("module.", tensors) | state, {"trainer": "ours"})
    (run / "trainer_state.json").write_text("{}")
    (llama / "tokenizer.json").write_text("{}")
    report = Checkpoint.open(run, like=llama).save(tmp_path / "out")

    found = read_files(tmp_path / "out")
    assert found.keys() == {"config.json", "tokenizer.json", "model.safetensors", "lazyckpt.json"}
    assert found["config.json"] == (llama / "config.json").read_bytes()
    assert str(tmp_path) not in json.dumps(json.loads(found["lazyckpt.json"]))
    assert report.plan.left_behind.keys() == {"trainer_state.json", "config.json"}
    assert report.plan.tensors == {
        **{f"module.{name}": "taken" for name in tensors},
        **dict.fromkeys(state, "left out: it is training state"),
    }
    assert main(["verify", str(run), str(tmp_path / "out"), "--like", str(llama), "--max-error", "0"]) == 0
    with pytest.raises(RefusedError, match="is the source"):
        Checkpoint.open(run, like=llama).save(llama, overwrite=True)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"other": torch.ones(1)}, "nothing for 21 of the base's 21"),
        (TRAINED | {HEAD: torch.ones(97, 16)}, r"lm_head\.weight is \[97, 16\], which does not give .* \[96, 16\]"),
        (TRAINED | {HEAD: torch.ones(0)}, r"lm_head\.weight is \[0\]"),
        (TRAINED | {"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, r"no place for the run's model\.layers\.2"),
        (TRAINED | {"lm_head.bias": torch.ones(96)}, r"no place for the run's lm_head\.bias"),
        (under("student.") | under("teacher."), r"several times, under student\., teacher\."),
        (TRAINED | {f"_orig_mod.{HEAD}": torch.ones(1)}, "are the same tensor"),
    ],
)
def test_a_run_that_is_not_the_bases_model_is_refused(tmp_path, run, message):
    with pytest.raises(RefusedError, match=message):
        opened(tmp_path, run)


def test_a_base_that_cannot_serve_is_refused(tmp_path, llama):
    with pytest.raises(RefusedError, match="the base is quantized"):
        Checkpoint.open(llama, like=Checkpoint.open(llama).quantize("fp8"))
    with pytest.raises(RefusedError, match="must be a transformers model"):
        Checkpoint.open(llama, like=llama / "model.safetensors")


@pytest.mark.parametrize("extra", [under("ema.", BASE), {"v_head.summary.weight": torch.ones(1, 16)}])
def test_what_lies_beside_the_model_is_left_out_with_a_warning(tmp_path, extra):
    with pytest.warns(LazyCkptWarning, match="no place for the run's (ema|v_head)"):
        assert_same_bits(computed(opened(tmp_path, TRAINED | extra)), TRAINED)


@pytest.mark.parametrize("base_stores_head", [False, True])
@pytest.mark.parametrize("run_stores_head", [False, True])
def test_a_tied_head_is_stored_as_the_base_stores_it(tmp_path, base_stores_head, run_stores_head):
    tied = TRAINED | {HEAD: TRAINED[EMBEDDING].clone()}
    base = BASE if base_stores_head else without(HEAD, BASE)
    found = opened(tmp_path, tied if run_stores_head else without(HEAD, tied), base, tie_word_embeddings=True)
    assert_same_bits(computed(found), {name: tied[name] for name in base})
    assert found.config["tie_word_embeddings"] is True


def test_a_head_that_was_trained_apart_is_untied(tmp_path):
    with pytest.warns(LazyCkptWarning, match="no longer ties"):
        found = opened(tmp_path, TRAINED, without(HEAD, BASE), tie_word_embeddings=True)
    assert_same_bits(computed(found), TRAINED)
    assert found.config["tie_word_embeddings"] is False


def test_untying_reaches_an_outer_flag_that_is_on_by_default(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"vocab_size": 8}}
    base = {f"language_model.{EMBEDDING}": weights(8, 8)}
    write_checkpoint(tmp_path / "base", base, config)
    trained = {"model.language_model.embed_tokens.weight": weights(8, 8), HEAD: weights(8, 8, seed=1)}
    torch.save(trained, tmp_path / "run.pt")
    with pytest.warns(LazyCkptWarning, match="no longer ties"):
        found = Checkpoint.open(tmp_path / "run.pt", like=tmp_path / "base")
    assert not found._model.root.ties.is_tied


@pytest.mark.filterwarnings("ignore:.*no longer ties")
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_head_under_its_older_name_is_found(tmp_path, is_tied):
    base = {f"language_model.{EMBEDDING}": weights(8, 8)}
    write_checkpoint(tmp_path / "base", base, {"model_type": "gemma3", "text_config": {"vocab_size": 8}})
    trained = base | {f"language_model.{HEAD}": weights(8, 8) if is_tied else weights(8, 8, seed=1)}
    torch.save(trained, tmp_path / "run.pt")
    found = Checkpoint.open(tmp_path / "run.pt", like=tmp_path / "base")
    assert_same_bits(computed(found), base if is_tied else trained)
    assert found._model.root.ties.is_tied == is_tied


def test_a_base_whose_files_lack_the_models_prefix_and_hold_masks(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_head=2, n_layer=1, vocab_size=64, n_positions=16)).eval()
    base = {name: weights(*tensor.shape) for name, tensor in model.transformer.state_dict().items()}
    base["h.0.attn.bias"] = torch.ones(1, 1, 16, 16).tril()
    write_checkpoint(tmp_path / "base", base, model.config.to_dict())
    torch.save(under("module.", model.state_dict()), tmp_path / "run.pt")
    checkpoint = Checkpoint.open(tmp_path / "run.pt", like=tmp_path / "base")
    assert checkpoint.keys() == base.keys()
    checkpoint.drop("h.0.attn.bias").save(tmp_path / "out")
    assert torch.equal(logits(load_model(tmp_path / "out", dtype=torch.float32)), logits(model))


def test_frozen_weights_come_from_the_base(tmp_path):
    found = opened(tmp_path, without(EMBEDDING, TRAINED))
    assert_same_bits(computed(found), TRAINED | {EMBEDDING: BASE[EMBEDDING]})
    assert any(f"lacks {EMBEDDING}, which counts as frozen" in note for note in found.explain().notes)


def test_a_tied_weight_that_was_saved_as_the_head_is_not_taken_for_frozen(tmp_path):
    found = opened(tmp_path, without(EMBEDDING, TRAINED), without(HEAD, BASE), tie_word_embeddings=True)
    assert_same_bits(computed(found), without(HEAD, TRAINED) | {EMBEDDING: TRAINED[HEAD]})


def test_what_may_be_renamed_or_in_another_shard_is_not_taken_for_frozen(tmp_path):
    renamed = opened(tmp_path, without(HEAD, TRAINED) | {"output.weight": TRAINED[HEAD]})
    with pytest.raises(HazardError, match=r"no place for the run's output\.weight.*unused-weights"):
        renamed.save(tmp_path / "out")
    run = write_checkpoint(tmp_path / "run", [without(HEAD, TRAINED), {HEAD: TRAINED[HEAD]}])
    with pytest.raises(RefusedError, match="one shard of several"):
        Checkpoint.open(run / "model-00001-of-00002.safetensors", like=tmp_path / "base")


@pytest.mark.parametrize(
    "trained_with",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 100.0},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "rope_theta": 9.0, "max_position_embeddings": 4},
        {"hidden_act": "relu", "rms_norm_eps": 0.1},
    ],
)
@pytest.mark.parametrize("of_base", [{"rope_theta": 500.0}, {"rope_parameters": {"rope_theta": 500.0}}])
def test_the_result_computes_what_the_run_did(tmp_path, of_base, trained_with):
    tensors = {name: tensor.float() * 8 for name, tensor in BASE.items()}
    base = write_checkpoint(tmp_path / "base", BASE, CONFIG | of_base)
    rope = {} if "hidden_act" not in trained_with else of_base
    run = write_checkpoint(tmp_path / "run", tensors, CONFIG | rope | trained_with | {"use_cache": False})
    Checkpoint.open(run, like=base).save(tmp_path / "out")
    assert "use_cache" not in read_config(tmp_path / "out")
    found, expected = (logits(load_model(folder, dtype=torch.float32)) for folder in (tmp_path / "out", run))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("is_base_flat", [False, True])
@pytest.mark.parametrize("is_run_flat", [False, True])
def test_a_language_models_settings_are_kept_wherever_either_config_has_them(tmp_path, is_base_flat, is_run_flat):
    from transformers import AutoConfig

    def config(*, is_flat, **text):
        text |= {"hidden_size": 16}
        return {"model_type": "qwen2_5_vl", **(text if is_flat else {"text_config": text})}

    base = write_checkpoint(tmp_path / "base", BASE, config(is_flat=is_base_flat, rope_theta=500.0))
    run = write_checkpoint(tmp_path / "run", TRAINED, config(is_flat=is_run_flat, rope_theta=9.0, rms_norm_eps=0.1))
    found = AutoConfig.for_model(**Checkpoint.open(run, like=base).config).text_config
    assert (found.rope_parameters["rope_theta"], found.rms_norm_eps, found.hidden_size) == (9.0, 0.1, 16)


def test_the_layers_that_a_shallower_run_lacks_are_not_taken_for_frozen(tmp_path):
    base = write_checkpoint(tmp_path / "base", BASE, CONFIG)
    Checkpoint.open(base).keep_layers([0]).save(tmp_path / "run")
    with pytest.raises(RefusedError, match="num_hidden_layers is 1 in the run and 2 in the base"):
        Checkpoint.open(tmp_path / "run", like=base)


def test_a_run_that_learned_only_a_prompt_is_refused(tmp_path):
    import peft

    model = load_model(write_checkpoint(tmp_path / "model", BASE, CONFIG))
    tuned = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(RefusedError, match="learned a prompt"):
        opened(tmp_path, tuned.state_dict())


def test_the_result_is_prompted_and_stops_as_the_run_was(tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    from tests.inference.support import write_reader

    base = write_reader(tmp_path / "base", template=None)
    (base / "chat_template.jinja").write_text("the base's")
    (base / "generation_config.json").write_text('{"eos_token_id": 3, "do_sample": true, "temperature": 0.6}')
    run = write_reader(tmp_path / "run", template="as trained")
    (run / "generation_config.json").write_text('{"eos_token_id": 257}')
    Checkpoint.open(run, like=base).save(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "as trained"
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.eos_token_id, generation.temperature) == ([257, 3], 0.6)


@pytest.mark.parametrize("with_frozen", [True, False])
@pytest.mark.parametrize(
    ("settings_file", "options"),
    [
        ("lora_train_meta.json", {}),
        ("lora_adapter/adapter_config.json", {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("adapter_config.json", {"use_rslora": True, "target_modules": ["embed_tokens", "up_proj"]}),
    ],
)
def test_a_run_that_trained_an_adapter_gives_the_merged_model(tmp_path, with_frozen, settings_file, options):
    import peft

    base = write_checkpoint(tmp_path / "base", *llama_tensors(dtype=torch.float32))
    settings = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(load_model(base), peft.LoraConfig(**settings))
    trained = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    for seed, tensor in enumerate(trained.values()):
        tensor.data += weights(*tensor.shape, seed=seed, dtype=torch.float32)
    run = tmp_path / "run"
    (run / settings_file).parent.mkdir(parents=True)
    state = model.state_dict() if with_frozen else {name: tensor.data for name, tensor in trained.items()}
    torch.save(state, run / "model_world_size_1_rank_0.pt")
    with pytest.raises(RefusedError, match="scale is unknown"):
        Checkpoint.open(run, like=base)
    (run / settings_file).write_text(json.dumps({"peft_type": "LORA", **settings}))
    Checkpoint.open(run, like=base).save(tmp_path / "out")
    torch.testing.assert_close(logits(load_model(tmp_path / "out")), logits(model.eval()), atol=1e-4, rtol=0)


def test_the_command_prints_the_warnings_of_opening(tmp_path, capsys):
    with pytest.warns(LazyCkptWarning):
        opened(tmp_path, TRAINED | {"v_head.summary.weight": torch.ones(1, 16)})
    assert main(["convert", str(tmp_path / "run.pt"), str(tmp_path / "out"), "--like", str(tmp_path / "base")]) == 0
    assert "warning: The base has no place for the run's v_head" in capsys.readouterr().err

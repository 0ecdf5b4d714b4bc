import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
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
        (without("model.norm.weight", TRAINED), r"nothing for 1 of the base's 21 tensors: model\.norm\.weight"),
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

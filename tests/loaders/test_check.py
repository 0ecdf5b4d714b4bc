"""`check`, `target`, and what a save says of its result."""

import json
import warnings

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from lazyckpt.loaders.consistency import contradictions
from tests.support import read_tensors, write_checkpoint

EMBEDDING = "model.embed_tokens.weight"
NORM = "model.layers.1.input_layernorm.weight"


def without(tensors, part):
    return {name: tensor for name, tensor in tensors.items() if part not in name}


# Each changes the tensors or the config of a sound model. The text is what `check` must say.
DAMAGE = {
    "last layer gone": (lambda t: without(t, "layers.1."), {}, "no tensor of model.layers.1."),
    "first layer gone": (lambda t: without(t, "layers.0."), {}, "no tensor of model.layers.0."),
    "a layer too many": (dict, {"num_hidden_layers": 1}, "ignore model.layers.1"),
    "other vocabulary": (dict, {"vocab_size": 1000}, "vocab_size is 1000"),
    "untied head gone": (lambda t: without(t, "lm_head"), {"tie_word_embeddings": False}, "no output head"),
    "data parallel": (lambda t: {f"module.{name}": t[name] for name in t}, {}, "keep the module."),
    "compiled": (lambda t: {f"_orig_mod.{name}": t[name] for name in t}, {}, "keep the _orig_mod."),
    "ungathered": (lambda t: t | {NORM: torch.empty(0, dtype=torch.bfloat16)}, {}, f"{NORM} holds no values"),
}


def damaged(tmp_path, llama, name):
    change, settings, _ = DAMAGE[name]
    config = Checkpoint.open(llama).config | settings
    return write_checkpoint(tmp_path / "damaged", change(read_tensors(llama)), config)


def loads_whole(folder):
    from transformers import AutoModelForCausalLM

    try:
        _, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    except RuntimeError:
        return False
    return not any(info.values())


@pytest.mark.parametrize("name", DAMAGE)
def test_weights_that_contradict_the_config_fail_the_check_and_are_refused(tmp_path, llama, name, capsys):
    folder = damaged(tmp_path, llama, name)
    said = DAMAGE[name][2]
    assert not loads_whole(folder)

    check = Checkpoint.open(folder).check()
    assert not check and said in " ".join(check.contradictions)
    assert "loads" not in check.loaders.values()
    assert main(["check", str(folder)]) == 1
    assert main(["convert", str(folder), str(tmp_path / "planned"), "--dry-run"]) == 2
    assert all(said in stream for stream in capsys.readouterr())
    with pytest.raises(HazardError, match="--allow config-mismatch"):
        Checkpoint.open(folder).save(tmp_path / "out")
    with pytest.warns(LazyCkptWarning) as caught:
        Checkpoint.open(folder).save(tmp_path / "out", allow="config-mismatch")
    assert any(said in str(warning.message) for warning in caught)


@pytest.mark.parametrize("vocabulary", [{}, {"vocab_size": 8}])
@pytest.mark.parametrize(
    ("model_type", "outer", "inner", "is_tied"),
    [
        ("llava", None, None, False),
        ("llava", False, True, True),
        ("gemma3", None, False, True),
        ("gemma3", False, True, False),
    ],
)
def test_a_head_is_missed_exactly_where_transformers_does_not_tie(model_type, outer, inner, is_tied, vocabulary):
    top, text = ({} if flag is None else {"tie_word_embeddings": flag} for flag in (outer, inner))
    classes = [f"{model_type.title()}ForConditionalGeneration"]
    config = {"model_type": model_type, "architectures": classes, "text_config": text | vocabulary, **top}
    model = Checkpoint.from_tensors({f"language_model.{EMBEDDING}": torch.ones(8, 8)}, config=config)
    assert any("no output head" in each.cause for each in contradictions(model._model)) != is_tied


def test_dropping_a_layer_is_warned_of_only_where_a_config_is_written(tmp_path, llama):
    shorter = Checkpoint.open(llama).drop("layers.1")
    with pytest.warns(LazyCkptWarning, match=r"no tensor of model\.layers\.1"):
        shorter.save(tmp_path / "folder")
    assert shorter.save(tmp_path / "file.safetensors").warnings == []


@pytest.mark.parametrize("format", [None, "fp8", "int4", "nvfp4"])
def test_a_consistent_job_stays_quiet(tmp_path, llama, format, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", LazyCkptWarning)
        checkpoint = Checkpoint.open(llama)
        report = (checkpoint.quantize(format) if format else checkpoint).save(tmp_path / "out")
    assert report.warnings == []
    assert main(["check", str(tmp_path / "out"), "--target", "transformers", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loaders"] == {"transformers": "loads"}


def test_a_target_refuses_what_is_otherwise_a_warning(llama):
    source = Checkpoint.open(llama)
    split = source.quantize("fp8", exclude="v_proj")
    assert "vLLM joins" in split.explain().warnings[0]
    assert split.check() and split.check(target="transformers") and not split.check(target="vllm")
    with pytest.raises(RefusedError, match=r"The target is vLLM, and it fails.*v_proj"):
        source.quantize("fp8", exclude="v_proj", target="vllm")
    assert source.quantize("fp8", exclude="v_proj", target="transformers").explain().warnings == []


def test_a_later_step_cannot_spoil_the_result_for_its_target(llama):
    served = Checkpoint.open(llama).quantize("fp8", target="vllm")
    with pytest.raises(RefusedError, match="The target is vLLM"):
        served.dequantize(include="v_proj")


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
def test_the_plan_warns_of_the_result_and_not_of_a_state_on_the_way(llama):
    chain = Checkpoint.open(llama).quantize("fp8", include="q_proj").quantize("fp8", include=["k_proj", "v_proj"])
    assert chain.explain().warnings == []


def test_an_unknown_target_is_refused(llama):
    with pytest.raises(RefusedError, match="Choose from: transformers, vllm"):
        Checkpoint.open(llama).check(target="ollama")


def test_the_summary_gives_sizes_bits_loaders_and_reasons(tmp_path, llama):
    report = Checkpoint.open(llama).quantize("int4").save(tmp_path / "out")
    before = read_tensors(llama).values()
    after = read_tensors(tmp_path / "out").values()
    bits = 8 * sum(tensor.nbytes for tensor in after) / sum(tensor.numel() for tensor in before)
    assert report.plan.source_bytes == sum(tensor.nbytes for tensor in before)
    assert report.plan.bits_per_weight == bits
    for said in (f"{bits:.2f} bits a weight", "transformers: loads", f"it is an embedding: {EMBEDDING}"):
        assert said in str(report)

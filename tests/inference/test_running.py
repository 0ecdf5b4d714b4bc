"""One layer at a time gives what transformers gives with the whole model."""

import json
import math
import threading

import pytest
import torch

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.inference import private
from lazyckpt.inference.stash import Stash
from lazyckpt.inference.stream import HiddenStates
from lazyckpt.inference.weights import Weights
from lazyckpt.steps.calibrate import runnable
from tests.inference.support import random_ids, saved
from tests.support import llama_tensors, write_checkpoint
from tools.transformers_loading import load

CPU = torch.device("cpu")
ARCHITECTURES = (
    *("llama", "gpt2", "opt", "bloom", "falcon", "phi3", "gemma3", "gemma3n_text", "gemma4", "llava", "mamba2"),
    *("mixtral", "qwen3_moe", "qwen3_next", "qwen3_vl_moe", "deepseek_v3", "gpt_oss", "llama4", "granitemoe"),
)


def layer_by_layer(folder, batches, allowance=0):
    _, network = runnable(Checkpoint.open(folder)._model, "Testing")
    stash = Stash(allowance)
    with network.prepared(CPU), HiddenStates(network, batches, Weights(stash, CPU)) as states:
        for _ in states.layers():
            states.advance(Weights(stash, CPU))
        return [torch.cat(list(states.logits(number))) for number in range(len(batches))]


def whole(folder, batches):
    model, _ = load(folder, dtype=torch.float32, experts_implementation="eager")
    with torch.no_grad():
        return [model(input_ids=ids, use_cache=False).logits.flatten(0, 1) for ids in batches]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_logits_are_the_whole_models(tiny, architecture):
    batches = [torch.tensor(random_ids(6, 48)), torch.tensor(random_ids(1, 7))]
    found = layer_by_layer(tiny(architecture), batches)
    torch.testing.assert_close(found, whole(tiny(architecture), batches), rtol=0, atol=0)


def test_smollm_gives_its_logits_with_a_head_in_blocks(smollm):
    batches = [torch.tensor(random_ids(2, 32)) * 400]
    torch.testing.assert_close(layer_by_layer(smollm, batches, 1 << 24), whole(smollm, batches), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("architecture", "format"), [("llama", "nvfp4"), ("qwen3_moe", "int4"), ("gpt_oss", "mxfp4")])
def test_evaluate_gives_the_figures_of_the_loaded_models(tiny, tmp_path, architecture, format):
    source = Checkpoint.open(tiny(architecture))
    packed = Checkpoint.open(saved(source.quantize(format), tmp_path / "packed"))
    decoded = saved(packed.dequantize(), tmp_path / "decoded")
    sequences = [*random_ids(4, 40), *random_ids(1, 9)]
    batches = [torch.tensor([ids]) for ids in sequences]
    found, expected = (
        torch.cat([logits[:-1] for logits in whole(folder, batches)]).double().log_softmax(-1)
        for folder in (decoded, tiny(architecture))
    )
    following = torch.tensor([token for ids in sequences for token in ids[1:]])

    result = packed.evaluate(source, sequences)

    divergence = torch.nn.functional.kl_div(found, expected, log_target=True, reduction="batchmean")
    assert result.kl == pytest.approx(float(divergence), rel=1e-3)
    assert result.top1 == pytest.approx(float((found.argmax(1) == expected.argmax(1)).double().mean()))
    for perplexity, logits in ((result.perplexity, found), (result.reference_perplexity, expected)):
        assert perplexity == pytest.approx(math.exp(torch.nn.functional.nll_loss(logits, following)), rel=1e-4)
    assert result.tokens == len(following)
    assert source.quantize(format).evaluate(source, sequences).kl == result.kl


def test_the_command_finds_no_distance_from_a_model_to_itself(reader, capsys):
    assert main(["evaluate", str(reader), str(reader), "--data", "builtin", "--samples", "3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["kl"], result["top1"], result["perplexity"]) == (0, 1, result["reference_perplexity"])


def test_models_of_other_vocabularies_are_not_compared(reader, llama):
    with pytest.raises(RefusedError, match="96 tokens and the reference 264"):
        Checkpoint.open(llama).evaluate(reader, random_ids())


@pytest.mark.parametrize(
    ("changes", "dropped", "message"),
    [
        ({"architectures": ["OwnForCausalLM"], "model_type": "own"}, None, "runs no code from a checkpoint"),
        ({}, "model.layers.1.mlp.up_proj.weight", "no tensor for model.layers.1.mlp.up_proj.weight"),
        ({"intermediate_size": 128}, None, "but the config makes"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_any_weight_is_read(tmp_path, changes, dropped, message):
    tensors, config = llama_tensors()
    tensors.pop(dropped, None)
    folder = write_checkpoint(tmp_path / "model", tensors, config | changes | {"auto_map": {"AutoModel": "own.Model"}})
    (folder / "own.py").write_text("raise SystemExit('remote code ran')")
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(folder).calibrate(random_ids())


def test_a_model_that_needs_more_than_text_is_refused(tiny):
    with pytest.raises(RefusedError, match="needs more than text"):
        Checkpoint.open(tiny("t5")).calibrate(random_ids())


def test_a_transformers_whose_private_parts_differ_is_named(llama, monkeypatch):
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(
        RefusedError, match=f"cannot drive the loader of transformers {private.transformers.__version__}"
    ):
        Checkpoint.open(llama).calibrate(random_ids())


def test_a_damaged_weight_is_named_and_leaves_no_thread_or_file(tmp_path, scratch):
    tensors, config = llama_tensors()
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    calibration = Checkpoint.open(write_checkpoint(tmp_path / "model", tensors, config)).calibrate(random_ids())
    threads = threading.active_count()
    with pytest.raises(RefusedError, match=r"inputs of model\.layers\.0\.mlp\.down_proj\.weight hold NaN"):
        calibration.save(tmp_path / "out.safetensors")
    assert threading.active_count() == threads
    assert not (tmp_path / "out.safetensors").exists()

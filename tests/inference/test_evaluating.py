"""`evaluate` goes through the vocabulary in blocks, and `evaluate_all` runs the reference once."""

import json
import math
import random

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, RefusedError, evaluate_all
from lazyckpt.cli import main
from lazyckpt.inference import evaluation, head, matrices
from lazyckpt.inference.divergence import score_tokens
from lazyckpt.inference.stream import HiddenStates
from lazyckpt.inference.weights import Weights
from tests.containers.gguf.models import write_llama
from tests.inference.support import TEXT, random_ids, saved, write_reader
from tests.support import llama_tensors, write_checkpoint
from tools.transformers_loading import load

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")


@pytest.mark.parametrize("seed", range(20))
def test_blocks_of_logits_give_the_figures_of_whole_ones(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    width, block = chance.randint(8, 200), chance.randint(1, 70)
    expected = (torch.randn(30, width) * chance.choice([0.1, 3, 30])).round(decimals=chance.choice([0, 4]))
    found = expected + torch.randn(30, width) * chance.choice([0, 0.01, 1]) + chance.choice([0, 40])
    ruled_out = chance.randint(0, width // 2)
    expected[:, :ruled_out] = found[:, :ruled_out] = chance.choice([-torch.inf, torch.finfo(torch.float32).min])
    following = torch.randint(ruled_out, width, (30,))

    (scores,) = score_tokens(following, iter(expected.clone().split(block, 1)), [iter(found.clone().split(block, 1))])

    ours, theirs = (logits[:, ruled_out:].double().log_softmax(-1) for logits in (found, expected))
    divergence = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)
    torch.testing.assert_close(scores.divergence, divergence, rtol=1e-5, atol=2e-5)
    assert scores.agreement.tolist() == (found.argmax(-1) == expected.argmax(-1)).tolist()
    for loss, logits in ((scores.loss, ours), (scores.reference_loss, theirs)):
        wanted = torch.nn.functional.nll_loss(logits, following - ruled_out, reduction="none")
        torch.testing.assert_close(loss, wanted, rtol=1e-5, atol=1e-5)


@pytest.fixture
def heads(monkeypatch):
    """Cuts tiny heads into uneven blocks, and records whether each works in them."""
    monkeypatch.setattr(head, "BLOCK_COLUMNS", 37)
    monkeypatch.setattr(matrices, "BLOCK_ELEMENTS", 3000)
    monkeypatch.setattr(evaluation, "_TOKENS_AT_ONCE", 50)
    in_blocks = []

    def recorded(*arguments):
        made = head.Head(*arguments)
        in_blocks.append(made.works_in_blocks)
        return made

    monkeypatch.setattr(evaluation, "Head", recorded)
    return in_blocks


def assert_figures_of_whole_models(folder, tmp_path, settings):
    torch.manual_seed(0)
    source = Checkpoint.open(folder).with_config(settings) if settings else Checkpoint.open(folder)
    tensors = {name: tensor.torch() for name, tensor in source.items()}
    folders = []
    for name in ("model", "reference"):  # Noise also gives the head's bias values, and the logits a range to cap.
        noisy = {key: each + 0.1 * torch.randn_like(each) for key, each in tensors.items() if each.is_floating_point()}
        folders.append(saved(source.with_tensors(noisy), tmp_path / name))
    ids = torch.tensor(random_ids(4, 40))
    with torch.no_grad():
        logits = [load(each, dtype=torch.float32)[0](input_ids=ids, use_cache=False).logits for each in folders]
    found, expected = (each[:, :-1].flatten(0, 1).double().log_softmax(-1) for each in logits)
    divergences = torch.nn.functional.kl_div(found, expected, log_target=True, reduction="none").sum(-1)

    result = Checkpoint.open(folders[0]).evaluate(folders[1], ids.tolist())

    assert result.kl == pytest.approx(float(divergences.mean()), rel=1e-4)
    assert result.kl_p99 == pytest.approx(float(divergences.quantile(0.99)), rel=1e-4)
    assert result.top1 == pytest.approx(float((found.argmax(1) == expected.argmax(1)).double().mean()))
    loss = torch.nn.functional.nll_loss(found, ids[:, 1:].flatten())
    assert result.perplexity == pytest.approx(math.exp(loss), rel=1e-4)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 1.5}),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.5}),
        *((name, {}) for name in ("phi", "gpt2", "llava", "mamba2")),
    ],
)
def test_capped_scaled_biased_and_tied_heads_work_in_blocks(tiny, tmp_path, heads, architecture, settings):
    assert_figures_of_whole_models(tiny(architecture), tmp_path, settings)
    assert heads == [True, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits.index_fill(-1, torch.tensor([2, 93]), -30),
        lambda logits: logits.index_fill(-1, torch.tensor([2]), -30),
        lambda logits: logits / logits.std(-1, keepdim=True),
        lambda logits: logits[..., :92],
    ],
    ids=["masks-a-late-id", "masks-an-early-id", "normalizes", "cuts-padding"],
)
def test_a_head_whose_logits_depend_on_their_place_is_taken_whole(llama, tmp_path, heads, monkeypatch, change):
    from transformers import LlamaForCausalLM

    forward = LlamaForCausalLM.forward

    def changed(self, **inputs):
        output = forward(self, **inputs)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", changed)
    assert_figures_of_whole_models(llama, tmp_path, {})
    assert heads == [False, False]


def test_a_head_is_read_once_for_a_batch(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", *llama_tensors(layers=1, vocabulary=40000))
    reads = []
    each_block = Weights.each_block
    monkeypatch.setattr(Weights, "each_block", lambda self, one: reads.append(one.names) or each_block(self, one))
    evaluate_all({"a": folder, "b": folder}, folder, random_ids(4, 256))
    assert reads.count(("lm_head.weight",)) == 3 * (1 + 2), "two reads of each are its trial"


@pytest.mark.parametrize("group", [8, 2])
def test_each_of_several_builds_gets_the_figures_of_its_own_run(tmp_path, monkeypatch, group):
    write_llama(tmp_path / "source", 128, 256)
    source, ids = Checkpoint.open(tmp_path / "source"), [*random_ids(4, 40), *random_ids(1, 9)]
    builds = {name: saved(source.quantize(name.partition(".")[0]), tmp_path / name) for name in ("q4_0.gguf", "mlx")}
    builds |= {
        "gptq": saved(source.quantize("int4", method="gptq", calibration=ids), tmp_path / "scaled"),
        "fp8": source.quantize("fp8"),
        5: source,
    }
    alone = {name: evaluate_all({name: each}, source, ids)[name] for name, each in builds.items()}
    passes = []
    layers = HiddenStates.layers
    monkeypatch.setattr(HiddenStates, "layers", lambda self: passes.append(1) or layers(self))
    monkeypatch.setattr(evaluation, "_LARGEST_GROUP", group)
    calls = []

    results = evaluate_all(builds, source, ids, progress=lambda *call: calls.append(call))

    assert list(results.items()) == list(alone.items())
    assert len({each.kl for each in results.values()}) == len(builds) == len(passes) - 1
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    assert results["fp8"] == builds["fp8"].evaluate(source, ids)


def test_the_command_prints_a_table_of_several_builds(reader, tmp_path, capsys):
    build = str(saved(Checkpoint.open(reader).quantize("fp8"), tmp_path / "fp8\x1b[2J"))
    command = ["evaluate", build, str(reader), str(reader), "--data", "builtin", "--samples", "2"]
    assert main([*command, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results[build]["kl_p99"] > results[build]["kl"] > results[str(reader)]["kl"] == 0
    assert main(command) == 0
    assert f"{results[build]['kl']:.4g}" in next(
        line for line in capsys.readouterr().out.splitlines() if r"\x1b" in line
    )


def test_a_bad_candidate_is_named_before_anything_runs(reader, llama, monkeypatch):
    monkeypatch.setattr(HiddenStates, "layers", None)
    with pytest.raises(RefusedError, match=r"^small: The model has 96 tokens"):
        evaluate_all({"good": reader, "small": llama}, reader, random_ids())
    other = Checkpoint.open(reader).with_config({"rms_norm_eps": 0.1}).merge(reader)
    with pytest.raises(HazardError, match=r"^mixed: merge"):
        evaluate_all({"good": reader, "mixed": other}, reader, random_ids())
    for candidates in ({}, [reader], Checkpoint.open(reader)):
        with pytest.raises(RefusedError, match="expected a dict"):
            evaluate_all(candidates, reader, random_ids())


def test_candidates_must_read_alike_for_a_reference_without_a_tokenizer(reader, tmp_path):
    bare = write_checkpoint(tmp_path / "bare", *llama_tensors(vocabulary=264))
    other = write_reader(tmp_path / "other", template="{% for m in messages %}>{{ m.content }}{% endfor %}")
    chats = [{"messages": [{"role": "user", "content": TEXT}]}]
    assert evaluate_all({"a": reader, "b": other}, bare, [TEXT])["b"].tokens > 100
    with pytest.raises(RefusedError, match=r"^b: The reference has no tokenizer"):
        evaluate_all({"a": reader, "b": other}, bare, chats)


def test_a_damaged_candidate_spoils_only_its_own_figures(llama):
    source = Checkpoint.open(llama)
    damaged = source.map(lambda rows: rows * torch.nan, include="lm_head")
    results = evaluate_all({"damaged": damaged, "sound": source}, source, random_ids())
    assert math.isnan(results["damaged"].kl) and math.isnan(results["damaged"].kl_p99)
    assert results["sound"].kl == 0
    with pytest.raises(RefusedError, match="reference's logits hold NaN"):
        source.evaluate(damaged, random_ids())

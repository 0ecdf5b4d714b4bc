"""`extract_lora`, against a truncated SVD and PEFT. `editing/test_shapes.py` has it on other architectures."""

import json

import pytest
import torch
from peft import PeftModel

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from lazyckpt.cli import main
from tests.support import (
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_files,
    read_tensors,
    weights,
    write_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:Rank .* captures only")
PREFIX = "base_model.model."


def noise(*shape, seed=0):
    return weights(*shape, seed=seed, dtype=torch.float32, scale=1)


def with_spectrum(values, rows, columns):
    left, right = (torch.linalg.qr(noise(size, len(values), seed=size)).Q for size in (rows, columns))
    return left * values @ right.T


def extracted(difference, rank):
    base = Checkpoint.from_tensors({"fc.weight": torch.zeros_like(difference)})
    return Checkpoint.from_tensors({"fc.weight": difference}).extract_lora(base, rank=rank)


def product(tensors, module="fc"):
    return tensors[f"{PREFIX}{module}.lora_B.weight"].double() @ tensors[f"{PREFIX}{module}.lora_A.weight"].double()


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
@pytest.mark.parametrize(("shape", "rank"), [((700, 300), 8), ((40, 900), 16), ((9, 12), 32)])
def test_a_difference_of_rank_8_is_recovered(shape, rank, scale):
    difference = with_spectrum(torch.logspace(0, -3, 8), *shape) * scale
    error = product(computed(extracted(difference, rank))) - difference
    assert error.norm() < 1e-5 * difference.double().norm()


SPECTRA = {
    "flat": lambda index: 1 - index / 1000,
    "slow": lambda index: (index + 1) ** -0.5,
    "harmonic": lambda index: 1 / (index + 1),
    "steep": lambda index: 0.8**index + 1e-5,
    "a step above noise": lambda index: 1 + 2.0 * (index < 8),
    "a plateau": lambda index: 0.1 + (index < 40) * (1 - index / 200),
}


@pytest.mark.parametrize("rank", [1, 8, 32])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_within_2_percent_of_a_truncated_svds(tmp_path, spectrum, rank):
    difference = with_spectrum(SPECTRA[spectrum](torch.arange(400.0)), 400, 600)
    report = extracted(difference, rank).save(tmp_path / "out", allow="lost-delta")
    error = (product(read_tensors(tmp_path / "out")) - difference).norm()
    assert error < 1.02 * torch.linalg.svdvals(difference.double())[rank:].norm()
    share = 1 - (error / difference.norm()).item() ** 2
    assert report.measurements[-1]["shares_captured"] == {"fc.weight": pytest.approx(share, abs=1e-5)}


def test_the_bytes_are_the_same_when_the_difference_goes_to_disk(tmp_path):
    base, tuned = (
        write_checkpoint(tmp_path / str(seed), {"fc.weight": weights(3000, 2048, seed=seed)}) for seed in (0, 1)
    )
    job = Checkpoint.open(tuned).extract_lora(base, rank=4)
    with pytest.warns(LazyCkptWarning, match="Rank 4 captures only 1% of the difference"):
        assert not job.save(tmp_path / "roomy", threads=3, allow="lost-delta").plan.disk_stages
    cap = job.explain().min_memory
    assert job.save(tmp_path / "tight", threads=1, max_memory=cap, allow="lost-delta").plan.disk_stages
    assert read_files(tmp_path / "roomy") == read_files(tmp_path / "tight")


@pytest.fixture
def pair(tmp_path):
    """A base with biases, and a model in which two matrices, a bias, a norm and the embedding differ."""
    tensors, config = llama_tensors(dtype=torch.float32)
    tensors |= {name.replace("weight", "bias"): noise(128) / 50 for name in tensors if "self_attn" in name}
    config["attention_bias"] = True
    tuned = dict(tensors)
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"):
        tuned[name] = tensors[name] + with_spectrum(torch.ones(8), *tensors[name].shape)
    for name in ("model.layers.1.self_attn.v_proj.bias", "model.norm.weight", "model.embed_tokens.weight"):
        tuned[name] = tensors[name] * 1.5
    return write_checkpoint(tmp_path / "base", tensors, config), write_checkpoint(tmp_path / "tuned", tuned, config)


def test_peft_loads_the_adapter_and_lora_merge_merges_it_back(pair, tmp_path, capsys):
    base, tuned = pair
    (tuned / "chat_template.jinja").write_text("tuned")
    (tuned / "README.md").write_text("A whole model")
    adapter = tmp_path / "adapter"
    assert main(["convert", str(tuned), str(adapter), "--extract-lora", str(base), "--rank", "8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["steps"][0]["measurements"]["share_captured"] == pytest.approx(1, abs=1e-5)
    assert report["tensors"]["lm_head.weight"] == "left out, as it equals the base's"
    files = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", "lazyckpt.json"]
    assert sorted(read_files(adapter)) == files
    whole = sorted(name.removeprefix(PREFIX) for name in read_tensors(adapter) if "lora_" not in name)
    assert whole == [
        "model.embed_tokens.weight",
        "model.layers.1.self_attn.v_proj.base_layer.bias",
        "model.norm.weight",
    ]

    expected = logits(load_model(tuned))
    assert not torch.allclose(logits(load_model(base)), expected, atol=0.1)
    assert torch.allclose(logits(PeftModel.from_pretrained(load_model(base), adapter)), expected, atol=1e-4)
    for source in (adapter, Checkpoint.open(tuned).extract_lora(base, rank=8)):
        assert Checkpoint.open(base).lora_merge(source).verify(tuned, max_error=1e-5).ok


def test_the_base_may_be_quantized_and_the_vocabulary_larger(pair, tmp_path):
    base = Checkpoint.open(pair[0]).quantize("int8")
    tuned = base.dequantize().resize_vocab(100)
    with pytest.warns(LazyCkptWarning, match="No linear weight differs"):
        report = tuned.extract_lora(base, rank=2).save(tmp_path / "adapter")
    assert "resize_token_embeddings(100)" in str(report)
    with pytest.warns(LazyCkptWarning):
        merged = base.dequantize().lora_merge(tmp_path / "adapter")
        merged.save(tmp_path / "merged", allow="tokenizer-mismatch")
    assert_same_bits(read_tensors(tmp_path / "merged"), computed(tuned))
    assert merged.config == tuned.config


def test_an_adapter_that_holds_little_or_nothing_of_the_difference_is_refused(pair, tmp_path):
    base, tuned = pair
    with pytest.raises(RefusedError, match=r"Rank 2 captures only 25% of the difference.*--allow lost-delta"):
        Checkpoint.open(tuned).extract_lora(base, rank=2).save(tmp_path / "poor")
    with pytest.raises(RefusedError, match=r"factors are zero.*--allow lost-delta"):
        Checkpoint.open(base).extract_lora(base, rank=2).save(tmp_path / "empty")


def test_what_cannot_be_extracted_is_refused(pair, tmp_path, capsys):
    base, tuned = pair
    with pytest.raises(RefusedError, match="rank: expected a whole number from 1"):
        Checkpoint.open(tuned).extract_lora(base, rank=0)
    with pytest.raises(RefusedError, match=r"the base does not match this checkpoint. Only it has model.layers.1"):
        Checkpoint.open(tuned).keep_layers([0]).extract_lora(base, rank=1)
    with pytest.raises(RefusedError, match=r"fc\.weight holds NaN or infinity"):
        computed(extracted(torch.full((4, 4), torch.nan), 1))
    assert main(["convert", str(tuned), str(tmp_path / "out"), "--extract-lora", str(base)]) == 2
    assert "--extract-lora needs --rank N" in capsys.readouterr().err

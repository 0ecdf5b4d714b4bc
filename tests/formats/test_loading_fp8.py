"""Whole models: the choice of weights, the config, and what transformers makes of the result."""

import runpy
import sys

import pytest
import torch

from benchmarks.measure import LAZYCKPT, ROOT, measure
from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.support import (
    SMOLLM,
    assert_same_bits,
    computed,
    llama_tensors,
    load_model,
    logits,
    read_tensors,
    weights,
    write_checkpoint,
)


def test_smollm_from_the_hub_equals_llmcompressor_and_still_talks(tmp_path, smollm, llmcompressor):
    from transformers import AutoTokenizer

    out = tmp_path / "out"
    command = [
        *LAZYCKPT,
        "convert",
        SMOLLM,
        out,
        "--quantize",
        "fp8",
        "--max-shard-size",
        "50MB",
        "--max-memory",
        "256MiB",
    ]
    run = measure(command, {"HF_HUB_CACHE": str(tmp_path / "empty-cache")})
    assert run.peak_mib < 256
    assert not (tmp_path / "empty-cache").exists()
    assert_same_bits(read_tensors(out), read_tensors(llmcompressor(smollm, "FP8_DYNAMIC")))

    tokenizer = AutoTokenizer.from_pretrained(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(load_model(out).generate(**prompt, max_new_tokens=7, do_sample=False)[0])
    assert answer.endswith("The capital of France is Paris.")


def test_ragged_weights_stay_dense_and_the_model_gives_its_decoded_logits(tmp_path):
    source = write_checkpoint(tmp_path / "in", *llama_tensors(hidden=128, mlp=192))
    with pytest.warns(LazyCkptWarning, match="left dense"):
        quantized = Checkpoint.open(source).quantize("fp8-block", target="transformers")
    assert "ragged" in quantized.explain().left_alone["model.layers.1.mlp.up_proj.weight"]
    assert "model.layers.1.mlp.up_proj" in quantized.config["quantization_config"]["modules_to_not_convert"]
    quantized.save(tmp_path / "fp8")
    quantized.dequantize().save(tmp_path / "dense")
    assert torch.equal(logits(load_model(tmp_path / "fp8")), logits(load_model(tmp_path / "dense")))


def test_excluded_and_partly_decoded_layers_load_with_their_decoded_logits(tmp_path, llama):
    from transformers import CompressedTensorsConfig

    quantized = Checkpoint.open(llama).quantize("fp8", exclude="layers.0.mlp").dequantize(include="layers.1.*.q_proj")
    quantized.save(tmp_path / "fp8")
    quantized.dequantize().save(tmp_path / "dense")
    loaded = load_model(tmp_path / "fp8", quantization_config=CompressedTensorsConfig(dequantize=True))
    expected = load_model(tmp_path / "dense").state_dict()
    assert_same_bits({name: tensor for name, tensor in loaded.state_dict().items() if name in expected}, dict(expected))


def test_a_format_that_holds_nothing_is_refused_with_what_would_work(smollm):
    with pytest.raises(RefusedError, match=r"none of the chosen weights.*ragged.*Use fp8.*block_size=64"):
        Checkpoint.open(smollm).quantize("fp8-block")


def test_conv1d_weights_are_refused_since_loaders_would_drop_their_scales(gpt2):
    with pytest.raises(RefusedError, match="Conv1D"):
        Checkpoint.open(gpt2).quantize("fp8")


def test_routers_heads_norms_and_unknown_tensors_are_left_alone(tmp_path):
    tensors, config = llama_tensors(layers=1)
    extras = {
        "model.layers.0.mlp.gate.weight": weights(4, 128),
        "model.layers.0.mlp.router.bias": weights(4, dtype=torch.float32),
        "model.layers.0.mlp.shared_expert_gate.weight": weights(1, 128),
        "mtp.layers.0.fc.weight": weights(128, 256),
        "vision_tower.blocks.0.fc.weight": weights(128, 128),
    }
    quantized = Checkpoint.open(write_checkpoint(tmp_path, tensors | extras, config)).quantize("fp8")
    result = computed(quantized)
    assert {name for name, tensor in result.items() if tensor.dtype is torch.float8_e4m3fn} == {
        name for name in tensors if name.endswith("_proj.weight")
    }
    assert_same_bits({name: result[name] for name in extras}, extras)
    ignored = set(quantized.config["quantization_config"]["ignore"])
    assert ignored >= {"lm_head", "mtp.layers.0.fc", "model.layers.0.mlp.gate", "vision_tower.blocks.0.fc"}


@pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")
def test_the_dequantize_example(tmp_path, llama, monkeypatch, capsys):
    Checkpoint.open(llama).quantize("fp8-grok").save(tmp_path / "fp8")
    stored = read_tensors(tmp_path / "fp8")

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["dequantize_fp8.py", "--input", str(tmp_path / "fp8"), *map(str, flags)])
        runpy.run_path(str(ROOT / "docs" / "examples" / "dequantize_fp8.py"), run_name="__main__")

    run("--output", tmp_path / "unwritten", "--verify", llama, "--no-save")
    assert "OK" in capsys.readouterr().out
    assert not (tmp_path / "unwritten").exists()
    run("--output", tmp_path / "out", "--dtype", "float16")
    expected = {
        name: (tensor.float() / stored[f"{name}.scale"][:, None] if f"{name}.scale" in stored else tensor).half()
        for name, tensor in stored.items()
        if not name.endswith(".scale")
    }
    assert_same_bits(read_tensors(tmp_path / "out"), expected)

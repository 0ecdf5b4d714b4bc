"""Two processes on the CPU fill DTensors from quantized checkpoints, each with its own shard."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint
from tests.support import assert_same_bits, computed, llama_tensors, load_model, logits, write_checkpoint
from tools.transformers_models import tiny_model

FORMATS = ["fp8", "int4", "nvfp4", "nf4"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    dense = write_checkpoint(folder / "dense", *llama_tensors(hidden=512, mlp=1024, layers=1, vocabulary=97))
    for format in FORMATS:
        Checkpoint.open(dense).quantize(format).save(folder / f"model-{format}")
    tiny_model("gpt_oss").save_pretrained(folder / "dense-gpt-oss")
    Checkpoint.open(folder / "dense-gpt-oss").quantize("mxfp4").save(folder / "gpt-oss")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    command = [sys.executable, "-P", Path(__file__).with_name("ranks.py")]
    environment = checkout_environment({"GLOO_SOCKET_IFNAME": "lo"})
    children = [subprocess.Popen([*command, str(rank), folder], env=environment) for rank in range(2)]
    try:
        assert [child.wait(timeout=600) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def whole_logits(folder, format):
    decoded = folder / f"decoded-{format}"
    Checkpoint.open(folder / f"model-{format}").dequantize("float32").save(decoded)
    return logits(load_model(decoded))


@pytest.mark.parametrize("format", FORMATS)
def test_each_rank_reads_half_and_gets_the_whole_models_logits(folder, ranks, format):
    expected = whole_logits(folder, format)
    for found in ranks:
        assert torch.allclose(found[f"model-{format}"]["logits"], expected, atol=1e-4)
        assert 0.49 < found[f"model-{format}"]["share"] < 0.6


@pytest.mark.parametrize("layout", ["by expert", "within experts", "strided"])
def test_each_rank_decodes_its_share_of_packed_experts(folder, ranks, layout):
    expected = computed(Checkpoint.open(folder / "gpt-oss").dequantize("float32").select("gate_up_proj", "down_proj"))
    for found in ranks:
        assert_same_bits(found[layout]["stacks"], expected)
        assert 0.49 < found[layout]["share"] < 0.6


@pytest.mark.parametrize("case", ["fsdp", "recipe"])
def test_a_fully_sharded_model_and_the_manuals_recipe_run(folder, ranks, case):
    for found in ranks:
        assert torch.allclose(found[case]["logits"], whole_logits(folder, "fp8"), atol=1e-4)

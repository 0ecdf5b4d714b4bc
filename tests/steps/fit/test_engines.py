"""Fitted models in the programs that they are for."""

import random
from dataclasses import replace

import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.loaders.check import verdicts_of
from lazyckpt.steps.quantize import Request, quantize
from lazyckpt.steps.quantize.fit.families.compressed_tensors import CompressedTensorsMenu
from lazyckpt.steps.quantize.step import Arranged
from lazyckpt.storage.filenames import CHANNEL_SCALING
from tests import llama_cpp
from tests.containers.gguf import models as gguf_models
from tests.containers.gguf.models import distance, sampled, transformers_logits
from tests.inference.support import random_ids, saved
from tests.loaders.vllm.conftest import sweep, vllm  # noqa: F401
from tests.loaders.vllm.models import MODELS, write_model
from tests.settings_judge import IDS, difference
from tests.support import load_model, logits, read_config

pytestmark = pytest.mark.filterwarnings("ignore::lazyckpt.LazyCkptWarning")

WEIGHT_FILES = ("model.safetensors", CHANNEL_SCALING)
DATA = random_ids(4, 40)
GGUF_TYPES = ("llama", "gpt2", "phi3", "gemma3_text", "granitemoe", "qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss")
MLX_TYPES = ("llama", "granitemoehybrid", "gemma4", "gpt_oss", "deepseek_v32", "qwen3_5_moe", "kimi_linear")


def between(checkpoint, smaller, larger, share, **options):
    """A size for the weights, this share of the way from one format's to another's."""
    low, high = (checkpoint.quantize(name, **options).explain().total_bytes for name in (smaller, larger))
    return int(low + share * (high - low))


@pytest.mark.parametrize("method", sampled(["search", "gptq"], "search"))
@pytest.mark.parametrize("name", sampled(GGUF_TYPES, "granitemoe"))
def test_llama_cpp_computes_what_the_decoded_model_does(tmp_path, name, method):
    source = Checkpoint.open(gguf_models.write_model(tmp_path / "source", name))
    size = between(source, "q4_0", "q8_0", 0.5)
    path = saved(source.quantize("gguf", fit=size, calibration=DATA, method=method), tmp_path / "fitted.gguf")
    assert 0.99 * size <= path.stat().st_size <= size
    assert len({tensor.tensor_type for tensor in llama_cpp.gguf().GGUFReader(path).tensors}) > 2
    decoded = saved(Checkpoint.open(path).dequantize("float32"), tmp_path / "decoded")
    assert distance(llama_cpp.logits(path, IDS), transformers_logits(decoded)) < 0.1  # It rounds the activations.


@pytest.mark.parametrize("method", sampled(["search", "gptq"], "search"))
@pytest.mark.parametrize("name", sampled(MLX_TYPES, "granitemoehybrid"))
def test_mlx_lm_computes_what_the_decoded_model_does(tmp_path, name, method):
    from mlx_lm.utils import load_model

    from tests.formats.mlx_models.running import loaded_logits, logits_in, write_tiny
    from tests.formats.mlx_models.tiny import SETTINGS

    write_tiny(SETTINGS[name], tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    size = source.quantize("mlx", group_size=32).explain().files["model.safetensors"]
    folder = saved(source.quantize("mlx", fit=size, calibration=DATA, method=method), tmp_path / "fitted")
    assert 0.99 * size <= sum(file.stat().st_size for file in folder.iterdir() if file.name in WEIGHT_FILES) <= size
    assert any(isinstance(own, dict) for own in read_config(folder)["quantization"].values())
    decoded = loaded_logits(saved(Checkpoint.open(folder).dequantize(), tmp_path / "decoded"))
    assert difference(logits_in(load_model(folder)[0]), decoded) < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("qwen3_moe", None),
        *((name, "vllm") for name in ("llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_neox", "gemma4_moe")),
    ],
)
def test_vllm_loads_a_mix(sweep, tmp_path, name, target):  # noqa: F811
    source = Checkpoint.open(sweep.source(name))
    options = {"target": target}
    calibration = source.calibrate(DATA)
    for share in (0.1, 0.6, 1.3):
        size = between(source, "int4", "int8", share, **options)
        fitted = source.quantize("compressed-tensors", fit=size, calibration=calibration, method="search", **options)
        folder = saved(fitted, tmp_path / str(share))
        assert share > 1 or len(read_config(folder)["quantization_config"]["config_groups"]) > 1
        assert sweep.load(folder, name)["outcome"] == "loads"


@pytest.mark.parametrize("target", [None, "vllm"])
@pytest.mark.parametrize("name", sampled([name for name in MODELS if name not in ("gpt2", "gpt_oss")], "mixtral"))
def test_no_mix_on_the_menu_loads_worse_than_int4(tmp_path, name, target):
    """By the loaders' verdicts, which other tests hold to the loaders themselves."""
    model = Checkpoint.open(write_model(name, tmp_path / "source"))._model
    request = Request("compressed-tensors", {}, None, None, None, None, None, None, target=target)
    arranged = Arranged.of(model, None, request)
    menu = CompressedTensorsMenu(model, request)

    def outcomes(quantized):
        return [verdict.outcome for verdict in verdicts_of(quantized, target).values()]

    expected = outcomes(quantize(model, replace(request, format="int4")))
    draws = random.Random(0)
    for _ in range(8):
        options = [draws.choice(group.options) for group in menu.groups]
        assert outcomes(arranged.quantized(menu.assignment(options))) == expected


@pytest.mark.sweep
def test_transformers_loads_a_mix_with_experts(tmp_path):
    source = Checkpoint.open(write_model("qwen3_moe", tmp_path / "source"))
    size = between(source, "int4", "int8", 0.15)
    fitted = source.quantize("compressed-tensors", fit=size, calibration=DATA, method="search")
    folder = saved(fitted, tmp_path / "fitted")
    assert len(read_config(folder)["quantization_config"]["config_groups"]) > 1
    assert any("All experts have one format" in note for note in fitted.explain().notes)
    decoded = saved(Checkpoint.open(folder).dequantize(), tmp_path / "decoded")
    torch.testing.assert_close(logits(load_model(folder)), logits(load_model(decoded)), atol=0.02, rtol=0.02)

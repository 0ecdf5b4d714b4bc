"""GPTQ's files in llama.cpp and mlx-lm, for models whose weights those engines stack, split or permute."""

import numpy as np
import pytest
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint
from tests import llama_cpp
from tests.containers.gguf import models
from tests.formats.mlx_models.running import logits_in, write_tiny
from tests.formats.mlx_models.tiny import SETTINGS
from tests.inference.support import saved
from tests.settings_judge import IDS, logits_of

# It is judged on the very tokens that it saw, where it gains much only if each row and column has its own Hessian.
GPTQ = {"method": "gptq", "calibration": [IDS] * 8}
_REARRANGED = ["qwen3_moe", "gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3", "granitemoe", "phi3", "qwen2"]


def divergence(found, expected):
    """The median over the tokens, since a rounding may tip a router."""
    found, expected = (
        each - np.logaddexp.reduce(each, -1, keepdims=True) for each in map(np.asarray, (found, expected))
    )
    return np.median((np.exp(expected) * (expected - found)).sum(-1))


@pytest.mark.parametrize(
    "model_type", models.sampled(["llama", "qwen3_5_text", "gpt2", *_REARRANGED], "llama", "qwen3_5_text")
)
def test_in_llama_cpp_it_is_closer_to_the_original_than_llama_quantizes_codes(tmp_path, model_type):
    folder = models.write_model(tmp_path / "source", model_type)
    source, expected = Checkpoint.open(folder), models.transformers_logits(folder)
    ours = saved(source.quantize("q5_0", **GPTQ), tmp_path / "ours.gguf")
    stock = saved(source.quantize("q5_0", calibration=[IDS] * 8), tmp_path / "stock.gguf")
    types = [{name: tensor[0] for name, tensor in llama_cpp.read(path)[1].items()} for path in (ours, stock)]
    assert types[0] == types[1]
    assert divergence(llama_cpp.logits(ours, IDS), expected) < 0.6 * divergence(llama_cpp.logits(stock, IDS), expected)
    assert Checkpoint.open(ours).verify(source).failures == {}


@pytest.mark.parametrize("name", models.sampled(["llama", "qwen3_5_moe", "gpt2", *_REARRANGED], "qwen3_5_moe"))
def test_in_mlx_lm_it_is_closer_to_the_original_than_rounding(tmp_path, name):
    expected = logits_of(write_tiny(SETTINGS[name], tmp_path / "source"))
    source = Checkpoint.open(tmp_path / "source")
    ours, nearest = (
        logits_in(mlx_lm.load_model(saved(source.quantize("mlx", bits=5, group_size=32, **options), tmp_path / key))[0])
        for key, options in {"ours": GPTQ, "nearest": {}}.items()
    )
    assert divergence(ours, expected) < 0.5 * divergence(nearest, expected)
    assert Checkpoint.open(tmp_path / "ours").verify(source).failures == {}

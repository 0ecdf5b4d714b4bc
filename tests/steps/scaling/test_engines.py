"""GPTQ's scaled outputs in llama.cpp and mlx-lm, and back. At 8 bits, a channel with a wrong factor stands out."""

import pytest
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.architectures.folding import RULES
from lazyckpt.architectures.modules import Modules
from tests import llama_cpp
from tests.containers.gguf import models
from tests.containers.gguf.models import IDS, distance, sampled
from tests.formats.mlx_models import tiny
from tests.formats.mlx_models.running import loaded_logits, logits_in, write_tiny
from tests.inference.support import random_ids, saved
from tests.steps.scaling.support import scaled, write_adapter

GPTQ = {"method": "gptq", "calibration": random_ids(4, 48)}
IN_GGUF = [name for name in models.RUNNABLE if (models.WRAPPERS.get(name) or [name])[0] in RULES]
IN_MLX = [name for name, config in tiny.SETTINGS.items() if Modules(config).language_type in RULES]
for names in (IN_GGUF, IN_MLX):
    names.remove("kimi_k25")  # transformers saves its layers as `blocks`, which are not scaled.

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_scaled_as_recorded(result, source):
    assert result._model.root.scaling
    assert result.verify(source, max_error=0.03).failures == {}
    assert result.dequantize("float32").verify(result, max_error=1e-5).failures == {}


@pytest.mark.parametrize("model_type", sampled(IN_GGUF, "gemma3"))
def test_llama_cpp_computes_the_same_and_the_record_fits_the_file(model_type, tmp_path):
    source = Checkpoint.open(models.write_model(tmp_path / "source", model_type))
    files = [saved(each, tmp_path / f"{number}.gguf") for number, each in enumerate((scaled(source), source))]
    assert distance(*(llama_cpp.logits(file, IDS) for file in files)) < 2e-3
    assert Checkpoint.open(files[0]).dequantize().verify(files[1], max_error=1e-5).failures == {}
    assert_scaled_as_recorded(Checkpoint.open(saved(source.quantize("q8_0", **GPTQ), tmp_path / "q.gguf")), source)


@pytest.mark.parametrize("name", sampled(IN_MLX, "qwen3_5"))
def test_mlx_lm_computes_what_the_weights_do_once_they_are_scaled_back(name, tmp_path):
    write_tiny(tiny.SETTINGS[name], tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    result = Checkpoint.open(saved(source.quantize("mlx", bits=8, group_size=32, **GPTQ), tmp_path / "out"))
    assert_scaled_as_recorded(result, source)
    expected = loaded_logits(saved(result.dequantize(), tmp_path / "back"))
    assert distance(logits_in(mlx_lm.load_model(tmp_path / "out")[0]), expected) < 2e-3


def test_the_record_fits_under_the_prefixes_of_a_multimodal_model(tmp_path):
    write_tiny(tiny.SETTINGS["gemma3"], tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    assert scaled(source).text_only().dequantize().verify(source.text_only(), max_error=1e-5)
    adapter = write_adapter(tmp_path / "adapter", source.select("*language_model*layers*"))
    result = Checkpoint.open(saved(scaled(source).quantize("mlx", bits=8, group_size=32), tmp_path / "out"))
    assert result.lora_merge(adapter).verify(source.lora_merge(adapter), max_error=0.03).failures == {}


def test_scaled_weights_that_mlx_holds_split_are_changed_only_after_dequantize(tmp_path):
    write_tiny(tiny.SETTINGS["granitemoehybrid"] | {"num_local_experts": 0}, tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    result = Checkpoint.open(saved(scaled(source).quantize("mlx", bits=8, group_size=32), tmp_path / "out"))
    assert_scaled_as_recorded(result, source)
    assert_scaled_as_recorded(result.keep_layers([1, 0]), source.keep_layers([1, 0]))
    adapter = write_adapter(tmp_path / "adapter", source.select("self_attn"))
    gate = "model.layers.0.mlp.gate_proj.weight"
    for step in (lambda: result.lora_merge(adapter), lambda: result.with_tensors({gate: source["lm_head.weight"]})):
        with pytest.raises(RefusedError, match=r"GPTQ has scaled.* dequantize"):
            step()


@pytest.mark.parametrize("half", ["gate_proj", "up_proj"])
def test_a_matrix_that_mlx_holds_split_is_not_scaled_if_one_half_stays_dense(tmp_path, half):
    write_tiny(tiny.SETTINGS["granitemoehybrid"] | {"num_local_experts": 0}, tmp_path / "source")
    source = Checkpoint.open(tmp_path / "source")
    result = source.quantize("mlx", bits=8, group_size=32, exclude=half, **GPTQ)
    assert_scaled_as_recorded(result, source)

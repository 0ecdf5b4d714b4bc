"""Each model type's tiny model in mlx-lm, and back in transformers."""

import pytest
from mlx_lm import utils as mlx_lm

from lazyckpt import Checkpoint
from tests.formats.mlx_models.running import converted_logits, loaded_logits, logits_in, write_tiny
from tests.formats.mlx_models.tiny import SETTINGS
from tests.inference.support import saved
from tests.settings_judge import difference, logits_of

SAMPLE = ("llama", "qwen3_5_moe", "gemma4", "granitemoehybrid", "gpt_oss", "kimi_linear", "mistral3 with mistral4")
TYPES = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.sweep) for name in SETTINGS]


@pytest.mark.parametrize("name", TYPES)
def test_a_model_runs_in_mlx_lm_and_comes_back(tmp_path, name):
    source = tmp_path / "source"
    expected = logits_of(write_tiny(SETTINGS[name], source))
    assert difference(converted_logits(source), expected) < 1e-3
    quantized = Checkpoint.open(saved(Checkpoint.open(source).quantize("mlx", group_size=32), tmp_path / "four"))
    assert quantized.check().loaders == {"mlx-lm": "loads"}
    assert quantized.verify(source).failures == {}
    assert quantized.explain().total_bytes < Checkpoint.open(source).explain().total_bytes * 0.8
    decoded = loaded_logits(saved(quantized.dequantize(), tmp_path / "decoded"))
    assert difference(logits_in(mlx_lm.load_model(tmp_path / "four")[0]), decoded) < 1e-3

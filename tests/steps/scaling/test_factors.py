"""The factors that GPTQ chooses, on models with extreme weights or activations."""

import pytest
import torch

from lazyckpt import Checkpoint
from tests.inference.support import random_ids, saved
from tests.steps.scaling.support import distance
from tests.support import llama_tensors, load_model, write_checkpoint

IDS = random_ids(8, 48)
GPTQ = {"method": "gptq", "calibration": IDS}
NORM = "model.layers.0.post_attention_layernorm.weight"
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up", "down"))


def float16_logits(folder):
    with torch.no_grad():
        return load_model(folder, dtype=torch.float16)(torch.tensor(IDS)).logits


@pytest.mark.parametrize(
    ("factors", "reader"),
    [
        ({NORM: 12000, GATE: 1e-3, UP: 1e-3, DOWN: 0.01}, UP),
        ({GATE: 100, UP: 150, DOWN: 0.001}, DOWN),
        ({GATE: 0.01, UP: 20000, DOWN: 0.01}, DOWN),
    ],
    ids=["a norm's outputs", "the MLP's product", "only up_proj's outputs"],
)
def test_activations_near_the_limit_of_float16_do_not_overflow(tmp_path, factors, reader):
    tensors, config = llama_tensors(layers=1, dtype=torch.float16)
    for name, factor in factors.items():
        tensors[name] *= factor
    tensors[reader][:, :8] *= 30  # Large columns are scaled down, and so their inputs up.
    source = write_checkpoint(tmp_path / "source", tensors, config)
    result = saved(Checkpoint.open(source).quantize("int8", **GPTQ), tmp_path / "out")
    assert distance(float16_logits(result), float16_logits(source)) < 0.05


def test_no_entry_of_a_norm_is_rounded_to_zero(tmp_path):
    tensors, config = llama_tensors(layers=1, dtype=torch.float16)
    tensors[NORM][:8] = 2**-24
    for name in (GATE, UP):
        tensors[name][:, :8] *= 1e-3  # Small columns are scaled up, and so the norm down.
    result = Checkpoint.open(write_checkpoint(tmp_path / "source", tensors, config)).quantize("int8", **GPTQ)
    assert result[NORM].torch().all()


def test_mxfp4_gets_a_factor_under_which_it_can_store_a_weight_that_reads_a_massive_activation(tmp_path):
    tensors, config = llama_tensors(layers=1, dtype=torch.float32)
    rows, columns = torch.arange(8), 32 * torch.arange(8)
    tensors[UP][columns] *= 100
    tensors[DOWN][:, columns] *= 0.1
    tensors[DOWN][rows, columns] = wanted = 2 ** (1 + rows / 7.3)
    source = Checkpoint.open(write_checkpoint(tmp_path / "source", tensors, config))
    found = source.fake_quantize("mxfp4", **GPTQ)[DOWN].torch()[rows, columns]
    assert (found / wanted - 1).abs().max() < 0.045  # Half a step of the factors. E2M1 alone leaves up to 0.2.

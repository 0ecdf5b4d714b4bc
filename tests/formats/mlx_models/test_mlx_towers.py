"""Given a picture, a multimodal MLX folder has in mlx-vlm the logits that it has, decoded, in transformers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from lazyckpt import Checkpoint, HazardError
from tests.formats.mlx_models.running import write_tiny
from tests.formats.mlx_models.tiny import IMAGE_TOKEN, MULTIMODAL, ONLY_IN_MLX_VLM
from tests.inference.support import saved
from tests.settings_judge import difference
from tools.mlx_table import MLX_VLM

SETTINGS = MULTIMODAL | ONLY_IN_MLX_VLM
IDS = [5, 81, 397, *[IMAGE_TOKEN] * 4, 396, 17, 40, 9, 66]
_POSITIONS = [[column, row] for row in range(4) for column in range(4)]
_QWEN = {"pixel_values": (16, 96), "image_grid_thw": [[1, 4, 4]]}
_PIXTRAL = {"pixel_values": (1, 3, 32, 32), "image_sizes": [[32, 32]]}
PICTURES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    **dict.fromkeys(("mistral3", "mistral3 with mistral"), _PIXTRAL),
    **{name: {"pixel_values": (1, 1, 3, 32, 32)} for name in ONLY_IN_MLX_VLM},
    "gemma3": {"pixel_values": (1, 3, 32, 32)},
    "gemma4": {"pixel_values": (1, 16, 48), "image_position_ids": [_POSITIONS]},
    "gemma4_unified": {"pixel_values": (1, 4, 192), "image_position_ids": [[[0, 0], [1, 0], [0, 1], [1, 1]]]},
}
"""What each model's processor makes of a picture of four tokens. The pixels are given by their shape."""


def inputs_for(name):
    pixels = np.random.default_rng(0).random(PICTURES[name]["pixel_values"], np.float32)
    return {
        key: np.array(value) for key, value in (PICTURES[name] | {"pixel_values": pixels, "input_ids": [IDS]}).items()
    }


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    for name in PICTURES:
        write_tiny(SETTINGS[name], root / name / "source")
        Checkpoint.open(root / name / "source").quantize("mlx", bits=8, group_size=32).save(root / name / "mlx")
        np.savez(root / name / "mlx" / "inputs.npz", **inputs_for(name))
    command = [
        sys.executable,
        "-P",
        Path(__file__).with_name("in_mlx_vlm.py"),
        *(root / name / "mlx" for name in PICTURES),
    ]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(MLX_VLM)}, check=True)
    return root


@pytest.mark.parametrize("name", PICTURES)
def test_mlx_vlm_sees_the_picture_as_transformers_does(folders, name):
    folder = folders / name / "mlx"
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()[-600:]
    decoded = saved(Checkpoint.open(folder).dequantize(), folders / name / "decoded")
    model = transformers.AutoModelForImageTextToText.from_pretrained(decoded, attn_implementation="eager")
    inputs = {key: torch.from_numpy(value) for key, value in inputs_for(name).items()}
    if "image_grid_thw" in inputs or name == "gemma3":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (
            inputs["input_ids"] == IMAGE_TOKEN
        ).int()
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[0].numpy()
    assert difference(np.load(folder / "logits.npy"), expected) < 5e-3
    assert Checkpoint.open(folder).verify(folders / name / "source").failures == {}


def test_an_activation_that_mlx_vlm_lacks_is_refused(tmp_path):
    write_tiny(SETTINGS["mistral3"], tmp_path / "source")
    changed = Checkpoint.open(tmp_path / "source").with_config({"vision_config.hidden_act": "gelu"})
    with pytest.raises(HazardError, match=r"vision_config\.hidden_act"):
        changed.quantize("mlx").save(tmp_path / "mlx")

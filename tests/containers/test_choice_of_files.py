"""Which of a folder's files, and which of a file's entries, are taken for the model."""

import io
import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError
from tests.containers.support import LAYOUTS, save_distributed, write_nemo
from tests.support import assert_same_bits, computed, weights

MODEL, STRAY = {"w": weights(4, 4)}, {"stray": weights(2)}


def test_layers_whose_names_sound_like_training_state_are_kept(tmp_path):
    layers = dict.fromkeys(["time_step_embed", "random_projection", "best_model", "opt_proj", "loss_head"], MODEL)
    training = {f"optimizer{number}_state_dict": STRAY for number in range(12)} | {"loss": torch.ones(())}
    torch.save({"model": MODEL, "history": np.zeros(200_000), **training, **layers}, tmp_path / "last.pt")
    checkpoint = Checkpoint.open(tmp_path / "last.pt")
    assert_same_bits(computed(checkpoint), MODEL | {f"{name}.w": MODEL["w"] for name in layers})
    assert all(name in str(checkpoint.explain()) for name in (*training, "history"))


def test_a_stray_file_does_not_pass_for_a_distributed_checkpoint(tmp_path):
    save_distributed(MODEL, tmp_path / "in")
    save_file(STRAY, tmp_path / "in" / "value_head.safetensors")
    checkpoint = Checkpoint.open(tmp_path / "in")
    assert_same_bits(computed(checkpoint), MODEL)
    assert checkpoint.explain().files.keys() == {"model.safetensors", "value_head.safetensors"}


def test_a_stray_file_does_not_pass_for_a_nemo_archive(tmp_path):
    (tmp_path / "in").mkdir()
    write_nemo(tmp_path, LAYOUTS[0]).rename(tmp_path / "in" / "a.nemo")
    torch.save(STRAY, tmp_path / "in" / "stats.pt")
    assert_same_bits(computed(Checkpoint.open(tmp_path / "in")), computed(Checkpoint.open(tmp_path / "in" / "a.nemo")))


def test_the_torch_file_that_transformers_loads_wins_whatever_lies_beside_it(tmp_path):
    torch.save(MODEL, tmp_path / "pytorch_model.bin")
    torch.save(STRAY, tmp_path / "model.bin")
    (tmp_path / "metadata.json").write_text("[1, 2]")
    assert_same_bits(computed(Checkpoint.open(tmp_path)), MODEL)


@pytest.mark.parametrize("name", ["consolidated.01.pth", "mp_rank_01_model_states.pt", "model_world_size_2_rank_0.pt"])
def test_one_rank_of_several_does_not_pass_for_the_model(tmp_path, name):
    torch.save(MODEL, tmp_path / name)
    with pytest.raises(RefusedError, match=r"one rank of several|saved by 2 ranks, but lacks"):
        Checkpoint.open(tmp_path)
    with pytest.raises(RefusedError, match="the file of one rank"):
        Checkpoint.open(tmp_path / name)


def test_an_index_may_list_extra_state(tmp_path):
    state, shard = MODEL | {"l._extra_state": io.BytesIO(b"x")}, "pytorch_model-00001-of-00001.bin"
    torch.save(state, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(state, shard)}))
    checkpoint = Checkpoint.open(tmp_path)
    assert_same_bits(computed(checkpoint), MODEL)
    assert "l._extra_state" in str(checkpoint.explain())


def test_a_packed_scalar_has_no_place_in_safetensors(tmp_path):
    torch.save({"w": torch.ones((), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}, tmp_path / "a.pt")
    with pytest.raises(RefusedError, match="without an axis"):
        Checkpoint.open(tmp_path / "a.pt").explain()

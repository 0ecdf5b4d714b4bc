"""The files of ZeRO's, FSDP's and Meta's ranks, and a base's config. One file of a sound set is damaged."""

import json
import shutil
import zipfile

import torch

from lazyckpt import Checkpoint
from tests.containers.ranks.meta_files import PARAMS, meta_tensors, write_ranks
from tests.containers.support import SAMPLES
from tests.fuzz import Target, mutate_json
from tests.fuzz.targets_containers import mutate_pickle, read, replacing
from tests.support import llama_tensors, write_checkpoint


def in_pickle_of(make, name):
    """Damages the pickle within one file of the folder that `make` writes."""

    def seeds(folder):
        make(folder / "model")
        shutil.copy(folder / "model" / name, folder / "sound.pt")
        with zipfile.ZipFile(folder / "sound.pt") as sound:
            return [sound.read(member) for member in sound.namelist() if member.endswith("/data.pkl")]

    def run(folder, data):
        with zipfile.ZipFile(folder / "sound.pt") as sound, zipfile.ZipFile(folder / "model" / name, "w") as damaged:
            for member in sound.namelist():
                damaged.writestr(member, data if member.endswith("/data.pkl") else sound.read(member))
        read(folder / "model")

    return Target(seeds, run, mutate_pickle)


def zero(stage):
    """Only what the reader looks at, so that most damage reaches it."""

    def make(folder):
        folder.mkdir()
        for rank in range(2):
            flat = {"fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups": [torch.ones(5)]}
            adam = {"state": {0: {"step": torch.tensor(2.0)}}, "param_groups": [{"step": 2}]}
            state = {"partition_count": [2], "base_optimizer_state": adam, "param_alignment_paddings": [[1, 0]]} | flat
            torch.save({"optimizer_state_dict": state}, folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            listing = {
                "module": {"buffer": torch.ones(2)},
                "buffer_names": ["buffer"],
                "param_shapes": [{"a": torch.Size([2, 3]), "b": torch.Size([3])}],
                "frozen_param_shapes": {"f": torch.Size([3])},
                "frozen_param_fragments": {"f": torch.ones(2 if stage == 3 else 3)},
                "shared_params": {"twin": "a"},
                "global_steps": 2,
            }
            torch.save(listing, folder / f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt")

    return make


def fsdp(folder):
    shutil.copytree(SAMPLES / "fsdp", folder)


def consolidated(folder):
    write_ranks(folder, {name: tensor for name, tensor in meta_tensors().items() if "layers.1" not in name}, 2)


def params_seeds(folder):
    consolidated(folder / "model")
    return [json.dumps(PARAMS).encode()]


def base_seeds(folder):
    tensors, config = llama_tensors(hidden=48, mlp=80, vocabulary=64)
    narrow = {name: tensor[:24].clone() for name, tensor in tensors.items() if "k_proj" in name or "v_proj" in name}
    write_checkpoint(folder / "base", tensors | narrow)
    write_ranks(folder / "model", meta_tensors(), 1)
    return [json.dumps(config | {"num_key_value_heads": 2, "head_dim": 12}).encode()]


def run_like(folder, data):
    (folder / "base" / "config.json").write_bytes(data)
    for tensor in Checkpoint.open(folder / "model", like=folder / "base").values():
        tensor.numpy()


TARGETS = {
    "zero2-optimizer": in_pickle_of(zero(2), "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    "zero2-model": in_pickle_of(zero(2), "mp_rank_00_model_states.pt"),
    "zero3-optimizer": in_pickle_of(zero(3), "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    "zero3-model": in_pickle_of(zero(3), "zero_pp_rank_0_mp_rank_00_model_states.pt"),
    "fsdp": in_pickle_of(fsdp, "model_world_size_2_rank_1.pt"),
    "consolidated": in_pickle_of(consolidated, "consolidated.00.pth"),
    "consolidated-params": Target(params_seeds, replacing("model/params.json", "model"), mutate_json),
    "like-config": Target(base_seeds, run_like, mutate_json),
}

"""One rank of two that fill sharded models: `ranks.py RANK FOLDER`. It writes what it found to `FOLDER/RANK.pt`."""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint
from lazyckpt.storage import system
from tests.support import logits

ROWWISE = ("self_attn.o_proj", "mlp.down_proj")
COLUMNWISE = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")


class Traffic:
    """Counts each byte that is read or mapped from any file."""

    def __init__(self):
        self.count = 0
        read_at, mapped = system.read_at, system.mapped

        def counting_read(descriptor, offset, buffer):
            self.count += len(buffer)
            return read_at(descriptor, offset, buffer)

        def counting_map(descriptor, offset, length):
            self.count += length
            return mapped(descriptor, offset, length)

        system.read_at, system.mapped = counting_read, counting_map

    def share_read(self, checkpoint, model):
        """Fills the model. Returns the bytes read for the sharded weights, as a share of theirs in the files."""
        sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
        before = self.count
        checkpoint.load_into(model)
        sizes = {name: tensor.nbytes for name, tensor in checkpoint.items()}
        whole = sum(size for name, size in sizes.items() if not name.startswith(tuple(sharded)))
        return (self.count - before - whole) / (sum(sizes.values()) - whole)


def on_meta(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def tensor_parallel(folder, mesh, traffic):
    model = on_meta(folder)
    for layer in model.model.layers:
        plan = {name: ColwiseParallel() for name in COLUMNWISE} | {name: RowwiseParallel() for name in ROWWISE}
        parallelize_module(layer, mesh, plan)
    share = traffic.share_read(Checkpoint.open(folder), model)
    return {"share": share, "logits": logits(model)}


def sharded_experts(folder, mesh, traffic, placements):
    model = on_meta(folder)
    for layer in model.model.layers:
        for name, placement in zip(("gate_up_proj", "down_proj"), placements, strict=True):
            sharded = distribute_tensor(getattr(layer.mlp.experts, name), mesh, [placement], src_data_rank=None)
            setattr(layer.mlp.experts, name, torch.nn.Parameter(sharded))
    share = traffic.share_read(Checkpoint.open(folder), model)
    state = model.state_dict()
    return {"share": share, "stacks": {name: state[name].full_tensor() for name in state if name.endswith("_proj")}}


def fully_sharded(folder, mesh):
    """The vocabulary is odd, so the ranks' shards are uneven."""
    model = fully_shard(on_meta(folder), mesh=mesh)
    Checkpoint.open(folder).load_into(model)
    return {"logits": logits(model)}


def recipe(folder):
    """The manual's, which opens `model-fp8`."""
    section = (ROOT / "docs" / "recipes.md").read_text().partition("## Fill a tensor-parallel model")[2]
    scope = {}
    with contextlib.chdir(folder):
        exec(section.partition("```python")[2].partition("```")[0], scope)
    return {"logits": logits(scope["model"])}


def main(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    traffic = Traffic()
    found = {path.name: tensor_parallel(path, mesh, traffic) for path in sorted(folder.glob("model-*"))}
    layouts = {
        "by expert": (Shard(0), Shard(0)),
        "within experts": (Shard(2), Shard(1)),
        "strided": (_StridedShard(2, split_factor=2), Shard(2)),
    }
    found |= {name: sharded_experts(folder / "gpt-oss", mesh, traffic, layout) for name, layout in layouts.items()}
    found["fsdp"] = fully_sharded(folder / "model-fp8", mesh)
    found["recipe"] = recipe(folder)
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

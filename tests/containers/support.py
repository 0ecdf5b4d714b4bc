"""Builds torch files, distributed checkpoints and .nemo archives with torch and tarfile, never with lazyckpt."""

import io
import json
import shutil
import tarfile
import warnings
from pathlib import Path

import torch

from lazyckpt import Checkpoint
from tests.support import weights, write_checkpoint

SAMPLES = Path(__file__).with_name("samples")
LINEAR = ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2")
LAYOUTS = ("ckpt", "mp_rank", "tp_pp_rank", "two_ranks", "torch_dist", "zarr")
CONFIG = """\
target: nemo.collections.nlp.models.language_modeling.megatron_gpt_model.MegatronGPTModel
num_layers: 2
hidden_size: 32
ffn_hidden_size: 64
num_attention_heads: 4
num_query_groups: null
layernorm_epsilon: 1e-05
virtual_pipeline_model_parallel_size: null
max_position_embeddings: ${.encoder_seq_length}
tokenizer:
  model: nemo:0123abcd_tokenizer.model
"""
DTYPES = [
    getattr(torch, name)
    for name in (
        *("bfloat16", "float16", "float32", "float64", "complex64", "bool", "float4_e2m1fn_x2"),
        *(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
]


def random_bits(shape, dtype, seed=0):
    count = torch.Size(shape).numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(2 if dtype is torch.bool else 256, (max(count, dtype.itemsize),), generator=generator)
    return data.to(torch.uint8).view(dtype)[: count // dtype.itemsize].reshape(shape).clone()


def raw_bytes(tensors):
    return {
        name: (tensor.dtype, tuple(tensor.shape), bytes(tensor.contiguous().reshape(-1).view(torch.uint8).numpy()))
        if tensor.numel()
        else (tensor.dtype, tuple(tensor.shape))
        for name, tensor in tensors.items()
    }


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


def save_distributed(state, folder, **options):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def megatron_state(seed=0):
    """Unstacked, as in a model_weights.ckpt."""
    state = {"model.embedding.word_embeddings.weight": weights(64, 32, seed=seed)}
    for layer in range(2):
        prefix = f"model.decoder.layers.{layer}"
        for number, (module, shape) in enumerate(zip(LINEAR, ((64, 32), (32, 32), (128, 32), (32, 64)), strict=True)):
            state[f"{prefix}.{module}.weight"] = weights(*shape, seed=seed + 10 * layer + number + 1)
            state[f"{prefix}.{module}._extra_state"] = io.BytesIO(b"state of " + module.encode())
        state[f"{prefix}.self_attention.linear_qkv.layer_norm_weight"] = 1 + weights(32, seed=layer)
    name = "model.decoder.layers.1.mlp.linear_fc2.weight"
    state[name] = state[name].T.contiguous().T
    return state


def nemo_folder(folder, layout):
    folder.mkdir(parents=True)
    (folder / "model_config.yaml").write_text(CONFIG)
    (folder / "0123abcd_tokenizer.model").write_bytes(bytes(range(256)) * 5)
    if layout in ("torch_dist", "zarr"):
        shutil.copytree(SAMPLES / f"megatron-{layout.replace('_', '-')}", folder / "model_weights")
        return folder
    ranks = {"ckpt": [""], "mp_rank": ["mp_rank_00"], "tp_pp_rank": ["tp_rank_00_pp_rank_000"]}
    for number, rank in enumerate(ranks.get(layout, ["mp_rank_00", "mp_rank_01"])):
        (folder / rank).mkdir(exist_ok=True)
        torch.save(megatron_state(100 * number), folder / rank / "model_weights.ckpt")
    return folder


def pack(folder, path, mode="w:", name=".", **options):
    with tarfile.open(path, mode, **options) as archive:
        archive.add(folder, arcname=name)
    return path


def write_nemo(folder, layout):
    return pack(nemo_folder(folder / f"{layout}-unpacked", layout), folder / f"{layout}.nemo")


def unpack(path):
    folder = path.with_name(f"{path.name}-extracted")
    with tarfile.open(path, "r:") as archive:
        archive.extractall(folder, filter="data")
    return folder


def tar_of(files, **options):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:", **options) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def read_raw_zarr(folder):
    """Megatron's bfloat16 arrays, pasted together from their chunk files."""
    tensors = {}
    for description in folder.glob("*/.zarray"):
        metadata = json.loads(description.read_text())
        tensors[description.parent.name] = whole = torch.zeros(metadata["shape"], dtype=torch.bfloat16)
        for file in description.parent.glob("[0-9]*"):
            numbers = zip(map(int, file.name.split(".")), metadata["chunks"], strict=True)
            values = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.bfloat16).reshape(metadata["chunks"])
            whole[tuple(slice(number * size, (number + 1) * size) for number, size in numbers)] = values
    return tensors


WRITTEN = {"config.json", "model.safetensors", "lazyckpt.json"}
"""What any output of `tiny` holds."""


def add(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def tiny(folder, config=None, **files):
    return add(write_checkpoint(folder, {"w": torch.ones(2)}, config or {}), files)


def side_files(source, **options):
    return Checkpoint.open(source).explain(**options).files.keys() - WRITTEN

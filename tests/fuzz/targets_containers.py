"""Pickles, zips, legacy torch files, distributed checkpoints, tars, YAML, and both kinds of zarr."""

import json
import pickletools
import shutil
import tarfile
import zipfile

import torch

from lazyckpt import Checkpoint
from lazyckpt.containers import own_checksums
from lazyckpt.containers.yamlfile import read_yaml
from lazyckpt.storage.locate import locate
from lazyckpt.storage.source import MemorySource
from tests.containers.support import CONFIG, SAMPLES, save_distributed, saved, tar_of
from tests.fuzz import NUMBERS, Target, mutate_bytes, mutate_json

MOST_BYTES = 1 << 20
INSTRUCTIONS = [
    *(bytes([code]) for code in b"N)]}(tRQsuaeb01o\x81\x85\x86\x87\x88\x8f\x90\x91\x92\x93\x94"),
    *(b"\x8a\x10" + number.to_bytes(16, "little", signed=True) for number in NUMBERS),
    *(b"h" + bytes([index]) for index in range(0, 40, 2)),
    b"G\x7f\xf8\0\0\0\0\0\0",
    b"\x8c\x03\xed\xa0\x80",
    b"\x8c\x02..",
    b"C\x01x",
    b"ccollections\nOrderedDict\n",
    b"ctorch\nSize\n",
]
YAML_PIECES = [
    *(b"!!%s " % tag for tag in b"int float bool null set omap pairs map seq str binary timestamp merge value".split()),
    *b"&a |*a |<<: |? |- |[|]|{|}|: |\n  |\t|'|\"|0x|0o|1:2|_|=|~|.inf|\\U|%TAG |---\n|\xef\xbb\xbf".split(b"|"),
]


def state():
    base = torch.arange(24.0).reshape(4, 6)
    parameter = torch.nn.Parameter(base[1:3].bfloat16())
    parameter.note = "x"
    tensors = {"a.weight": base, "t": base.T, "rows": base[1::2], "p": parameter, "e": torch.empty(0, 2)}
    return {"state_dict": tensors | {"list": [torch.tensor(3)], "n": {1, 2}}, "optimizer": {0: base.long()}, "epoch": 3}


def read(path):
    checkpoint = Checkpoint.open(path)
    for tensor in checkpoint.values():
        if tensor.nbytes <= MOST_BYTES:
            tensor.numpy()
    return checkpoint


def replacing(name, opened=""):
    def run(folder, data):
        (folder / name).write_bytes(data)
        read(folder / (opened or name))

    return run


def mutate_pickle(data, generator):
    """Replaces, inserts, drops or repeats one whole instruction."""
    starts = [position for _, _, position in pickletools.genops(data)]
    number, other = generator.randrange(len(starts) - 1), generator.randrange(len(starts) - 1)
    new = generator.choice([generator.choice(INSTRUCTIONS), data[starts[other] : starts[other + 1]], b""])
    return data[: starts[number]] + new + data[starts[number + (generator.random() < 0.8)] :]


def pickle_seeds(folder):
    fp8 = {"f": torch.zeros(2, 2, dtype=torch.float8_e4m3fn)}
    (folder / "seed.pt").write_bytes(saved(state()))
    (folder / "other.pt").write_bytes(saved(fp8, pickle_protocol=4))
    return [zipfile.Path(folder / name, "archive/data.pkl").read_bytes() for name in ("seed.pt", "other.pt")]


def run_pickle(folder, data):
    with zipfile.ZipFile(folder / "model.pt", "w") as archive:
        archive.writestr("archive/data.pkl", data)
        for key in range(6):
            archive.writestr(f"archive/data/{key}", bytes(200))
    read(folder / "model.pt")


def mutate_legacy(data, generator):
    start = data.index(b"\x80\x02}", 100)
    return data[:start] + mutate_pickle(data[start:], generator)


def distributed_seeds(folder):
    shutil.copytree(SAMPLES / "megatron-torch-dist", folder / "model")
    save_distributed({"w": torch.ones(2, 3).T, "s": torch.tensor(1), "n": 3}, folder / "small")
    (folder / "small" / "__0_0.distcp").rename(folder / "model" / "__9_9.distcp")
    small = (folder / "small" / ".metadata").read_bytes().replace(b"__0_0", b"__9_9")
    return [small] * 5 + [(folder / "model" / ".metadata").read_bytes()]


def tar_seeds(folder):
    files = {"./model_config.yaml": b"a: 1\n", "./model_weights.ckpt": saved({"w": torch.ones(2, 2)}), "é" * 60: b"x"}
    archives = [tar_of(files, format=kind) for kind in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
    (folder / "seed.nemo").write_bytes(archives[0])
    Checkpoint.open(folder / "seed.nemo").save(folder / "sealed.nemo")
    return [data.rstrip(b"\0") + bytes(1536) for data in (*archives, (folder / "sealed.nemo").read_bytes())]


def mutate_tar(data, generator):
    """Damages one header, and mends its checksum."""
    start = generator.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    header = bytearray(data[start : start + 512])
    at, width = generator.choice([(0, 24), (124, 12), (156, 1), (345, 8)])
    sizes = [b"%o" % generator.choice(NUMBERS), b"\x80" + generator.randbytes(11), b"\xff" * 12]
    options = [bytes([kind]) for kind in b"0125LKSxg"] if width == 1 else sizes if width == 12 else [b"../", b"/", b"."]
    value = generator.choice([*options, mutate_bytes(header[at : at + width], generator)])
    header[at : at + width] = value.ljust(width, b"\0")[:width]
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:start] + bytes(header) + data[start + 512 :]


def run_tar(folder, data):
    (folder / "model.nemo").write_bytes(data)
    checkpoint = read(folder / "model.nemo")
    checkpoint.cast("float16").cast("float32").explain(folder / "out.nemo")
    if b"lazyckpt.json" in data:
        own_checksums(*locate(folder / "model.nemo"))


def mutate_yaml(data, generator):
    at = generator.choice([at + 1 for at, byte in enumerate(data) if byte in b" \n"])
    return data[:at] + generator.choice(YAML_PIECES) + data[at:]


def megatron_seeds(folder):
    array = "model.decoder.layers.mlp.linear_fc2.weight"
    shutil.copytree(SAMPLES / "megatron-zarr" / array, folder / "model" / "w")
    shutil.copy(SAMPLES / "megatron-zarr" / "metadata.json", folder / "model")
    return [(folder / "model" / "w" / ".zarray").read_bytes()]


def store_seeds(folder):
    shutil.copytree(SAMPLES / "version-1.zarr", folder / "model")
    return [(folder / "model" / "zarr.json").read_bytes()]


def run_store(folder, data):
    (folder / "model" / "zarr.json").write_bytes(data)
    own_checksums(*locate(folder / "model"))
    read(folder / "model").explain()


YAML_SEEDS = [CONFIG.encode(), b"a: &a {b: [1, 2.5, 2020-01-01], c: 0x1f}\nd:\n  <<: *a\n  e: |\n    text\nf: 1:30\n"]

TARGETS = {
    "pickle": Target(pickle_seeds, run_pickle, mutate_pickle),
    "torch-zip": Target(lambda folder: [saved(state()), saved(torch.ones(2))], replacing("model.pt")),
    "torch-legacy": Target(
        lambda folder: [saved(state(), _use_new_zipfile_serialization=False)], replacing("model.pt"), mutate_legacy
    ),
    "distributed": Target(distributed_seeds, replacing("model/.metadata", "model"), mutate_pickle),
    "tar": Target(tar_seeds, run_tar, mutate_tar),
    "yaml": Target(
        lambda folder: YAML_SEEDS, lambda folder, data: json.dumps(read_yaml(MemorySource(data))), mutate_yaml
    ),
    "megatron-zarr": Target(megatron_seeds, replacing("model/w/.zarray", "model"), mutate_json),
    "zarr-store": Target(store_seeds, run_store, mutate_json),
}

"""Indexes what `torch.save` writes: a zip, or the older run of pickles followed by storages.

`_save` and `_legacy_save` in https://github.com/pytorch/pytorch/blob/main/torch/serialization.py define both.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lazyckpt.containers.checks import lone_rank_error
from lazyckpt.containers.folder_model import Found, assemble
from lazyckpt.containers.members import Member, ReadAhead
from lazyckpt.containers.pytorch.state_dict import StateDict, find_state_dict
from lazyckpt.containers.pytorch.tensors import Storage, TensorBuilder, storage_of
from lazyckpt.containers.pytorch.unpickle import (
    MAX_PICKLE_BYTES,
    Call,
    Persistent,
    TruncatedPickleError,
    refuse_large_pickle,
    unpickle,
)
from lazyckpt.containers.pytorch.zip_index import ZipIndex
from lazyckpt.containers.safetensors_header import read_header
from lazyckpt.containers.signatures import SIGNATURE_BYTES, Kind, kind_of
from lazyckpt.containers.weight_sets import WeightSet, merge_shards
from lazyckpt.errors import RefusedError
from lazyckpt.model import ROOT, Model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import refuse_placeholder
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

_FIRST_READ = 256 * KIB  # The pickle comes first, and most fit.
_COUNT_BYTES = 8  # A legacy file puts each storage's number of elements before it.
_DEVICE_NAME = re.compile(rb"X(?:\x06\0\0\0cuda:\d|\x07\0\0\0cuda:\d\d|\x05\0\0\0[hnx]pu:\d)")  # As pickled.


class SavedObject(NamedTuple):
    """The object in a `torch.save` file, unpickled without running code, with a builder for its tensors."""

    value: Any
    builder: TensorBuilder
    pickle_bytes: int


def read_lone_file(folder: Folder, path: str) -> Model:
    """Opens a single `torch.save` file as a whole model, reading no tensor data."""
    return assemble(folder, {ROOT: read_set(folder, WeightSet("model", [path]))})


def read_set(folder: Folder, weights: WeightSet) -> Found:
    """Indexes the tensors in the `torch.save` shards of one model or sub-model."""
    shards = folder.read_each(weights.files, read_file)
    notes = [note for shard in shards for note in shard.notes]
    others = {name for shard in shards for name in shard.others}
    if weights.weight_map and others:  # An index lists entries that are not tensors too.
        listed = {name: path for name, path in weights.weight_map.items() if name not in others}
        weights = replace(weights, weight_map=listed)
    tensors = merge_shards(weights, [shard.tensors for shard in shards], folder.label, notes.append)
    if not tensors:
        raise RefusedError(f"{folder.file(weights.files[0]).label} holds no tensors.")
    return Found(tensors, weights.paths, notes, weights.stem)


def read_file(source: ByteSource) -> StateDict:
    """Indexes the tensors of a `.bin` or `.pt` file, whether its content is `torch.save` or safetensors."""
    reader = ReadAhead(source, _FIRST_READ)
    start = reader.read(0, min(source.size, SIGNATURE_BYTES))
    match kind_of(start):
        case Kind.ZIP:
            saved = open_zip(reader)
        case Kind.LEGACY_TORCH:
            saved = _open_legacy(reader)
        case Kind.SAFETENSORS:
            return StateDict(read_header(source).tensors, [])
        case _:
            refuse_placeholder(source.label, start)
            raise RefusedError(f"{source.label} was not written by torch.save: it starts with {start[:12]!r}.")
    if _is_zero_partition(saved.value):
        raise lone_rank_error(source.label)
    return find_state_dict(saved.value, saved.builder, source.label, saved.pickle_bytes)


def _is_zero_partition(value: object) -> bool:
    """Whether an unpickled object is one rank's part of a DeepSpeed ZeRO checkpoint, judging by its keys."""
    if not isinstance(value, dict):
        return False
    if isinstance(state := value.get("optimizer_state_dict"), dict) and "partition_count" in state:
        return True
    settings = value.get("ds_config")
    zero = settings.get("zero_optimization") if isinstance(settings, dict) else None
    return "param_shapes" in value and isinstance(zero, dict) and zero.get("stage") == 3


class SavedZip:
    """A `torch.save` zip, which holds `ROOT/data.pkl`, and each storage as `ROOT/data/KEY`. It is not yet unpickled."""

    def __init__(self, reader: ReadAhead) -> None:
        archive = ZipIndex(reader)
        self.label = label = reader.source.label
        pickles = [name for name in archive.entries if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise RefusedError(
                f"{label} is a zip, but not one that torch.save wrote. Unpack it, and open what is inside."
            )
        root = pickles[0].removesuffix("data.pkl")
        if f"{root}constants.pkl" in archive.entries:
            raise RefusedError(f"{label} is a TorchScript program. Save `torch.jit.load(path).state_dict()` instead.")
        order = archive.entries.get(f"{root}byteorder")
        if order and order.size != len("little"):  # Its size tells, and saves a read.
            raise _big_endian(label)
        refuse_large_pickle(archive.entries[pickles[0]].size, label)
        self.pickle = archive.read(pickles[0])
        self.builder = TensorBuilder(lambda storage: archive.member(f"{root}data/{storage.key}"))
        self._archive = archive
        self._root = root

    @classmethod
    def open(cls, source: ByteSource) -> "SavedZip":
        """Indexes a `torch.save` zip file. Refuses a file of any other kind."""
        reader = ReadAhead(source, _FIRST_READ)
        start = reader.read(0, min(source.size, SIGNATURE_BYTES))
        if kind_of(start) is not Kind.ZIP:
            refuse_placeholder(source.label, start)
            raise RefusedError(f"{source.label} is not the zip that torch.save writes: it starts with {start[:12]!r}.")
        return cls(reader)

    def unpickled(self) -> SavedObject:
        value, length = unpickle(self.pickle, self.label)
        return SavedObject(value, self.builder, length)

    def outline(self) -> bytes:
        """A digest that is equal for files, such as ranks', that differ only in their tensors' values and devices."""
        digest = hashlib.sha256(_DEVICE_NAME.sub(b"device", self.pickle))
        digest.update(repr(self._archive.readable_sizes(f"{self._root}data/")).encode())
        return digest.digest()


def open_saved(source: ByteSource) -> SavedObject:
    """Unpickles a `torch.save` zip file without running code. Refuses a file of any other kind."""
    return SavedZip.open(source).unpickled()


def read_plain_object(source: ByteSource) -> Any:
    """Unpickles a `torch.save` zip without running code. Tensors and class instances come back as placeholders."""
    return open_zip(ReadAhead(source, _FIRST_READ)).value


def open_zip(reader: ReadAhead) -> SavedObject:
    return SavedZip(reader).unpickled()


def _open_legacy(reader: ReadAhead) -> SavedObject:
    """Opens a `torch.save` file from before the zip format: five pickles, and then the storages."""
    source = reader.source
    pickles, pickle_bytes = _leading_pickles(reader, 5)
    _magic, _protocol, system, value, keys = pickles
    has_keys = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not isinstance(system, dict) or not has_keys:
        raise RefusedError(f"{source.label} is damaged: it lacks its list of storages. Download or copy it again.")
    if system.get("little_endian") is not True:
        raise _big_endian(source.label)

    sizes = _storage_sizes(value, source.label)
    if sorted(keys) != sorted(sizes):
        raise RefusedError(f"{source.label} is damaged: its tensors and its list of storages disagree.")
    position = pickle_bytes
    starts = {}
    for key in keys:
        starts[key] = position + _COUNT_BYTES
        position = starts[key] + sizes[key]
    if position != source.size:
        raise RefusedError(
            f"{source.label} is truncated or damaged: it describes {position} bytes, and has {source.size}. "
            "Download or copy it again."
        )

    def find(storage: Storage) -> ByteSource:
        if storage.key not in starts:
            raise RefusedError(f"{source.label} is damaged: it lacks storage {storage.key}.")
        return Member(source, starts[storage.key], sizes[storage.key], source.label)

    return SavedObject(value, TensorBuilder(find), pickle_bytes)


def _storage_sizes(value: Any, label: str) -> dict[str, int]:
    """The size in bytes of each torch storage that the unpickled `value` refers to, by storage key."""
    sizes: dict[str, int] = {}
    for reference in _references(value):
        holds_source_of_class = isinstance(reference.key, tuple) and reference.key[:1] == ("module",)
        if holds_source_of_class:
            continue
        storage = storage_of(reference, f"{label}: a tensor")
        if sizes.setdefault(storage.key, storage.size) != storage.size:
            raise RefusedError(f"{label} is damaged: it gives storage {storage.key} two sizes.")
    return sizes


def _leading_pickles(reader: ReadAhead, count: int) -> tuple[list[Any], int]:
    """The first `count` pickles of a file, and their length in all.

    Nothing says how long they are, so this reads more and more until they fit.
    """
    source = reader.source
    length = _FIRST_READ
    while True:
        data = reader.read(0, min(length, source.size))
        try:
            return _unpickle_several(data, count, source.label)
        except TruncatedPickleError:
            if length >= source.size:
                raise
        refuse_large_pickle(length + 1, source.label)
        length = min(4 * length, MAX_PICKLE_BYTES)


def _unpickle_several(data: bytes, count: int, label: str) -> tuple[list[Any], int]:
    values = []
    position = 0
    for _ in range(count):
        value, length = unpickle(data[position:], label)
        values.append(value)
        position += length
    return values, position


def _references(root: Any) -> Iterator[Persistent]:
    """Yields every pickle persistent id (torch storage reference) within `root`, even if `root` is cyclic."""
    pending = [root]
    seen = set()
    while pending:
        value = pending.pop()
        if isinstance(value, Persistent):
            yield value
        if not isinstance(value, dict | list | tuple | Call) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Call):
            pending += (value.arguments, value.state, value.items)
        elif isinstance(value, dict):
            pending += (*value.keys(), *value.values())
        else:
            pending += value


def _big_endian(label: str) -> RefusedError:
    return RefusedError(f"{label} was saved on a big-endian machine. Load it with torch, and save it again.")

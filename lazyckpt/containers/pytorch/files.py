"""Indexes what `torch.save` writes: a zip, or the older run of pickles followed by storages."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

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
_COUNT_BYTES = 8


class Saved(NamedTuple):
    value: Any
    builder: TensorBuilder
    pickle_bytes: int


def read_lone_file(folder: Folder, path: str) -> Model:
    """Indexes one file as a whole model."""
    return assemble(folder, {ROOT: read_set(folder, WeightSet("model", [path]))})


def read_set(folder: Folder, weights: WeightSet) -> Found:
    shards = folder.read_each(weights.files, read_file)
    notes = [note for shard in shards for note in shard.notes]
    if weights.weight_map and (others := {name for shard in shards for name in shard.others}):
        listed = {name: path for name, path in weights.weight_map.items() if name not in others}
        weights = replace(weights, weight_map=listed)
    tensors = merge_shards(weights, [shard.tensors for shard in shards], folder.label, notes.append)
    if not tensors:
        raise RefusedError(f"{folder.file(weights.files[0]).label} holds no tensors.")
    return Found(tensors, weights.paths, notes, weights.stem)


def read_file(source: ByteSource) -> StateDict:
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
    return find_state_dict(saved.value, saved.builder, source.label, saved.pickle_bytes)


def read_plain_object(source: ByteSource) -> Any:
    """What was saved in a torch zip. Tensors and instances of classes come back as inert `Call`s."""
    return open_zip(ReadAhead(source, _FIRST_READ)).value


def open_zip(reader: ReadAhead) -> Saved:
    archive, label = ZipIndex(reader), reader.source.label
    pickles = [name for name in archive.entries if name.partition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise RefusedError(f"{label} is a zip, but not one that torch.save wrote. Unpack it, and open what is inside.")
    root = pickles[0].removesuffix("data.pkl")
    if f"{root}constants.pkl" in archive.entries:
        raise RefusedError(f"{label} is a TorchScript program. Save `torch.jit.load(path).state_dict()` instead.")
    order = archive.entries.get(f"{root}byteorder")
    if order and order.size != len("little"):  # Its size tells, and saves a read.
        raise _big_endian(label)
    refuse_large_pickle(archive.entries[pickles[0]].size, label)
    value, length = unpickle(archive.read(pickles[0]), label)
    return Saved(value, TensorBuilder(lambda storage: archive.member(f"{root}data/{storage.key}")), length)


def _open_legacy(reader: ReadAhead) -> Saved:
    source = reader.source
    (_, _, system, value, keys), position = _leading_pickles(reader, 5)
    pickle_bytes = position
    if not isinstance(system, dict) or not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise RefusedError(f"{source.label} is damaged: it lacks its list of storages. Download or copy it again.")
    if system.get("little_endian") is not True:
        raise _big_endian(source.label)

    sizes: dict[str, int] = {}
    for reference in _references(value):
        # The other kind of reference holds a class's source text.
        if not (isinstance(reference.key, tuple) and reference.key[:1] == ("module",)):
            storage = storage_of(reference, f"{source.label}: a tensor")
            if sizes.setdefault(storage.key, storage.size) != storage.size:
                raise RefusedError(f"{source.label} is damaged: it gives storage {storage.key} two sizes.")
    if sorted(keys) != sorted(sizes):
        raise RefusedError(f"{source.label} is damaged: its tensors and its list of storages disagree.")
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

    return Saved(value, TensorBuilder(find), pickle_bytes)


def _leading_pickles(reader: ReadAhead, count: int) -> tuple[list[Any], int]:
    """Nothing says how long they are, so this reads more and more until they fit."""
    source, length = reader.source, _FIRST_READ
    while True:
        data, values, position = reader.read(0, min(length, source.size)), [], 0
        try:
            for _ in range(count):
                value, used = unpickle(data[position:], source.label)
                values.append(value)
                position += used
        except TruncatedPickleError:
            if length >= source.size:
                raise
            refuse_large_pickle(length + 1, source.label)
            length = min(4 * length, MAX_PICKLE_BYTES)
        else:
            return values, position


def _references(root: Any) -> Iterator[Persistent]:
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Persistent):
            yield value
        elif isinstance(value, dict | list | tuple | Call) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Call):
                pending += (value.arguments, value.state, value.items)
            else:
                pending += (*value, *value.values()) if isinstance(value, dict) else value


def _big_endian(label: str) -> RefusedError:
    return RefusedError(f"{label} was saved on a big-endian machine. Load it with torch, and save it again.")

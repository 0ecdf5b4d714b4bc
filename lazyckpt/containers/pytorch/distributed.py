"""Indexes a folder from `torch.distributed.checkpoint`, which is also Megatron's torch_dist backend.

`.metadata` gives each tensor's boxes, and for each box a range of a `.distcp` file that is a whole `torch.save` zip.
"""

from typing import Any

from lazyckpt.containers.checks import checked_name, checked_shape, whole_numbers
from lazyckpt.containers.chunked import ChunkedSource, StoredChunk, refuse_gaps_and_overlaps
from lazyckpt.containers.folder_model import Found
from lazyckpt.containers.members import Member, ReadAhead, inner_path
from lazyckpt.containers.pytorch.files import open_zip
from lazyckpt.containers.pytorch.state_dict import not_tensors
from lazyckpt.containers.pytorch.tensors import dtype_of
from lazyckpt.containers.pytorch.unpickle import Call, refuse_large_pickle, unpickle
from lazyckpt.containers.signatures import DISTRIBUTED_INDEX, Kind, kind_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, extents, volume
from lazyckpt.graph.stored import Stored
from lazyckpt.model import key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import refuse_placeholder
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

_FIRST_READ = 4 * KIB  # Holds a chunk's pickle, and the header of its storage.
_CONVERT = "Convert it with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."


class _SavedChunk(StoredChunk):
    __slots__ = ("_dtype", "_file", "_length", "_name", "_node", "_start")

    def __init__(self, name: str, region: Region, dtype: DType, file: ByteSource, start: int, length: int) -> None:
        self._name, self.region, self._dtype = name, region, dtype
        self._file, self._start, self._length = file, start, length
        self._node: Stored | None = None

    def open(self) -> Stored:
        if self._node is None:
            label = f"{self._file.label} (a chunk of {self._name})"
            reader = ReadAhead(Member(self._file, self._start, self._length, label), _FIRST_READ)
            if kind_of(reader.read(0, min(self._length, 16))) is not Kind.ZIP:
                raise RefusedError(f"{label} is damaged, or was not serialized by torch.save. {_CONVERT}")
            saved = open_zip(reader)
            node = saved.builder.build(saved.value, label)
            if (node.dtype, node.shape) != (self._dtype, extents(self.region)):
                raise RefusedError(
                    f"{label} is {node.dtype}{list(node.shape)}, but {DISTRIBUTED_INDEX} says "
                    f"{self._dtype}{list(extents(self.region))}. The folder mixes files of different saves."
                )
            self._node = node
        return self._node


def read_distributed(folder: Folder, subfolder: str) -> Found:
    index = _Index(folder, subfolder)
    tensors: dict[str, Node] = {}
    others, flattened = [], []
    for name, entry in index.entries.items():
        if not isinstance(name, str) or not isinstance(entry, Call):
            raise index.damaged("an entry has no name or no description")
        if entry.name.endswith(".BytesStorageMetadata"):
            others.append(name)
        elif index.is_flattened(name):
            flattened.append(name)
        else:
            tensors[checked_name(name, index.label)] = index.tensor(name, entry)
    if not tensors:
        raise RefusedError(f"{index.label} lists no tensors.")
    notes = [not_tensors(index.label, others)] if others else []
    if flattened:
        notes.append(
            f"{index.label}: flattened optimizer state is not carried to another container: {some(flattened)}."
        )
    return Found(tensors, [key_of(subfolder, DISTRIBUTED_INDEX), *index.files], notes)


class _Index:
    def __init__(self, folder: Folder, subfolder: str) -> None:
        source = folder.file(key_of(subfolder, DISTRIBUTED_INDEX))
        self.label = source.label
        self.files: dict[str, ByteSource] = {}
        refuse_large_pickle(source.size, self.label)
        data = source.read(0, source.size)
        refuse_placeholder(self.label, data[:64])
        metadata = self._fields(unpickle(data, self.label)[0])
        entries, places = metadata.get("state_dict_metadata"), metadata.get("storage_data")
        if not isinstance(entries, dict) or not isinstance(places, dict):
            raise self.damaged("it does not describe a distributed checkpoint")
        self.entries: dict[Any, Any] = entries
        self._megatron = metadata.get("mcore_data")
        self._places: dict[tuple[str, Shape], tuple[ByteSource, int, int]] = {}
        self._first_chunk_seen = False
        present = set(folder.names)
        for key, place in places.items():
            self._add_place(self._fields(key), self._fields(place), folder, subfolder, present)
        self._refuse_shared_ranges()

    def is_flattened(self, name: str) -> bool:
        """Megatron's distributed optimizer stores such a tensor in a shape that is not its own."""
        details = self._megatron.get(name) if isinstance(self._megatron, dict) else None
        return isinstance(details, dict) and "nd_reformulated_orig_global_shape" in details

    def tensor(self, name: str, entry: Call) -> Stored:
        fields, what = self._fields(entry), f"{self.label}: {name}"
        properties = fields.get("properties")
        state = properties.state if isinstance(properties, Call) else None
        dtype = dtype_of(
            state[0] if isinstance(state, tuple) and state else self._fields(properties).get("dtype"), what
        )
        shape = checked_shape(fields.get("size"), dtype, what)
        if not isinstance(boxes := fields.get("chunks"), list):
            raise self.damaged(f"{name} has no list of chunks")
        chunks, remote = [], False
        for box in map(self._fields, boxes):
            offsets, sizes = (whole_numbers(box.get(key), f"A chunk of {what}") for key in ("offsets", "sizes"))
            if not len(offsets) == len(sizes) == len(shape):
                raise self.damaged(f"a chunk of {name} has the wrong number of axes")
            region = tuple((start, start + size) for start, size in zip(offsets, sizes, strict=True))
            if volume(region):
                if (place := self._places.pop((name, offsets), None)) is None:
                    raise self.damaged(f"the chunk of {name} at {list(offsets)} is listed twice, or has no data")
                chunks.append(_SavedChunk(name, region, dtype, *place))
                remote |= place[0].remote
        refuse_gaps_and_overlaps(shape, [chunk.region for chunk in chunks], what)
        if chunks and not self._first_chunk_seen:  # Another serialization is refused now, and not when saving.
            self._first_chunk_seen = True
            chunks[0].open()
        return ChunkedSource(what, shape, dtype, chunks, remote).tensor()

    def damaged(self, problem: str) -> RefusedError:
        return RefusedError(f"{self.label} is damaged: {problem}.")

    def _fields(self, value: object) -> dict[Any, Any]:
        if isinstance(value, Call) and isinstance(value.state, dict):
            return value.state
        raise self.damaged("it does not describe a distributed checkpoint")

    def _add_place(
        self, key: dict[Any, Any], place: dict[Any, Any], folder: Folder, subfolder: str, present: set[str]
    ) -> None:
        name, written = key.get("fqn"), place.get("relative_path")
        if not isinstance(name, str) or not isinstance(written, str):
            raise self.damaged("a chunk has no name or no file")
        if place.get("transform_descriptors"):
            raise RefusedError(f"{self.label}: {name} is compressed or otherwise transformed. {_CONVERT}")
        path = key_of(subfolder, inner_path(written, self.label))
        if path not in present:
            raise RefusedError(f"{self.label} names {path}, which is missing. Download or copy it.")
        if path not in self.files:
            self.files[path] = folder.file(path)
        file = self.files[path]
        start, length = whole_numbers([place.get("offset"), place.get("length")], f"{self.label}: the place of {name}")
        if start + length > file.size:
            refuse_placeholder(file.label, file.read(0, min(file.size, 64)))
            raise RefusedError(
                f"{file.label} is truncated: {name} ends at byte {start + length}, and the file has {file.size}. "
                "Download or copy it again."
            )
        offsets = whole_numbers(key.get("offset") or (), f"{self.label}: a chunk of {name}")
        if self._places.setdefault((name, offsets), (file, start, length)) != (file, start, length):
            raise self.damaged(f"the chunk of {name} at {list(offsets)} has two places")

    def _refuse_shared_ranges(self) -> None:
        ends: dict[ByteSource, int] = {}
        for file, start, length in sorted(self._places.values(), key=lambda place: place[1:]):
            if start < ends.get(file, 0):
                raise self.damaged(f"chunks overlap in {file.label}")
            ends[file] = start + length

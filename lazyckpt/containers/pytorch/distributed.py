"""Indexes a folder from `torch.distributed.checkpoint`, which is also Megatron's torch_dist backend.

`.metadata` gives each tensor's boxes, and for each box a range of a `.distcp` file that is a whole `torch.save` zip.
Its classes are in https://github.com/pytorch/pytorch/blob/main/torch/distributed/checkpoint/metadata.py
"""

from typing import Any, NamedTuple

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


class _FileRange(NamedTuple):
    file: ByteSource
    start: int
    length: int


class _SavedChunk(StoredChunk):
    """One chunk of a tensor in a distributed checkpoint, stored as a `torch.save` zip of its own."""

    __slots__ = ("_dtype", "_name", "_node", "place")

    def __init__(self, name: str, region: Region, dtype: DType, place: _FileRange) -> None:
        self.region = region
        self.place = place
        self._name = name
        self._dtype = dtype
        self._node: Stored | None = None

    def open(self) -> Stored:
        if self._node is None:
            self._node = self._index_zip()
        return self._node

    def _index_zip(self) -> Stored:
        file, start, length = self.place
        label = f"{file.label} (a chunk of {self._name})"
        reader = ReadAhead(Member(file, start, length, label), _FIRST_READ)
        if kind_of(reader.read(0, min(length, 16))) is not Kind.ZIP:
            raise RefusedError(f"{label} is damaged, or was not serialized by torch.save. {_CONVERT}")
        saved = open_zip(reader)
        node = saved.builder.build(saved.value, label)
        if (node.dtype, node.shape) != (self._dtype, extents(self.region)):
            raise RefusedError(
                f"{label} is {node.dtype}{list(node.shape)}, but {DISTRIBUTED_INDEX} says "
                f"{self._dtype}{list(extents(self.region))}. The folder mixes files of different saves."
            )
        return node


def read_distributed(folder: Folder, subfolder: str) -> Found:
    """Indexes the checkpoint in `subfolder` from its `.metadata`, and opens one chunk as a check."""
    index = _Metadata(folder, subfolder)
    tensors: dict[str, Node] = {}
    others = []
    flattened = []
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


class _Metadata:
    """The parsed `.metadata` file of a torch distributed checkpoint, validated as its entries are used."""

    def __init__(self, folder: Folder, subfolder: str) -> None:
        source = folder.file(key_of(subfolder, DISTRIBUTED_INDEX))
        self.label = source.label
        self.files: dict[str, ByteSource] = {}
        self._folder = folder
        self._subfolder = subfolder
        self._present = set(folder.names)

        refuse_large_pickle(source.size, self.label)
        data = source.read(0, source.size)
        refuse_placeholder(self.label, data[:64])
        unpickled, _ = unpickle(data, self.label)
        fields = self._fields(unpickled)
        entries = fields.get("state_dict_metadata")
        places = fields.get("storage_data")
        if not isinstance(entries, dict) or not isinstance(places, dict):
            raise self.damaged("it does not describe a distributed checkpoint")
        self.entries: dict[Any, Any] = entries
        self._megatron = fields.get("mcore_data")
        self._first_chunk_seen = False

        # By a tensor's name and a box's offsets. Each is taken out when its box is met.
        self._places: dict[tuple[str, Shape], _FileRange] = {}
        for key, place in places.items():
            self._add_place(self._fields(key), self._fields(place))
        self._refuse_shared_ranges()

    def is_flattened(self, name: str) -> bool:
        """Whether a tensor is stored flattened, as Megatron's distributed optimizer does, and not in its shape."""
        details = self._megatron.get(name) if isinstance(self._megatron, dict) else None
        return isinstance(details, dict) and "nd_reformulated_orig_global_shape" in details

    def tensor(self, name: str, entry: Call) -> Stored:
        """Builds the lazy tensor for one entry of `.metadata`, from its stored chunks."""
        what = f"{self.label}: {name}"
        fields = self._fields(entry)
        dtype = dtype_of(self._pickled_dtype(fields.get("properties")), what)
        shape = checked_shape(fields.get("size"), dtype, what)
        boxes = fields.get("chunks")
        if not isinstance(boxes, list):
            raise self.damaged(f"{name} has no list of chunks")
        chunks = []
        for box in boxes:
            region = self._region_of(box, name, len(shape))
            if volume(region):
                chunks.append(_SavedChunk(name, region, dtype, self._take_place(name, region)))
        refuse_gaps_and_overlaps(shape, [chunk.region for chunk in chunks], what)
        if chunks and not self._first_chunk_seen:  # Another serialization is refused now, and not when saving.
            self._first_chunk_seen = True
            chunks[0].open()
        remote = any(chunk.place.file.remote for chunk in chunks)
        return ChunkedSource(what, shape, dtype, chunks, remote=remote).tensor()

    def damaged(self, problem: str) -> RefusedError:
        return RefusedError(f"{self.label} is damaged: {problem}.")

    def _fields(self, value: object) -> dict[Any, Any]:
        """The attributes of a pickled object."""
        if isinstance(value, Call) and isinstance(value.state, dict):
            return value.state
        raise self.damaged("it does not describe a distributed checkpoint")

    def _pickled_dtype(self, properties: object) -> object:
        """The dtype in a tensor's properties, which newer versions of torch pickle as a tuple and older by name."""
        if isinstance(properties, Call) and isinstance(properties.state, tuple) and properties.state:
            return properties.state[0]
        return self._fields(properties).get("dtype")

    def _region_of(self, box: object, name: str, rank: int) -> Region:
        what = f"A chunk of {self.label}: {name}"
        fields = self._fields(box)
        offsets = whole_numbers(fields.get("offsets"), what)
        sizes = whole_numbers(fields.get("sizes"), what)
        if not len(offsets) == len(sizes) == rank:
            raise self.damaged(f"a chunk of {name} has the wrong number of axes")
        return tuple((start, start + size) for start, size in zip(offsets, sizes, strict=True))

    def _take_place(self, name: str, region: Region) -> _FileRange:
        offsets = tuple(start for start, _ in region)
        place = self._places.pop((name, offsets), None)
        if place is None:
            raise self.damaged(f"the chunk of {name} at {list(offsets)} is listed twice, or has no data")
        return place

    def _add_place(self, key: dict[Any, Any], place: dict[Any, Any]) -> None:
        name = key.get("fqn")
        written = place.get("relative_path")
        if not isinstance(name, str) or not isinstance(written, str):
            raise self.damaged("a chunk has no name or no file")
        if place.get("transform_descriptors"):
            raise RefusedError(f"{self.label}: {name} is compressed or otherwise transformed. {_CONVERT}")
        file = self._data_file(written)
        start, length = whole_numbers([place.get("offset"), place.get("length")], f"{self.label}: the place of {name}")
        if start + length > file.size:
            refuse_placeholder(file.label, file.read(0, min(file.size, 64)))
            raise RefusedError(
                f"{file.label} is truncated: {name} ends at byte {start + length}, and the file has {file.size}. "
                "Download or copy it again."
            )
        offsets = whole_numbers(key.get("offset") or (), f"{self.label}: a chunk of {name}")
        file_range = _FileRange(file, start, length)
        if self._places.setdefault((name, offsets), file_range) != file_range:
            raise self.damaged(f"the chunk of {name} at {list(offsets)} has two places")

    def _data_file(self, written: str) -> ByteSource:
        path = key_of(self._subfolder, inner_path(written, self.label))
        if path not in self._present:
            raise RefusedError(f"{self.label} names {path}, which is missing. Download or copy it.")
        if path not in self.files:
            self.files[path] = self._folder.file(path)
        return self.files[path]

    def _refuse_shared_ranges(self) -> None:
        ends: dict[ByteSource, int] = {}
        for file, start, length in sorted(self._places.values(), key=lambda place: (place.start, place.length)):
            if start < ends.get(file, 0):
                raise self.damaged(f"chunks overlap in {file.label}")
            ends[file] = start + length

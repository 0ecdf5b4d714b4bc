"""Opens a store from its root attributes alone. zarr-python is imported once a chunk is read."""

import math
import threading
from dataclasses import replace

from lazyckpt.containers.checks import checked_name
from lazyckpt.containers.chunked import ChunkedSource, StoredChunk
from lazyckpt.containers.folder_model import Found, assemble, local_inputs
from lazyckpt.containers.members import MemberFolder
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.arrays import CHUNK_BYTES, StoredArray, import_zarr
from lazyckpt.containers.zarr_store.catalogue import objects_of, read_catalogue
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region
from lazyckpt.graph.stored import Stored, constant, whole_file
from lazyckpt.graph.views import concatenate
from lazyckpt.model import Model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import ByteSource, MemorySource

_LARGEST_OBJECT = 2 * CHUNK_BYTES  # Compression can add a little.
_DECIDE_THE_BYTES = ("shape", "data_type", "chunk_grid", "chunk_key_encoding")
_last_decoded = threading.local()  # A thread often reads a chunk in several steps.


class _ArrayMetadata:
    """Checks a zarr array's own `zarr.json` against what the store's root attributes record for it."""

    def __init__(self, array: StoredArray, file: ByteSource) -> None:
        self.array = array
        self._file = file
        self._checked = False

    def check(self) -> None:
        """Refuses an array whose `zarr.json` gives another shape, dtype or chunking than the store's root does."""
        if self._checked:
            return
        found = read_object(self._file)
        expected = self.array.metadata()
        for key in _DECIDE_THE_BYTES:
            if found.get(key) != expected[key]:
                raise RefusedError(f"{self._file.label} has another {key} than the store's root records.")
        self._checked = True


class _EncodedChunk(StoredChunk):
    __slots__ = ("_file", "_metadata")

    def __init__(self, region: Region, metadata: _ArrayMetadata, file: ByteSource) -> None:
        self.region = region
        self._metadata = metadata
        self._file = file

    def open(self) -> Stored:
        if getattr(_last_decoded, "chunk", None) is not self:
            _last_decoded.node = self._decode()
            _last_decoded.chunk = self
        node: Stored = _last_decoded.node
        return node

    def _decode(self) -> Stored:
        self._metadata.check()
        array = self._metadata.array
        data = self._file.read(0, self._file.size)
        try:
            return constant(array.decode(self.region, data), array.dtype)
        except (ValueError, RuntimeError, MemoryError, OverflowError, SystemError) as error:
            raise RefusedError(f"{self._file.label} is damaged ({error}). Download or copy it again.") from error


def read_store(folder: Folder) -> Model:
    """Opens a finished zarr store as a lazy model. Refuses a store that lacks any chunk or metadata file."""
    catalogue, _ = read_catalogue(folder)
    import_zarr()
    present = set(folder.names)
    sources = [folder.file(ZARR_METADATA)]

    def stored(path: str) -> ByteSource:
        """Opens one chunk or metadata file of the zarr store, checks its size, and adds it to `sources`."""
        if path not in present:  # Zarr itself would read zeros.
            raise RefusedError(f"{folder.label} lacks {path}. It was copied in part: download or copy it again.")
        sources.append(folder.file(path))
        if sources[-1].size > _LARGEST_OBJECT:
            raise RefusedError(f"{sources[-1].label} is larger than any chunk that lazyckpt writes.")
        return sources[-1]

    def source_of(array: StoredArray) -> ChunkedSource:
        label = f"{folder.label}/{array.path}"
        if math.prod(array.chunks) * array.dtype.itemsize > CHUNK_BYTES:
            raise RefusedError(f"{label} has chunks of shape {list(array.chunks)}, larger than lazyckpt writes.")
        metadata = _ArrayMetadata(array, stored(f"{array.path}/{ZARR_METADATA}"))
        chunks = [_EncodedChunk(box, metadata, stored(f"{array.path}/{array.key(box)}")) for box in array.regions()]
        return ChunkedSource(label, array.shape, array.dtype, chunks, remote=sources[-1].remote)

    found = {}
    for subfolder, part in catalogue.components.items():
        tensors = {checked_name(name, folder.label): source_of(array).tensor() for name, array in part.tensors.items()}
        found[subfolder] = Found(tensors, [], stem=part.stem, metadata=part.metadata)
    if not any(part.tensors for part in found.values()):
        raise RefusedError(f"{folder.label} holds no tensors.")
    files = {path: source_of(array) for path, array in catalogue.files.items()}
    model = assemble(MemberFolder(folder.label, folder.origin, files), found)
    return replace(model, sources=tuple(sources), local_inputs=local_inputs(folder, ()))


def recorded_checksums(folder: Folder) -> dict[str, tuple[Node, str]]:
    """Maps each zarr array's path to its files' concatenated bytes, and the CRC32 recorded for them."""
    return {
        path: (concatenate([whole_file(file) for file in stored_objects(folder, path) or [MemorySource(b"")]], 0), crc)
        for path, crc in read_catalogue(folder)[1].items()
    }


def stored_objects(folder: Folder, path: str) -> list[ByteSource]:
    return [folder.file(name) for name in objects_of(folder.names, path)]

"""What the root group's attributes say of a store. They are written last, and so mark it complete."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazyckpt.containers.checks import checked_shape, refuse_broken_text, whole_numbers
from lazyckpt.containers.members import inner_path
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.weight_sets import KNOWN_STEMS
from lazyckpt.containers.zarr_store.arrays import COMPRESSIONS, StoredArray
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import UINT8, find_dtype
from lazyckpt.model import ROOT
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object

FORMAT_VERSION = 1
ATTRIBUTE = "lazyckpt"


@dataclass(frozen=True)
class StoredComponent:
    """The tensors and metadata of one model or sub-model, as listed in a zarr store's root attributes."""

    stem: str
    metadata: Mapping[str, str]
    tensors: Mapping[str, StoredArray]


@dataclass(frozen=True)
class Catalogue:
    """The list of a zarr store's components and files, kept in the root group's attributes."""

    components: Mapping[str, StoredComponent]
    files: Mapping[str, StoredArray]
    """Configs and side files, as arrays of bytes."""
    compression: str | None

    def arrays(self) -> list[StoredArray]:
        return [*(array for part in self.components.values() for array in part.tensors.values()), *self.files.values()]

    def root_group(self, provenance: Mapping[str, Any], checksums: Mapping[str, str]) -> dict[str, Any]:
        def records(arrays: Mapping[str, StoredArray]) -> dict[str, Any]:
            return {
                name: {
                    "path": array.path,
                    "dtype": array.dtype.name,
                    "shape": array.shape,
                    "chunks": array.chunks,
                    "crc32": checksums[array.path],
                }
                for name, array in arrays.items()
            }

        components = {
            folder: {"stem": part.stem, "metadata": part.metadata, "tensors": records(part.tensors)}
            for folder, part in self.components.items()
        }
        record = {
            "format_version": FORMAT_VERSION,
            "complete": True,
            "provenance": provenance,
            "compression": self.compression,
            "components": components,
            "files": records(self.files),
        }
        return group({ATTRIBUTE: record})


def group(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def unfinished_root_group() -> dict[str, Any]:
    return group({ATTRIBUTE: {"format_version": FORMAT_VERSION, "complete": False}})


def objects_of(names: Sequence[str], path: str) -> Sequence[str]:
    """The paths of a zarr array's chunk and metadata files, picked from a folder's sorted `names`."""
    return names[bisect.bisect_left(names, f"{path}/") : bisect.bisect_left(names, f"{path}0")]  # "0" follows "/".


def unfinished(label: str) -> RefusedError:
    return RefusedError(f"{label} is an unfinished zarr store. Run the job that was writing it again, to finish it.")


def read_catalogue(folder: Folder) -> tuple[Catalogue, dict[str, str]]:
    """Reads the list of tensors and files from a zarr store's root `zarr.json`, and each array's recorded CRC32."""
    if ZARR_METADATA not in folder.names:
        raise unfinished(folder.label)
    source = folder.file(ZARR_METADATA)
    attributes = read_object(source).get("attributes")
    record = attributes.get(ATTRIBUTE) if isinstance(attributes, dict) else None
    if not isinstance(record, dict):
        raise RefusedError(f"{folder.label} is a zarr store, but not one that lazyckpt wrote.")
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise RefusedError(
            f"{folder.label} is a version {version} store, but lazyckpt reads version {FORMAT_VERSION}. Upgrade it."
        )
    if record.get("complete") is not True:
        raise unfinished(folder.label)
    parser = _Parser(source.label, record.get("compression"))
    return parser.catalogue(record), parser.checksums


class _Parser:
    def __init__(self, label: str, compression: Any) -> None:
        self._label = label
        self._compression = compression
        self.checksums: dict[str, str] = {}

    def catalogue(self, record: dict[str, Any]) -> Catalogue:
        if self._compression not in (None, *COMPRESSIONS):
            raise self._damaged(f"the compression {self._compression!r} is unknown")
        components = {}
        for folder, part in self._table(record, "components", dict).items():
            if part.get("stem") not in KNOWN_STEMS:
                raise self._damaged(f"the stem {part.get('stem')!r} is unknown")
            metadata = self._table(part, "metadata", str)
            for text in metadata.values():
                refuse_broken_text(text, self._label)
            components[folder] = StoredComponent(part["stem"], metadata, self._arrays(part, "tensors"))
        files = self._arrays(record, "files")
        for path in (*files, *components.keys() - {ROOT}):
            if inner_path(path, self._label) != path or path == ".":
                raise self._damaged(f"{path!r} is not a plain path")
        if any(array.dtype is not UINT8 or len(array.shape) != 1 for array in files.values()):
            raise self._damaged("a side file is not an array of bytes")
        return Catalogue(components, files, self._compression)

    def _table(self, record: dict[str, Any], key: str, kind: type) -> dict[str, Any]:
        table = record.get(key)
        if not isinstance(table, dict) or not all(isinstance(value, kind) for value in table.values()):
            raise self._damaged(f"its table of {key} is missing or malformed")
        for name in table:
            refuse_broken_text(name, self._label)
        return table

    def _arrays(self, record: dict[str, Any], key: str) -> dict[str, StoredArray]:
        return {name: self._array(name, entry) for name, entry in self._table(record, key, dict).items()}

    def _array(self, name: str, entry: dict[str, Any]) -> StoredArray:
        path = entry.get("path")
        checksum = entry.get("crc32")
        dtype = find_dtype(entry.get("dtype"))
        if not isinstance(path, str) or not isinstance(checksum, str) or dtype is None or path in self.checksums:
            raise self._damaged(f"{name} needs a path of its own, a dtype and a checksum")
        shape = checked_shape(entry.get("shape"), dtype, f"{self._label}: {name}")
        chunks = whole_numbers(entry.get("chunks"), f"{self._label}: the chunks of {name}")
        if len(chunks) != len(shape) or 0 in chunks:
            raise self._damaged(f"the chunks of {name} do not fit its shape")
        self.checksums[path] = checksum
        return StoredArray(path, dtype, shape, chunks, self._compression)

    def _damaged(self, problem: str) -> RefusedError:
        return RefusedError(f"{self._label} is damaged: {problem}.")

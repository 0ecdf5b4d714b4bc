"""Lays a model out as a zarr store."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

from lazyckpt.containers.layout import Layout, Writer
from lazyckpt.containers.packed import batches
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.arrays import CHUNK_BYTES, COMPRESSIONS, StoredArray, chunk_shape, import_zarr
from lazyckpt.containers.zarr_store.batch import MOST_ENCODING, Batch
from lazyckpt.containers.zarr_store.catalogue import Catalogue, StoredComponent, group, unfinished_root_group
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import Model, key_of
from lazyckpt.storage import system
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import is_clutter
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.store import Ability, Store

FILES_GROUP = "_files"
_LONGEST_SEGMENT = 200
_LIBRARY = 40 * MIB  # zarr-python itself, for a job that is the first to import it.
_BYTES_PER_ARRAY = 4 * KIB
# An array costs a batch at least this much, so that many small ones also make several batches.
_LEAST_WEIGHT = MIB


class ZarrWriter(Writer):
    """Writes a model as a zarr store, with an array for each tensor and side file."""

    container = "zarr"
    needs = (Ability.MANY_FILES,)
    compresses = True

    def __init__(self, destination: Destination, max_shard_size: int, compression: str | None) -> None:
        super().__init__(destination, max_shard_size, compression)
        chosen = str(compression).strip().lower()
        if chosen not in ("none", *COMPRESSIONS):
            raise RefusedError(f"Unknown compression {compression!r}. Choose from: {', '.join(COMPRESSIONS)}.")
        self._compression = None if chosen == "none" else chosen
        self._library_memory = 0 if "zarr" in sys.modules else _LIBRARY
        import_zarr()

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        arrays = _Arrays(self._compression)
        components = {}
        files = dict(model.files)
        for folder, component in model.components.items():
            if folder and not component.tensors:
                continue
            parent = arrays.take_path("", folder) if folder else ""
            tensors = {name: arrays.add(parent, name, node) for name, node in component.tensors.items()}
            components[folder] = StoredComponent(component.stem, dict(component.metadata), tensors)
            if component.config is not None:
                path = key_of(folder, component.config_name)
                files[path] = component.config_file or json_source(component.config, path)
        side_files = {path: arrays.add(FILES_GROUP, path, whole_file(source)) for path, source in files.items()}
        for folder, component in model.components.items():
            for name, text in component.scaling_records.items():
                path = key_of(folder, name)
                side_files[path] = arrays.add(FILES_GROUP, path, text)
        catalogue = Catalogue(components, side_files, self._compression)

        # Each thread may hold a chunk half gathered, and one encoded.
        threads = min(32, max(16, system.core_count()))
        chunks_held = threads + 3 * MOST_ENCODING
        return Layout(
            self._batches(arrays.members),
            conclude=partial(_write_groups, catalogue, provenance),
            closing_paths=[*_inner_groups(catalogue), ZARR_METADATA],
            memory=self._library_memory + chunks_held * CHUNK_BYTES + _BYTES_PER_ARRAY * len(arrays.members),
            placeholders={ZARR_METADATA: json.dumps(unfinished_root_group()).encode()},
        )

    def _batches(self, members: Sequence[tuple[StoredArray, Node]]) -> list[Batch]:
        least_weight = min(_LEAST_WEIGHT, self.max_shard_size // 1000)
        runs = batches(members, lambda member: max(member[1].nbytes, least_weight), self.max_shard_size)
        result = []
        for number, run in enumerate(runs, start=1):
            tensor_count = sum(not array.path.startswith(f"{FILES_GROUP}/") for array, _ in run)
            result.append(Batch(f"arrays-{number:05d}-of-{len(runs):05d}", run, tensor_count))
        return result


def _inner_groups(catalogue: Catalogue) -> list[str]:
    """The paths of the `zarr.json` files of all zarr groups below the root."""
    parents = {array.path.rpartition("/")[0] for array in catalogue.arrays()}
    return [f"{parent}/{ZARR_METADATA}" for parent in sorted(parents) if parent]


def _write_groups(
    catalogue: Catalogue, provenance: Mapping[str, Any], store: Store, receipts: Sequence[Receipt]
) -> list[Receipt]:
    """Writes the groups' metadata. The root comes last, since it marks the store complete."""
    groups = {path: group({}) for path in _inner_groups(catalogue)}
    checksums: dict[str, str] = {}
    for receipt in receipts:
        checksums.update(receipt.details)
    groups[ZARR_METADATA] = catalogue.root_group(provenance, checksums)
    return [store.put(path, json.dumps(metadata).encode()) for path, metadata in groups.items()]


class _Arrays:
    """Collects the zarr arrays to write, each with a unique path and the lazy tensor that fills it."""

    def __init__(self, compression: str | None) -> None:
        self.members: list[tuple[StoredArray, Node]] = []
        self._compression = compression
        self._taken = {FILES_GROUP}
        """The paths in use, in lower case, since some file systems ignore case."""

    def add(self, parent: str, name: str, node: Node) -> StoredArray:
        chunks = chunk_shape(node.shape, node.dtype.itemsize)
        array = StoredArray(self.take_path(parent, name), node.dtype, node.shape, chunks, self._compression)
        self.members.append((array, node))
        return array

    def take_path(self, parent: str, name: str) -> str:
        """Reserves a path for a tensor that zarr and any file system accept: its own name, wherever possible.

        See https://zarr-specs.readthedocs.io/en/latest/v3/core/index.html#node-names.
        """
        segment = quote(name, safe="", errors="surrogatepass")
        is_reserved = segment.lower() == ZARR_METADATA or segment.startswith((".", "__")) or is_clutter(segment)
        is_taken = key_of(parent, segment).lower() in self._taken
        if is_reserved or is_taken or not 0 < len(segment) <= _LONGEST_SEGMENT:
            digest = hashlib.sha256(f"{len(self._taken)}:{segment}".encode()).hexdigest()[:16]
            segment = f"{segment.lstrip('._')[:_LONGEST_SEGMENT]}@{digest}"
        self._taken.add(key_of(parent, segment).lower())
        return key_of(parent, segment)

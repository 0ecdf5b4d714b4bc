"""Lays a model out as a zarr store."""

import hashlib
import os
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from lazyckpt.containers.layout import Layout, Target, Writer
from lazyckpt.containers.packed import batches
from lazyckpt.containers.signatures import ZARR_METADATA
from lazyckpt.containers.zarr_store.arrays import CHUNK_BYTES, COMPRESSIONS, StoredArray, chunk_shape, import_zarr
from lazyckpt.containers.zarr_store.batch import MOST_ENCODING, Batch
from lazyckpt.containers.zarr_store.catalogue import Catalogue, StoredComponent
from lazyckpt.containers.zarr_store.destinations import Contents, LocalStore, UrlStore
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import Model, key_of
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import is_clutter
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.locate import local_path
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.url import is_url, without_file_scheme

FILES_GROUP = "_files"
_LONGEST_SEGMENT = 200
_LIBRARY = 40 * MIB  # zarr-python itself, for a job that is the first to import it.
_BYTES_PER_ARRAY = 4 * KIB
# An array costs a batch at least this much, so that many small ones also make several batches.
_LEAST_WEIGHT = MIB


class ZarrWriter(Writer):
    container = "zarr"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.on_hub:
            raise RefusedError("A zarr store has too many files for the Hub. Write safetensors there.")
        chosen = str(target.compression).strip().lower()
        if chosen not in ("none", *COMPRESSIONS):
            raise RefusedError(f"Unknown compression {target.compression!r}. Choose from: {', '.join(COMPRESSIONS)}.")
        self._compression = None if chosen == "none" else chosen
        self._library = 0 if "zarr" in sys.modules else _LIBRARY
        import_zarr()
        location = without_file_scheme(target.location)
        if isinstance(location, str) and "://" in location and not is_url(location):
            raise RefusedError("Expected a local path, or a URL with one protocol in lower case, as in s3://bucket/a.")
        self._store: LocalStore | UrlStore = (
            UrlStore(str(location))
            if is_url(location)
            else LocalStore(local_path(location, "destination"), target.overwrite)
        )

    def destination(self) -> Destination:
        return self._store

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        paths = _Paths()
        members: list[tuple[StoredArray, Node]] = []

        def add(group: str, name: str, node: Node) -> StoredArray:
            chunks = chunk_shape(node.shape, node.dtype.itemsize)
            members.append(
                (StoredArray(paths.take(group, name), node.dtype, node.shape, chunks, self._compression), node)
            )
            return members[-1][0]

        components, files = {}, dict(model.files)
        for folder, part in model.components.items():
            if folder and not part.tensors:
                continue
            group = paths.take("", folder) if folder else ""
            tensors = {name: add(group, name, node) for name, node in part.tensors.items()}
            components[folder] = StoredComponent(part.stem, dict(part.metadata), tensors)
            if part.config is not None:
                path = key_of(folder, part.config_name)
                files[path] = part.config_file or json_source(part.config, path)
        side_files = {path: add(FILES_GROUP, path, whole_file(source)) for path, source in files.items()}
        self._store.contents = Contents(Catalogue(components, side_files, self._compression), provenance)

        limit = self.target.max_shard_size
        groups = batches(members, lambda member: max(member[1].nbytes, min(_LEAST_WEIGHT, limit // 1000)), limit)
        threads = min(32, max(16, os.cpu_count() or 1))  # Each may hold a chunk half gathered, and one encoded.
        return Layout(
            [
                Batch(
                    f"arrays-{number:05d}-of-{len(groups):05d}",
                    group,
                    sum(not array.path.startswith(f"{FILES_GROUP}/") for array, _ in group),
                )
                for number, group in enumerate(groups, start=1)
            ],
            memory=self._library + (threads + 3 * MOST_ENCODING) * CHUNK_BYTES + _BYTES_PER_ARRAY * len(members),
            has_manifest=False,
        )


class _Paths:
    """Gives each name a path that zarr and any file system accept, which is the name itself wherever that can be."""

    def __init__(self) -> None:
        self._taken = {FILES_GROUP}

    def take(self, group: str, name: str) -> str:
        segment = quote(name, safe="", errors="surrogatepass")
        reserved = segment.lower() == ZARR_METADATA or segment.startswith((".", "__")) or is_clutter(segment)
        if reserved or not 0 < len(segment) <= _LONGEST_SEGMENT or key_of(group, segment).lower() in self._taken:
            digest = hashlib.sha256(f"{len(self._taken)}:{segment}".encode()).hexdigest()[:16]
            segment = f"{segment.lstrip('._')[:_LONGEST_SEGMENT]}@{digest}"
        self._taken.add(key_of(group, segment).lower())
        return key_of(group, segment)

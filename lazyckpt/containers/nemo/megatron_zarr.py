"""Indexes Megatron's zarr backend: a zarr 2 array for each tensor, with raw chunks.

zarr-python cannot open these, since their dtype may be "bfloat16".
The layout: https://zarr-specs.readthedocs.io/en/latest/v2/v2.0.html
"""

import math
import re
from posixpath import dirname
from typing import Any, NamedTuple

from lazyckpt.containers.checks import checked_name, checked_shape, whole_numbers
from lazyckpt.containers.chunked import ChunkedSource, PlainChunk
from lazyckpt.containers.folder_model import Found
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import BFLOAT16, BY_CODE, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, dense_strides, extents, tiles
from lazyckpt.graph.stored import Stored
from lazyckpt.model import key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object

ARRAY_METADATA = ".zarray"
_CHUNK = re.compile(r"[^/]+/\d+(\.\d+)*")
_DTYPES = {"bfloat16": BFLOAT16, "<f2": BY_CODE["F16"], "|b1": BY_CODE["BOOL"]} | {
    dtype.carrier.str: dtype for dtype in BY_CODE.values() if dtype.carrier.name == dtype.name
}


class _Chunking(NamedTuple):
    """The layout of a zarr array's chunk files. A chunk at the array's edge is padded to full size."""

    shape: Shape
    strides: Shape
    separator: str

    def key(self, region: Region) -> str:
        """The file name of the zarr chunk that holds `region`, such as `2.0`. A scalar's is `0`."""
        numbers = (start // size for (start, _), size in zip(region, self.shape, strict=True))
        return self.separator.join(map(str, numbers)) or "0"


def read_arrays(folder: Folder, subfolder: str) -> Found:
    """Indexes a Megatron zarr checkpoint: each array under `subfolder` becomes a lazy tensor, named by its path."""
    prefix = key_of(subfolder, "")
    suffix = f"/{ARRAY_METADATA}"
    present = set(folder.names)
    descriptions = [path for path in folder.names if path.startswith(prefix) and path.endswith(suffix)]
    paths = list(descriptions)
    tensors: dict[str, Node] = {}
    for path, metadata in zip(descriptions, folder.read_each(descriptions, read_object), strict=True):
        array = path.removesuffix(suffix)
        name = checked_name(array.removeprefix(prefix), folder.label)
        tensors[name], chunk_paths = _read_array(folder, array, metadata, present)
        paths += chunk_paths
    strays = [path for path in present.difference(paths) if _is_chunk(path, prefix)]
    if strays:
        raise RefusedError(
            f"{folder.label}: {dirname(min(strays))} has chunks, but no {ARRAY_METADATA} that describes them. "
            "Copy it again, with its hidden files."
        )
    if not tensors:
        raise RefusedError(f"{folder.label} names the zarr backend, but holds no array. Copy it with its hidden files.")
    return Found(tensors, paths)


def _is_chunk(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and bool(_CHUNK.fullmatch(path, len(prefix)))


def _read_array(folder: Folder, array: str, metadata: dict[str, Any], present: set[str]) -> tuple[Stored, list[str]]:
    """Indexes one Megatron zarr array. Returns it as a lazy tensor, with the paths of its chunk files."""
    what = f"{folder.label}: {array}"
    dtype = _dtype(metadata, what)
    shape = checked_shape(metadata.get("shape"), dtype, what)
    chunking = _chunking(metadata, shape, what)
    chunk_bytes = math.prod(chunking.shape) * dtype.itemsize
    regions = () if 0 in shape else tiles(shape, chunking.shape)
    chunks = []
    paths = []
    remote = False
    for region in regions:
        path = f"{array}/{chunking.key(region)}"
        if path not in present:  # Megatron writes every chunk, so this is not a chunk of zeros.
            raise RefusedError(f"{folder.label} lacks the chunk {path}. It was saved or copied in part.")
        file = folder.file(path)
        if file.size != chunk_bytes:
            raise RefusedError(
                f"{file.label} has {file.size} bytes, but a {dtype}{list(chunking.shape)} chunk takes "
                f"{chunk_bytes}. Download or copy it again."
            )
        chunks.append(PlainChunk(region, Stored(file, 0, extents(region), dtype, chunking.strides)))
        paths.append(path)
        remote |= file.remote
    return ChunkedSource(what, shape, dtype, chunks, remote=remote).tensor(), paths


def _chunking(metadata: dict[str, Any], shape: Shape, what: str) -> _Chunking:
    chunk_shape = whole_numbers(metadata.get("chunks"), f"The chunks of {what}")
    order = metadata.get("order")
    separator = metadata.get("dimension_separator") or "."
    can_cover = len(chunk_shape) == len(shape) and (0 not in chunk_shape or 0 in shape)
    if not can_cover or order not in ("C", "F") or separator not in (".", "/"):
        raise RefusedError(f"{what}: {ARRAY_METADATA} gives chunks, an order or a separator that cannot be.")
    if order == "C":
        return _Chunking(chunk_shape, dense_strides(chunk_shape), separator)
    return _Chunking(chunk_shape, dense_strides(chunk_shape[::-1])[::-1], separator)


def _dtype(metadata: dict[str, Any], what: str) -> DType:
    if metadata.get("zarr_format") != 2 or metadata.get("compressor") or metadata.get("filters"):
        raise RefusedError(
            f"{what} is not an uncompressed zarr 2 array, as Megatron writes. Save it again with Megatron."
        )
    name = metadata.get("dtype")
    if not isinstance(name, str) or name not in _DTYPES:
        raise RefusedError(f"{what} has dtype {name!r}; expected one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]

"""Indexes Megatron's zarr backend: a zarr 2 array for each tensor, with raw chunks.

zarr-python cannot open these, since their dtype may be "bfloat16".
"""

import math
import re
from posixpath import dirname
from typing import Any

from lazyckpt.containers.checks import checked_name, checked_shape, whole_numbers
from lazyckpt.containers.chunked import ChunkedSource, StoredChunk
from lazyckpt.containers.folder_model import Found
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import BFLOAT16, BY_CODE, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, dense_strides, extents, tiles
from lazyckpt.graph.stored import Stored
from lazyckpt.model import key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object

ARRAY_METADATA = ".zarray"
_CHUNK = re.compile(r"[^/]+/\d+(\.\d+)*")
_DTYPES = {"bfloat16": BFLOAT16, "<f2": BY_CODE["F16"], "|b1": BY_CODE["BOOL"]} | {
    dtype.carrier.str: dtype for dtype in BY_CODE.values() if dtype.carrier.name == dtype.name
}


class _RawChunk(StoredChunk):
    __slots__ = ("_node",)

    def __init__(self, region: Region, node: Stored) -> None:
        self.region, self._node = region, node

    def open(self) -> Stored:
        return self._node


def read_arrays(folder: Folder, subfolder: str) -> Found:
    prefix, suffix, present = key_of(subfolder, ""), f"/{ARRAY_METADATA}", set(folder.names)
    paths = [path for path in folder.names if path.startswith(prefix) and path.endswith(suffix)]
    tensors: dict[str, Node] = {}
    for path, metadata in zip(list(paths), folder.read_each(paths, read_object), strict=True):
        array = path.removesuffix(suffix)
        name = checked_name(array.removeprefix(prefix), folder.label)
        tensors[name] = _array(folder, array, metadata, present, paths)
    used = set(paths)
    if stray := next((path for path in folder.names if path not in used and _is_chunk(path, prefix)), None):
        raise RefusedError(
            f"{folder.label}: {dirname(stray)} has chunks, but no {ARRAY_METADATA} that describes them. "
            "Copy it again, with its hidden files."
        )
    if not tensors:
        raise RefusedError(f"{folder.label} names the zarr backend, but holds no array. Copy it with its hidden files.")
    return Found(tensors, paths)


def _is_chunk(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and bool(_CHUNK.fullmatch(path, len(prefix)))


def _array(folder: Folder, array: str, metadata: dict[str, Any], present: set[str], used: list[str]) -> Stored:
    what = f"{folder.label}: {array}"
    dtype = _dtype(metadata, what)
    shape = checked_shape(metadata.get("shape"), dtype, what)
    tile = whole_numbers(metadata.get("chunks"), f"The chunks of {what}")
    order, separator = metadata.get("order"), metadata.get("dimension_separator") or "."
    if (
        len(tile) != len(shape)
        or (0 in tile and 0 not in shape)
        or order not in ("C", "F")
        or separator not in (".", "/")
    ):
        raise RefusedError(f"{what}: {ARRAY_METADATA} gives chunks, an order or a separator that cannot be.")
    strides = dense_strides(tile) if order == "C" else dense_strides(tile[::-1])[::-1]
    chunks, remote = [], False
    for region in tiles(shape, tile) if math.prod(shape) else ():
        numbers = (str(start // size) for (start, _), size in zip(region, tile, strict=True))
        path = f"{array}/{separator.join(numbers) or 0}"
        if path not in present:  # Megatron writes every chunk, so this is not a chunk of zeros.
            raise RefusedError(f"{folder.label} lacks the chunk {path}. It was saved or copied in part.")
        file = folder.file(path)
        if file.size != math.prod(tile) * dtype.itemsize:
            raise RefusedError(
                f"{file.label} has {file.size} bytes, but a {dtype}{list(tile)} chunk takes "
                f"{math.prod(tile) * dtype.itemsize}. Download or copy it again."
            )
        chunks.append(_RawChunk(region, Stored(file, 0, extents(region), dtype, strides)))
        used.append(path)
        remote |= file.remote
    return ChunkedSource(what, shape, dtype, chunks, remote).tensor()


def _dtype(metadata: dict[str, Any], what: str) -> DType:
    if metadata.get("zarr_format") != 2 or metadata.get("compressor") or metadata.get("filters"):
        raise RefusedError(
            f"{what} is not an uncompressed zarr 2 array, as Megatron writes. Save it again with Megatron."
        )
    name = metadata.get("dtype")
    if not isinstance(name, str) or name not in _DTYPES:
        raise RefusedError(f"{what} has dtype {name!r}; expected one of {', '.join(_DTYPES)}.")
    return _DTYPES[name]

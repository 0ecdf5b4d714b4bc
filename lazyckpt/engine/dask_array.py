"""A node as a Dask array."""

import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyckpt.errors import import_extra
from lazyckpt.graph.chunking import Chunker
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node, Precomputed
from lazyckpt.graph.regions import Shape
from lazyckpt.storage.sizes import MIB

_BLOCK_BYTES = 64 * MIB
_TWO_PASS_BLOCK_BYTES = 512 * MIB  # Each worker repeats the first pass, so blocks should be few.


class _Sliceable:
    """The array-like that `dask.array.from_array` takes. Dask fuses a user's slice into its reads from one."""

    def __init__(self, node: Node, read: Callable[[Any], HostArray]) -> None:
        self.shape = node.shape
        self.ndim = len(node.shape)
        self.dtype = node.dtype.numpy
        self._read = read

    def __getitem__(self, index: Any) -> HostArray:
        items = index if isinstance(index, tuple) else (index,)
        for axis, item in enumerate(items):
            if isinstance(item, list | np.ndarray):  # Dask fuses a list only with slices. `fancy=False` fuses nothing.
                first = int(np.min(item))
                box = (*items[:axis], slice(first, int(np.max(item)) + 1), *items[axis + 1 :])
                return self._read(box).take(np.subtract(item, first), axis)
        return self._read(index)


def as_dask_array(node: Node, read: Callable[[Any], HostArray]) -> Any:
    """A lazy `dask.array.Array` of `node`. `read` computes the part at a basic index, and can be pickled."""
    array = import_extra("dask.array", "dask", "to_dask")
    dtype = node.dtype.numpy
    if not node.nbytes:
        return array.empty(node.shape, dtype=dtype, chunks=-1)
    meta = np.empty((0,) * len(node.shape), dtype)
    name = f"lazyckpt-{uuid.uuid4().hex}"
    return array.from_array(_Sliceable(node, read), _block_shape(node), name, meta=meta)


def _block_shape(node: Node) -> Shape:
    size = _BLOCK_BYTES
    if any(isinstance(link, Precomputed) for link in chain(node)):
        size = _TWO_PASS_BLOCK_BYTES
    return Chunker(size, size).tiling(node).tile

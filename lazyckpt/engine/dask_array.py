"""A node as a Dask array."""

import uuid
from functools import partial
from typing import Any

import numpy as np

from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import import_extra
from lazyckpt.graph.chunking import Chunker
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node, Precomputed
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import sliced
from lazyckpt.hazards import Risk
from lazyckpt.storage.sizes import MIB

_BLOCK_BYTES = 64 * MIB
_TWO_PASS_BLOCK_BYTES = 512 * MIB  # Each worker repeats the first pass, so blocks should be few.


def as_dask_array(node: Node, allowed: frozenset[Risk]) -> Any:
    """A lazy `dask.array.Array`, each block of which is a slice of `node`."""
    array = import_extra("dask.array", "dask", "to_dask")
    dtype = node.dtype.numpy
    if not node.nbytes:
        return array.empty(node.shape, dtype=dtype, chunks=-1)

    blocks_by_axis = [_cut(extent, step) for extent, step in zip(node.shape, _block_shape(node), strict=True)]
    name = f"lazyckpt-{uuid.uuid4().hex}"
    graph = {}
    for index in np.ndindex(*map(len, blocks_by_axis)):
        ranges = [blocks[position] for blocks, position in zip(blocks_by_axis, index, strict=True)]
        graph[name, *index] = (partial(_compute_block, sliced(node, ranges), allowed),)
    sizes = tuple(tuple(map(len, blocks)) for blocks in blocks_by_axis)
    return array.Array(graph, name, sizes, meta=np.empty((0,) * len(node.shape), dtype))


def _block_shape(node: Node) -> Shape:
    size = _BLOCK_BYTES
    if any(isinstance(link, Precomputed) for link in chain(node)):
        size = _TWO_PASS_BLOCK_BYTES
    return Chunker(size, size).tiling(node).tile


def _cut(extent: int, step: int) -> list[range]:
    return [range(start, min(start + step, extent)) for start in range(0, extent, step)]


def _compute_block(node: Node, allowed: frozenset[Risk]) -> HostArray:
    return materialize(node, allowed).view(node.dtype.numpy)

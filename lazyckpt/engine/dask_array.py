"""A node as a Dask array."""

import itertools
import uuid
from functools import partial
from typing import Any

import numpy as np

from lazyckpt.engine.chunking import Chunker
from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import import_extra
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node, Precomputed
from lazyckpt.graph.views import sliced
from lazyckpt.storage.sizes import MIB

_BLOCK_BYTES, _TWO_PASS_BLOCK_BYTES = 64 * MIB, 512 * MIB


def as_dask_array(node: Node) -> Any:
    array = import_extra("dask.array", "dask", "to_dask")
    dtype = node.dtype.numpy
    if not node.nbytes:
        return array.empty(node.shape, dtype=dtype, chunks=-1)
    # Each block repeats the pass of a statistic, so there should be few.
    size = _TWO_PASS_BLOCK_BYTES if any(isinstance(link, Precomputed) for link in chain(node)) else _BLOCK_BYTES
    axes = [
        [range(start, min(start + step, extent)) for start in range(0, extent, step)]
        for extent, step in zip(node.shape, Chunker(size, size).tiling(node).tile, strict=True)
    ]
    name = f"lazyckpt-{uuid.uuid4().hex}"
    graph = {
        (name, *index): (partial(_block, sliced(node, [axis[at] for axis, at in zip(axes, index, strict=True)])),)
        for index in itertools.product(*(range(len(axis)) for axis in axes))
    }
    chunks = tuple(tuple(map(len, axis)) for axis in axes)
    return array.Array(graph, name, chunks, meta=np.empty((0,) * len(node.shape), dtype))


def _block(node: Node) -> HostArray:
    return materialize(node).view(node.dtype.numpy)

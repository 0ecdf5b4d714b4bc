"""Reads the few bytes that some conventions keep in tensors to describe a weight, such as its shape."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import whole
from lazyckpt.graph.stored import Stored
from lazyckpt.storage.remote.downloads import download_pool
from lazyckpt.storage.sizes import KIB

_LARGEST = 4 * KIB
_LARGEST_GAP = KIB
_LONGEST_READ = 256 * KIB


def read_descriptors(nodes: Mapping[str, Node]) -> dict[str, bytes]:
    """Reads the bytes of small tensors. Neighbours in a file are read together, since a remote read is slow."""
    stored = {name: _checked(name, node) for name, node in nodes.items()}
    runs = list(_neighbours([node for node in stored.values() if node.strides is None]))
    if any(run[0].source.remote for run in runs):
        with download_pool() as pool:
            results = list(pool.map(_read_run, runs))
    else:
        results = list(map(_read_run, runs))
    found = {node: data for result in results for node, data in result.items()}
    return {name: found[node] if node in found else _read_strided(node) for name, node in stored.items()}


def _checked(name: str, node: Node) -> Stored:
    if node.nbytes > _LARGEST:
        raise RefusedError(f"{name}: expected a few bytes that describe a weight, found {node.nbytes}.")
    if not isinstance(node, Stored):
        raise RefusedError(f"{name} describes a weight, so it cannot be computed. Save the checkpoint, and open that.")
    return node


def _end(node: Stored) -> int:
    return node.offset + node.nbytes


def _neighbours(nodes: Sequence[Stored]) -> Iterator[list[Stored]]:
    run: list[Stored] = []
    for node in sorted(nodes, key=lambda node: (id(node.source), node.offset)):
        if run and not _continues(run, node):
            yield run
            run = []
        run.append(node)
    if run:
        yield run


def _continues(run: Sequence[Stored], node: Stored) -> bool:
    return (
        node.source is run[0].source
        and node.offset <= _end(run[-1]) + _LARGEST_GAP
        and node.offset <= run[0].offset + _LONGEST_READ
    )


def _read_run(run: Sequence[Stored]) -> dict[Stored, bytes]:
    start = run[0].offset
    data = run[0].source.read(start, max(map(_end, run)) - start)
    return {node: data[node.offset - start : _end(node) - start] for node in run}


def _read_strided(node: Stored) -> bytes:
    values = np.empty(node.shape, node.dtype.carrier)
    node.read_into(whole(node.shape), values)
    return values.tobytes()

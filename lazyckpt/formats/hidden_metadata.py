"""Reads the few bytes that some formats hide in tensors, such as a weight's shape."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Component
from lazyckpt.storage.sizes import KIB
from lazyckpt.storage.source import ByteSource

_Range = tuple[int, int]
_LARGEST, _GAP, _LONGEST_READ = 4 * KIB, KIB, 256 * KIB
_PARALLEL_REQUESTS = 16

# Every transform looks for quantized weights anew, and a remote read is slow.
_fetched: weakref.WeakKeyDictionary[ByteSource, dict[_Range, bytes]] = weakref.WeakKeyDictionary()


def read_metadata(component: Component, names: Iterable[str]) -> dict[str, bytes]:
    nodes = {name: component.tensors[name] for name in names}
    for name, node in nodes.items():
        if node.nbytes > _LARGEST:
            raise RefusedError(f"{name}: expected a few bytes that describe a weight, found {node.nbytes}.")
    plain = {name: node for name, node in nodes.items() if isinstance(node, Stored) and node.strides is None}
    _fetch([node for node in plain.values() if _range(node) not in _fetched.setdefault(node.source, {})])
    return {
        name: _fetched[plain[name].source][_range(plain[name])] if name in plain else _computed(node)
        for name, node in nodes.items()
    }


def _computed(node: Node) -> bytes:
    return materialize(node).tobytes()


def _range(node: Stored) -> _Range:
    return node.offset, node.offset + node.nbytes


def _fetch(nodes: Sequence[Stored]) -> None:
    if not any(node.source.remote for node in nodes):
        for run in _neighbours(nodes):
            _fetch_run(run)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
        list(pool.map(_fetch_run, _neighbours(nodes)))


def _neighbours(nodes: Sequence[Stored]) -> Iterator[list[Stored]]:
    run: list[Stored] = []
    for node in sorted(nodes, key=lambda node: (id(node.source), node.offset)):
        if run and (
            node.source is not run[0].source
            or node.offset > _range(run[-1])[1] + _GAP
            or node.offset > run[0].offset + _LONGEST_READ
        ):
            yield run
            run = []
        run.append(node)
    if run:
        yield run


def _fetch_run(run: Sequence[Stored]) -> None:
    source, first, ranges = run[0].source, run[0].offset, [_range(node) for node in run]
    data = source.read(first, max(stop for _, stop in ranges) - first)
    _fetched[source].update({(start, stop): data[start - first : stop - first] for start, stop in ranges})

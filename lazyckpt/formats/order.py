"""The order in which tensors are stored."""

import functools
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import TypeAlias

from lazyckpt.formats.conventions import PART_ENDINGS
from lazyckpt.graph.node import Node
from lazyckpt.model import Component

SizedTensor: TypeAlias = tuple[int, str, Node]
"""A tensor's bytes, name and node."""

_PART_ENDING = re.compile(f"({'|'.join(map(re.escape, PART_ENDINGS))})$")
_SIZE = itemgetter(0)


def in_file_order(component: Component) -> Iterator[list[SizedTensor]]:
    """The tensors, grouped so that a weight and its scales stay together.

    Groups are in natural order, and the largest tensor of each is first. It goes by names alone,
    so that it also serves for weights that cannot be decoded.
    """
    tensors = component.tensors
    groups = _names_by_module(tensors)
    for key in sorted(groups):
        names = groups.pop(key)
        names.sort()
        group = []
        for name in names:
            node = tensors[name]
            group.append((node.nbytes, name, node))
        group.sort(key=_SIZE, reverse=True)  # Equal sizes stay in the order of their names.
        yield group


def _names_by_module(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups tensor names by their module, under keys that sort in natural order (layer 2 before layer 10)."""
    groups: dict[str, list[str]] = {}
    previous = None
    for name in names:
        module, found, rest = name.rpartition(".weight")
        if not found or rest[:1] not in ("", ".", "_"):
            module = _PART_ENDING.sub("", name)
        if module != previous:  # A weight's parts mostly come together, and then share one key.
            group = groups.setdefault(_natural_key(module), [])
            previous = module
        group.append(name)
    return groups


def _natural_key(module: str) -> str:
    parent, dot, leaf = module.rpartition(".")
    return _padded(parent) + dot + _padded(leaf)


@functools.lru_cache(maxsize=64)  # Neighbours share their parent, and all layers share their leaves.
def _padded(path: str) -> str:
    return ".".join([part.zfill(8) if part.isdigit() else part for part in path.split(".")])

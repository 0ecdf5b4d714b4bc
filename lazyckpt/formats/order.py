"""The order in which tensors are stored."""

import functools
import itertools
import re
from collections.abc import Iterable

from lazyckpt.formats.conventions import PART_ENDINGS
from lazyckpt.model import Component

_PART_ENDING = re.compile(f"({'|'.join(map(re.escape, PART_ENDINGS))})$")


def in_file_order(component: Component) -> Iterable[list[str]]:
    """Names in natural order, grouped so that a weight and its scales stay together, largest first.

    It goes by names alone, so that it also serves for weights that cannot be decoded.
    """
    tensors = component.tensors
    keys = {name: _natural_key(_module_of_part(name)) for name in tensors}
    for _, group in itertools.groupby(sorted(keys, key=keys.__getitem__), key=keys.__getitem__):
        yield sorted(group, key=lambda name: (-tensors[name].nbytes, name))


def _module_of_part(name: str) -> str:
    module, found, rest = name.rpartition(".weight")
    if found and rest[:1] in ("", ".", "_"):
        return module
    return _PART_ENDING.sub("", name)


@functools.lru_cache(maxsize=8)  # A weight's parts come together, and then share one key.
def _natural_key(module: str) -> str:
    return ".".join([part.zfill(8) if part.isdigit() else part for part in module.split(".")])

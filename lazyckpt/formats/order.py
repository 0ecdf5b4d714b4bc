"""The order in which tensors are stored."""

import functools
import itertools
import re
from collections.abc import Iterable

from lazyckpt.model import Component

# Besides `.weight...`, what follows a module's name in the tensors that together make one quantized weight.
_PART_SUFFIX = re.compile(r"(\.(qweight|qzeros|scales?|blocks|g_idx|SCB)|_blocks|_scales?(_inv)?)$")


def in_file_order(component: Component) -> Iterable[list[str]]:
    """Names in natural order, grouped so that a weight and its scales stay together, largest first."""

    tensors = component.tensors
    keys = {name: _weight_key(name) for name in tensors}
    for _, group in itertools.groupby(sorted(keys, key=keys.__getitem__), key=keys.__getitem__):
        yield sorted(group, key=lambda name: (-tensors[name].nbytes, name))


def _weight_key(name: str) -> str:
    module, found, rest = name.rpartition(".weight")
    if not found or rest[:1] not in ("", ".", "_"):
        module = _PART_SUFFIX.sub("", name)
    return _natural_key(module)


@functools.lru_cache(maxsize=8)  # A weight's parts come together, and then share one key.
def _natural_key(module: str) -> str:
    return ".".join([part.zfill(8) if part.isdigit() else part for part in module.split(".")])

"""`map`: a user's torch function, applied to whole rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazyckpt.errors import RefusedError, import_extra, some
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Region, Shape, extents, tiles, whole, within
from lazyckpt.graph.torch_bridge import as_torch
from lazyckpt.graph.views import Unary
from lazyckpt.model import ROOT, Dense, Model, Step, key_of
from lazyckpt.transforms.patterns import Patterns, as_list, match

_ELEMENTS_PER_CALL = 1 << 18
_TEMPORARY_BYTES = 32  # For each element: the function's own intermediates, eight of them in float32.


class _Mapped(Unary):
    """The function always sees the same pieces, so that its result cannot depend on the memory cap."""

    __slots__ = ("function", "key")
    host_only = uses_torch = True

    def __init__(self, source: Node, function: Callable[[Any], Any], key: str) -> None:
        super().__init__(source)
        self.function = function
        self.key = key

    @property
    def grain(self) -> Shape:
        if len(self.shape) < 2:
            return self.shape
        rows = 1 << max(1, _ELEMENTS_PER_CALL // self.shape[-1]).bit_length() - 1
        return *[1] * (len(self.shape) - 2), rows, self.shape[-1]

    def scratch(self, region: Region) -> int:
        return super().scratch(region) + math.prod(map(min, self.grain, self.shape)) * _TEMPORARY_BYTES

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        import torch

        out = device.empty(extents(region), self.dtype)
        device.copy(out, arrays[0])
        rows = as_torch(out, self.dtype)
        for piece in tiles(out.shape, self.grain):
            given = rows[within(piece, whole(out.shape))]
            try:
                with torch.no_grad():
                    result = self.function(given.clone())
            except Exception as error:
                raise RefusedError(f"The function given to map failed on {self.key}: {error!r}") from error
            if not isinstance(result, torch.Tensor) or result.shape != given.shape:
                found = list(result.shape) if isinstance(result, torch.Tensor) else type(result).__name__
                raise RefusedError(
                    f"map on {self.key}: expected a tensor of shape {list(given.shape)} back, found {found}."
                )
            given.copy_(result.detach())
        return out


def map_rows(model: Model, function: Callable[[Any], Any], include: Patterns) -> Model:
    if not callable(function):
        raise RefusedError(f"map: expected a function, found {function!r}.")
    import_extra("torch", "torch", "map")
    include = as_list(include, "include")
    if include is None:
        chosen = {ROOT: {name for name, node in model.root.tensors.items() if node.dtype in DENSE_FLOATS}}
    else:
        chosen = match(include, {folder: part.tensors for folder, part in model.components.items()}, "include")

    components = {}
    actions = {}
    for folder, names in chosen.items():
        if not names:
            continue
        component = model.components[folder]
        if encoded := names.difference(component.dense):
            raise RefusedError(
                f"map would alter the quantized {some(sorted(encoded))}. Dequantize first, or narrow include."
            )
        mapped = []
        for name, weight in component.dense.items():
            if name in names and weight.node.nbytes:
                mapped.append(Dense(name, _Mapped(weight.node, function, key_of(folder, name))))
                actions[key_of(folder, name)] = "mapped"
        components[folder] = component.replacing(mapped)
    options = {"function": getattr(function, "__name__", type(function).__name__), "include": include}
    return model.after(Step("map", options, actions, repeatable=False), components)

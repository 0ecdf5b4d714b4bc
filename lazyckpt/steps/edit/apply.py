"""`apply`: a user's torch function, applied to whole tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lazyckpt.errors import RefusedError, import_extra, some
from lazyckpt.graph.dtypes import FLOAT32, DType, find_dtype
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.peek import peek
from lazyckpt.graph.regions import Shape, whole
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic
from lazyckpt.graph.torch_bridge import as_torch, from_torch
from lazyckpt.model import Dense, Model, Step, key_of
from lazyckpt.steps.patterns import Patterns, as_list, match, names_of
from lazyckpt.steps.token_rows import with_tokens_followed

Function: TypeAlias = Callable[[str, Any], Any]

_TEMPORARIES = 2  # The float32 copies that the function may hold, besides its argument and its result.


class _Applied(LargeStatistic):
    """The result of the user's `apply` function on one whole tensor, computed once and then read in chunks."""

    __slots__ = ("function", "key", "source")
    host_only = uses_torch = True

    def __init__(self, source: Node, function: Function, key: str) -> None:
        self.source = source
        self.function = function
        self.key = key
        self.name = f"the result of apply on {key}"
        self.shape, self.dtype = _foreseen(source, function, key)

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.source,)

    @property
    def working_bytes(self) -> int:
        elements = max(math.prod(self.shape), math.prod(self.source.shape))
        return self.source.nbytes + self.nbytes + _TEMPORARIES * elements * FLOAT32.itemsize

    def reduce_into(self, partials: Sequence[ScratchArray], out: ScratchArray) -> None:
        given = as_torch(partials[0].read(whole(self.source.shape)), self.source.dtype)
        result = _call(self.function, self.key, given)
        shape, dtype = _described(result, self.key)
        if (shape, dtype) != (self.shape, self.dtype):
            raise RefusedError(
                f"apply on {self.key}: the function gave {self.dtype}{list(self.shape)} when the job was planned, "
                f"and now {dtype}{list(shape)}. It must give the same each time."
            )
        out.write(whole(shape), from_torch(result, dtype))


def _call(function: Function, key: str, tensor: Any) -> Any:
    import torch

    try:
        with torch.no_grad():
            return function(key, tensor)
    except Exception as error:
        raise RefusedError(f"The function given to apply failed on {key}: {error!r}") from error


def _described(result: Any, key: str) -> tuple[Shape, DType]:
    import torch

    if not isinstance(result, torch.Tensor):
        raise RefusedError(f"apply on {key}: expected a tensor back, found {type(result).__name__}.")
    dtype = find_dtype(result.dtype)
    if dtype is None or result.layout != torch.strided:
        raise RefusedError(f"apply on {key}: safetensors cannot hold a {result.layout} tensor of {result.dtype}.")
    return tuple(result.shape), dtype


def _foreseen(source: Node, function: Function, key: str) -> tuple[Shape, DType]:
    """The shape and dtype that an `apply` function returns, tried on a meta tensor, or else on real values."""
    import torch

    try:
        result = _call(function, key, torch.empty(source.shape, dtype=getattr(torch, source.dtype.name), device="meta"))
    except RefusedError:
        result = _call(function, key, as_torch(peek(source), source.dtype))
    return _described(result, key)


def apply(model: Model, function: Function, include: Patterns) -> Model:
    if not callable(function):
        raise RefusedError(f"apply: expected a function of a name and a tensor, found {function!r:.200}.")
    import_extra("torch", "torch", "apply")
    patterns = as_list(include, "include")
    if not patterns:
        raise RefusedError("apply needs include, the patterns of the tensors to change.")
    chosen = match(patterns, {folder: names_of(part) for folder, part in model.components.items()}, "include")

    components = {}
    actions = {}
    notes = []
    for folder, names in chosen.items():
        component = model.components[folder]
        if encoded := names.difference(component.dense):
            raise RefusedError(
                f"apply would alter the quantized {some(sorted(encoded))}. Dequantize first, or narrow include."
            )
        changed = []
        for name, weight in component.dense.items():
            if name in names:
                changed.append(Dense(name, _Applied(weight.node, function, key_of(folder, name))))
                actions[key_of(folder, name)] = "changed by a function"
        components[folder], remarks = with_tokens_followed(component, component.replacing(changed), names)
        notes += remarks
    options = {"function": getattr(function, "__name__", type(function).__name__), "include": patterns}
    return model.after(Step("apply", options, actions, notes=tuple(notes), repeatable=False), components)

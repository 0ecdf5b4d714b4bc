"""A user's torch function, applied to a few rows at a time by `map`, or to whole tensors by `apply`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lazyckpt.errors import RefusedError, import_extra, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import BYTE_FLOATS, DENSE_FLOATS, FLOAT32, DType, find_dtype
from lazyckpt.graph.node import Node, Producer
from lazyckpt.graph.peek import peek
from lazyckpt.graph.regions import Region, Shape, extents, tiles, whole, within
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic
from lazyckpt.graph.torch_bridge import as_torch, from_torch
from lazyckpt.graph.views import Unary
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Dense, Model, Step, key_of
from lazyckpt.steps.channel_scaling import refuse_scaled
from lazyckpt.steps.patterns import Patterns, as_list, match, names_of
from lazyckpt.steps.token_rows import with_tokens_followed

_ELEMENTS_PER_CALL = 1 << 18
# For each element: the function's own intermediates, eight of them in float32, and our copy of the first piece.
_TEMPORARY_BYTES = 40
_SUMMING_NOISE = 1e-5  # Of the largest value.
Function: TypeAlias = Callable[[str, Any], Any]

_TEMPORARIES = 2  # The float32 copies that the function may hold, besides its argument and its result.


class _Mapped(Unary):
    """A lazy tensor with the user's `map` function applied to it, a fixed number of rows at a time."""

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
        out = device.empty(extents(region), self.dtype)
        device.copy(out, arrays[0])
        rows = as_torch(out, self.dtype)
        is_first_piece = not any(start for start, _ in region)
        for piece in tiles(out.shape, self.grain):
            given = rows[within(piece, whole(out.shape))]
            original = given.clone() if is_first_piece else None
            result = self._apply(given)
            given.copy_(result)
            if result.dtype != given.dtype and _overflowed(result, given):
                device.flag(self._overflow())[0] = 1
            if original is not None and self._depends_on_piece(original, given):
                device.flag(self._hazard())[0] = 1
            is_first_piece = False
        return out

    def _apply(self, given: Any) -> Any:
        import torch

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
        return result.detach()

    @property
    def _is_cut(self) -> bool:
        return any(step < extent for step, extent in zip(self.grain, self.shape, strict=True))

    def _depends_on_piece(self, piece: Any, result: Any) -> bool:
        """Whether the user's function gives other values for the same rows when they are cut into other pieces."""
        import torch

        if piece.ndim < 2 or piece.shape[-2] < 2:
            return False
        if self._is_cut and self._reaches_beyond(piece):
            return True
        halves = piece.chunk(2, dim=-2)
        expected = result.chunk(2, dim=-2)
        try:
            agrees = all(_is_close(self._apply(half), rows) for half, rows in zip(halves, expected, strict=True))
            if agrees and piece.ndim > 2:  # The first axis is cut too, to one matrix for each piece.
                count = halves[1].shape[-2]
                stacked, rows = (torch.cat([half[..., :count, :] for half in both]) for both in (halves, expected))
                agrees = _is_close(self._apply(stacked), rows)
        except RefusedError:
            # It may be made for this very shape. That is right for a tensor that it sees whole.
            return self._is_cut
        # A function that draws random numbers differs from itself, too.
        return not agrees and _is_close(self._apply(piece), result)

    def _reaches_beyond(self, piece: Any) -> bool:
        """Whether the user's `map` function indexes rows beyond the chunk that it gets, as in `x[32000:] = 0`."""
        import torch

        bounds: list[int] = []

        class Watcher(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if call in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and args[0].shape == piece.shape:
                    rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
                    if isinstance(rows, slice):
                        bounds.extend(abs(int(bound)) for bound in (rows.start, rows.stop) if bound is not None)
                return call(*args, **(kwargs or {}))

        with Watcher():
            self._apply(piece)
        return any(len(piece) < bound < self.shape[0] for bound in bounds)

    def _overflow(self) -> Hazard:
        cause = f"map: {_name_of(self.function)} gives {self.key} values too large for {self.dtype}."
        return Hazard(Risk.OVERFLOW, cause, "Cast to a dtype with a wider range first.")

    def _hazard(self) -> Hazard:
        """The objection to a `map` function whose result depends on how a tensor is cut into chunks of rows."""
        return Hazard(
            Risk.MAP_PIECES,
            f"map: the result of {_name_of(self.function)} depends on which rows it gets together, "
            "and map gives it a large tensor a few rows at a time.",
            "Use apply for a function of whole tensors.",
        )


def _overflowed(result: Any, stored: Any) -> bool:
    """Whether a finite value that the `map` function returned overflowed on being cast to the tensor's dtype."""
    is_lost = ~stored.float().isfinite()
    return bool(is_lost.any() and (is_lost & result.double().isfinite().to(is_lost.device)).any())


def _is_close(found: Any, expected: Any) -> bool:
    """Whether two torch tensors are equal up to rounding, such as that of summing in another order."""
    import torch

    found = found.to(expected.dtype)
    if not expected.is_floating_point():
        return bool(torch.equal(found, expected))
    last_digit = torch.finfo(expected.dtype).eps
    found = found.float()
    expected = expected.float()
    noise = _SUMMING_NOISE * expected.nan_to_num(0, 0, 0).abs().max().item()
    return bool(torch.allclose(found, expected, rtol=last_digit, atol=noise, equal_nan=True))


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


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
        refuse_scaled(component, names, "map would alter")
        if any(component.dense[name].dtype in BYTE_FLOATS for name in names):
            unscaled_fp8(component)  # Refuses codes that would pass for values.
        mapped = []
        for name, weight in component.dense.items():
            if name in names and weight.node.nbytes:
                mapped.append(Dense(name, _Mapped(weight.node, function, key_of(folder, name))))
                actions[key_of(folder, name)] = "mapped"
        components[folder] = component.replacing(mapped)
    options = {"function": _name_of(function), "include": include}
    return model.after(Step("map", options, actions, repeatable=False), components)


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
        refuse_scaled(component, names, "apply would alter")
        changed = []
        for name, weight in component.dense.items():
            if name in names:
                changed.append(Dense(name, _Applied(weight.node, function, key_of(folder, name))))
                actions[key_of(folder, name)] = "changed by a function"
        components[folder], remarks = with_tokens_followed(component, component.replacing(changed), names)
        notes += remarks
    options = {"function": _name_of(function), "include": patterns}
    return model.after(Step("apply", options, actions, notes=tuple(notes), repeatable=False), components)

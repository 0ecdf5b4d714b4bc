"""Pairs the weights of two models, so that their values can be compared."""

import contextlib
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError
from lazyckpt.formats.companions import quantization_leftovers, unscaled_fp8
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import (
    BFLOAT16,
    BYTE_FLOATS,
    COMPLEX64,
    DENSE_FLOATS,
    E8M0,
    FLOAT32,
    FLOAT64,
    INT64,
    KERNEL_FLOATS,
    UINT64,
    DType,
)
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import reinterpret, reshape, transpose
from lazyckpt.model import Component, Dense, Model, Weight, key_of
from lazyckpt.model.rescaling import Rescaling

_ROUNDED = (*DENSE_FLOATS, *BYTE_FLOATS, COMPLEX64)
_NARROWEST_ROW = 8
_WIDEST_ROW = 1 << 17
_STRETCH = 4096
_Item = TypeVar("_Item")


class Pair(NamedTuple):
    """A weight and its counterpart in a reference model, both decoded and flattened, to be compared."""

    ours: Node
    theirs: Node
    whole_numbers: bool
    shape: Shape
    """As the weights have it."""
    transposed: bool
    """Whether the last two axes were swapped before flattening, so that what shares a scale is adjacent."""
    width: int
    """How many elements are judged together: a row, if the tensor has rows of a handy length."""
    code_bits: float
    """The bits of each code on the narrower quantized side; infinite if both are dense."""

    @property
    def size(self) -> int:
        return self.ours.shape[0]

    @property
    def may_share_scales_by_column(self) -> bool:
        """Whether both are unquantized `[in, out]` weights, so past quantizing may have scaled rows or columns."""
        return self.transposed and self.code_bits == math.inf

    def place(self, row: int, column: int | None = None) -> str:
        """Formats a position in two compared, flattened weights as an index such as `[3, :]`, for messages."""
        shape = _swap_last_two(self.shape) if self.transposed else self.shape
        index = [str(position) for position in np.unravel_index(row * self.width + (column or 0), shape)]
        if column is None and shape[-1:] != (self.width,):
            return f"the stretch from {self.place(row, 0)}"
        if column is None:
            index[-1] = ":"
        return f"[{', '.join(_swap_last_two(tuple(index)) if self.transposed else index)}]"


class Unpaired(NamedTuple):
    """A weight that cannot be compared, with its shape or type on each side. None for a side that lacks it."""

    ours: str | None
    theirs: str | None
    reason: str


class _Side(NamedTuple):
    weight: Weight
    dtype: DType
    """A dense weight's own, or what its model decodes a quantized one to."""
    inputs_first: bool = False
    rescale: Callable[[Node], Node] | None = None
    """Gives the decoded weight the other side's scaling of channels."""


def pair_up(model: Model, reference: Model, *, as_rounded: bool = False) -> tuple[dict[str, Pair], dict[str, Unpaired]]:
    """Pairs two models' weights by key. Also returns what is wrong with each weight that has no partner.

    With `as_rounded`, it pairs only the weights whose channels were scaled back after GPTQ, and scales both again.
    """
    ours = _sides(model)
    theirs = _sides(reference)
    _to_transformers_layout(model, ours, reference, theirs)
    _to_transformers_layout(reference, theirs, model, ours)
    _split_stacks(model, ours, theirs)
    _split_stacks(reference, theirs, ours)
    _forget_leftovers(model, ours, reference)
    _forget_leftovers(reference, theirs, model)
    missing = (key for key in theirs if key not in ours)
    unpaired = {key: Unpaired(None, _shape(theirs[key]), "missing; only the reference has it") for key in missing}
    _in_one_scaling(model, ours, reference, theirs)
    if as_rounded:
        ours, theirs = _scaled_again(model, ours, reference, theirs)
    pairs = {}
    for key, mine in ours.items():
        other = theirs.get(key)
        if other is None:
            unpaired[key] = Unpaired(_shape(mine), None, "extra; the reference lacks it")
        elif mine.weight.shape != other.weight.shape:
            shapes = _shape(mine), _shape(other)
            unpaired[key] = Unpaired(*shapes, f"has shape {shapes[0]}, and the reference {shapes[1]}")
        elif (mine.dtype is COMPLEX64) != (other.dtype is COMPLEX64):
            types = str(mine.dtype), str(other.dtype)
            unpaired[key] = Unpaired(*types, f"is {types[0]}, and the reference {types[1]}")
        else:
            pairs[key] = _pair(key, mine, other)
    return pairs, unpaired


def _shape(side: _Side) -> str:
    return str(list(side.weight.shape))


@runtime_checkable
class _PartialContainer(Protocol):
    """A file format that holds only part of a checkpoint, such as the language model of a multimodal one."""

    def excerpt_of(self, model: Model) -> tuple[Model, list[str]]: ...


def comparable_part(model: Model, other: Model) -> tuple[Model, list[str]]:
    """Before a comparison, drops what the other model's file format cannot hold, such as a vision tower, and warns."""
    if isinstance(other.container, _PartialContainer) and not isinstance(model.container, _PartialContainer):
        return other.container.excerpt_of(model)
    return model, []


def _sides(model: Model) -> dict[str, _Side]:
    sides: dict[str, _Side] = {}
    for folder, component in model.components.items():
        unscaled_fp8(component)  # Refuses codes that would pass for values.
        own_dtype = component.own_dtype()
        weights: dict[str, Weight] = {**component.dense, **component.quantized}
        for name, weight in weights.items():
            dtype = weight.dtype if isinstance(weight, Dense) else own_dtype
            sides[key_of(folder, name)] = _Side(weight, dtype, _has_inputs_first(component, weight))
    return sides


def _has_inputs_first(component: Component, weight: Weight) -> bool:
    role = component.role(weight)
    if role is Role.FUSED_EXPERTS:
        layout = component.expert_layout
        return component.architecture.stacks_inputs_first or bool(layout and layout.transposed)
    return role is Role.CONV1D


def _forget_leftovers(model: Model, sides: dict[str, _Side], other: Model) -> None:
    """Skips tensors that dequantizing drops, such as KV-cache scales, if the other model is not quantized."""
    for folder, component in model.components.items():
        counterpart = other.components.get(folder)
        if counterpart is None or counterpart.quantized:
            continue
        for name in quantization_leftovers(component):
            if name not in counterpart.tensors:
                del sides[key_of(folder, name)]


def _to_transformers_layout(model: Model, sides: dict[str, _Side], other: Model, others: dict[str, _Side]) -> None:
    """Before a comparison, converts weights that only one model has in an engine's layout to transformers'."""
    naming = model.root.naming
    if naming is None:
        return
    needs_all = other.root.naming is None or model.root.scaling or other.root.scaling
    alone = [name for name in model.root.weights if needs_all or name not in others]
    changes = naming.all_backward({name: sides[name].weight.decode(sides[name].dtype) for name in alone})
    for name in changes:
        del sides[name]
    for weights in changes.values():
        sides |= {name: _Side(Dense(name, node), node.dtype) for name, node in weights.items()}
    places = {naming.place_of(name) for name in sides if "head" in name}
    for head, embedding in other.root.ties.unstored_heads.items():
        if naming.place_of(head) in places and embedding in others:  # The engine needs a tied head stored.
            others[head] = others[embedding]
    # transformers reads some weights under several names.
    spelled = {naming.place_of(name): name for name in others if name not in sides}
    for name in [name for name in sides if name not in others]:
        if key := spelled.get(naming.place_of(name)):
            sides[key] = sides.pop(name)


def _split_stacks(model: Model, sides: dict[str, _Side], others: Mapping[str, _Side]) -> None:
    """Before a comparison, splits one model's fused experts if the other stores them one by one, or transposed."""
    for folder, component in model.components.items():
        for name, weight in component.dense.items():
            other = others.get(key_of(folder, name))
            if other is not None and not _is_transpose(other.weight, weight):
                continue
            stack = component.expert_stack(name)
            if stack is None or (other is None and key_of(folder, next(iter(stack.matrices))) not in others):
                continue
            del sides[key_of(folder, name)]
            for matrix_name, matrix in stack.matrices.items():
                sides[key_of(folder, matrix_name)] = _Side(Dense(matrix_name, matrix), weight.dtype)


def _in_one_scaling(model: Model, ours: dict[str, _Side], reference: Model, theirs: dict[str, _Side]) -> None:
    """Has one model take on the other's scaling of channels, under which the errors of quantizing are even."""
    for folder in model.components.keys() & reference.components.keys():
        new, old, sides = model.components[folder].scaling, reference.components[folder].scaling, theirs
        if new is None:
            new, old, sides = old, None, ours
        if new is None:
            continue
        start = key_of(folder, "")
        weights = {key: side.weight for key, side in sides.items() if key.startswith(start)}
        rescaling = Rescaling(old, new, weights)
        others = ours if sides is theirs else theirs
        for key, weight in weights.items():
            name = key.removeprefix(start)
            if rescaling.changes(name) and key in others and others[key].weight.shape == weight.shape:
                sides[key] = sides[key]._replace(rescale=partial(rescaling.weight, name))


def _scaled_again(
    model: Model, ours: Mapping[str, _Side], reference: Model, theirs: Mapping[str, _Side]
) -> tuple[dict[str, _Side], dict[str, _Side]]:
    """Both models' weights under the scaling that one of them was rounded in, without those that it did not scale."""
    rounded, sides = (model, ours) if model.root.undone_scaling else (reference, theirs)
    weights = {key: side.weight for key, side in sides.items() if key in rounded.root.weights}
    rescaling = Rescaling(None, rounded.root.undone_scaling, weights)
    found: tuple[dict[str, _Side], dict[str, _Side]] = {}, {}
    for key in filter(rescaling.changes, ours.keys() & theirs.keys() & weights.keys()):
        # Later steps do not keep this record true, so it may no longer fit.
        with contextlib.suppress(RefusedError):
            nodes = _decoded(ours[key], theirs[key]), _decoded(theirs[key], ours[key])
            # Rounding makes the weights that had one level equal again, which tells how coarse they are.
            both = [Dense(key, cast(rescaling.weight(key, node), BFLOAT16, key)) for node in nodes]
            found[0][key], found[1][key] = (_Side(weight, BFLOAT16) for weight in both)
    return found


def _is_transpose(weight: Weight, of: Dense) -> bool:
    """Whether two dense 3-D weights have the same shape but for their last two axes being swapped."""
    if weight.shape == of.shape or len(of.shape) != 3 or not isinstance(weight, Dense):
        return False
    count, rows, columns = of.shape
    return weight.shape == (count, columns, rows)


def _pair(key: str, mine: _Side, other: _Side) -> Pair:
    whole_numbers = mine.dtype not in _ROUNDED and other.dtype not in _ROUNDED
    nodes = [_decoded(mine, other), _decoded(other, mine)]
    code_bits = min(_code_bits(mine.weight), _code_bits(other.weight))
    transposed = mine.inputs_first or other.inputs_first
    if transposed:
        nodes = [transpose(node) for node in nodes]
    shape = mine.weight.shape
    if mine.dtype is COMPLEX64:
        nodes = [reinterpret(reshape(node, (*shape, 1)), FLOAT32) for node in nodes]
        shape = nodes[0].shape
    width = _width(nodes[0].shape)
    nodes = [reshape(node, (math.prod(shape),)) for node in nodes]
    dtypes = {mine.dtype, other.dtype}
    if not (whole_numbers and dtypes & {INT64, UINT64} and E8M0 not in dtypes):
        nodes = [node if node.dtype in KERNEL_FLOATS else cast(node, FLOAT64, key) for node in nodes]
    return Pair(nodes[0], nodes[1], whole_numbers, shape, transposed, width, code_bits)


def _code_bits(weight: Weight) -> float:
    if isinstance(weight, Dense):
        return math.inf
    return 8 * weight.stored[0].nbytes / max(math.prod(weight.shape), 1)


def _decoded(side: _Side, other: _Side) -> Node:
    if side.rescale:
        return side.rescale(_decoded(side._replace(rescale=None), other))
    if isinstance(side.weight, Dense):
        return side.weight.node
    # To the other side's type, so that a weight and its own decoding compare as equal.
    follows_other = isinstance(other.weight, Dense) and other.dtype in DENSE_FLOATS
    return side.weight.decode(other.dtype if follows_other else side.dtype)


def _width(shape: Shape) -> int:
    """How many elements `verify` treats as one row: a real row, a convolution's output channel, or a fixed number."""
    for width in (math.prod(shape[-1:]), math.prod(shape[1:])):
        if _NARROWEST_ROW <= width <= _WIDEST_ROW:
            return width
    return _STRETCH


def _swap_last_two(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return *items[:-2], items[-1], items[-2]

"""Pairs the weights of two models, so that their values can be compared."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.architectures import experts
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BYTE_FLOATS, COMPLEX64, DENSE_FLOATS, FLOAT32, FLOAT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import reinterpret, reshape
from lazyckpt.model import Dense, Model, Quantized, Weight, key_of

_ROUNDED = (*DENSE_FLOATS, *BYTE_FLOATS, COMPLEX64)


class Pair(NamedTuple):
    """Two flat tensors of floats, of one length."""

    ours: Node
    theirs: Node
    whole_numbers: bool


class _Side(NamedTuple):
    weight: Weight
    dtype: DType
    """A dense weight's own, or what its model decodes a quantized one to."""


def pair_up(model: Model, reference: Model) -> tuple[dict[str, Pair], dict[str, str]]:
    """By key, the pairs, and what is wrong with each weight that has no partner."""
    ours = _sides(model)
    theirs = _sides(reference)
    _split_stacks(model, ours, theirs)
    _split_stacks(reference, theirs, ours)
    failures = {key: "missing; only the reference has it" for key in theirs if key not in ours}
    failures |= {key: "extra; the reference lacks it" for key in ours if key not in theirs}
    pairs = {}
    for key, mine in ours.items():
        other = theirs.get(key)
        if other is None:
            continue
        if mine.weight.shape != other.weight.shape:
            failures[key] = f"has shape {list(mine.weight.shape)}, and the reference {list(other.weight.shape)}"
        elif (mine.dtype is COMPLEX64) != (other.dtype is COMPLEX64):
            failures[key] = f"is {mine.dtype}, and the reference {other.dtype}"
        else:
            whole_numbers = mine.dtype not in _ROUNDED and other.dtype not in _ROUNDED
            pairs[key] = Pair(_flat(key, mine, other), _flat(key, other, mine), whole_numbers)
    return pairs, failures


def _sides(model: Model) -> dict[str, _Side]:
    sides: dict[str, _Side] = {}
    for folder, component in model.components.items():
        own_dtype = component.own_dtype()
        sides |= {key_of(folder, name): _Side(weight, weight.dtype) for name, weight in component.dense.items()}
        sides |= {key_of(folder, name): _Side(weight, own_dtype) for name, weight in component.quantized.items()}
    return sides


def _split_stacks(model: Model, sides: dict[str, _Side], others: Mapping[str, _Side]) -> None:
    """Fused experts are compared one by one where the other side stores them so, or in the other orientation."""
    for folder, component in model.components.items():
        for name, weight in component.dense.items():
            other = others.get(key_of(folder, name))
            if other is not None and not _is_transpose(other.weight, weight):
                continue
            stack = experts.split(name, weight.node, component.expert_layout, component.weights)
            if stack is None or (other is None and key_of(folder, next(iter(stack.matrices))) not in others):
                continue
            del sides[key_of(folder, name)]
            for matrix_name, matrix in stack.matrices.items():
                sides[key_of(folder, matrix_name)] = _Side(Dense(matrix_name, matrix), weight.dtype)


def _is_transpose(weight: Weight, of: Dense) -> bool:
    """Whether the two could be one dense stack, in its two orientations."""
    if weight.shape == of.shape or len(of.shape) != 3 or not isinstance(weight, Dense):
        return False
    count, rows, columns = of.shape
    return weight.shape == (count, columns, rows)


def _flat(key: str, side: _Side, other: _Side) -> Node:
    if isinstance(side.weight, Quantized):
        # To the other side's type, so that a weight and its own decoding compare as equal.
        follows_other = isinstance(other.weight, Dense) and other.dtype in DENSE_FLOATS
        node = side.weight.decode(other.dtype if follows_other else side.dtype)
    else:
        node = side.weight.node
    flat = reshape(node, (math.prod(node.shape),))
    if flat.dtype is COMPLEX64:
        return reinterpret(flat, FLOAT32)
    return flat if flat.dtype in KERNEL_FLOATS else cast(flat, FLOAT64, key)

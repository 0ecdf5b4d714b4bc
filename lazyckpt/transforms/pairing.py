"""Pairs the weights of two models."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from lazyckpt.formats import experts, find_quantized, stored_names
from lazyckpt.formats.base import Quantized
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BYTE_FLOATS, COMPLEX64, DENSE_FLOATS, FLOAT32, FLOAT64, KERNEL_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import reinterpret, reshape
from lazyckpt.model import Model, key_of
from lazyckpt.transforms.dequantize import own_dtype

_ROUNDED = (*DENSE_FLOATS, *BYTE_FLOATS, COMPLEX64)


class Pair(NamedTuple):
    ours: Node
    theirs: Node
    whole_numbers: bool


def pair_up(model: Model, reference: Model) -> tuple[dict[str, Pair], dict[str, str]]:
    ours, theirs = _logical_tensors(model), _logical_tensors(reference)
    _split_stacks(model, ours, theirs)
    _split_stacks(reference, theirs, ours)
    failures = {key: "missing; only the reference has it" for key in theirs if key not in ours}
    failures |= {key: "extra; the reference lacks it" for key in ours if key not in theirs}
    pairs = {}
    for key in (key for key in ours if key in theirs):
        (mine, my_dtype), (other, other_dtype) = ours[key], theirs[key]
        if mine.shape != other.shape:
            failures[key] = f"has shape {list(mine.shape)}, and the reference {list(other.shape)}"
        elif (my_dtype is COMPLEX64) != (other_dtype is COMPLEX64):
            failures[key] = f"is {my_dtype}, and the reference {other_dtype}"
        else:
            pairs[key] = Pair(
                _flat(key, mine, my_dtype, other),
                _flat(key, other, other_dtype, mine),
                {my_dtype, other_dtype}.isdisjoint(_ROUNDED),
            )
    return pairs, failures


def _logical_tensors(model: Model) -> dict[str, tuple[Node | Quantized, DType]]:
    tensors: dict[str, tuple[Node | Quantized, DType]] = {}
    for folder, component in model.components.items():
        quantized = find_quantized(component)
        parts, dtype = stored_names(quantized.values()), own_dtype(component, quantized)
        tensors |= {
            key_of(folder, name): (node, node.dtype) for name, node in component.tensors.items() if name not in parts
        }
        tensors |= {key_of(folder, name): (weight, dtype) for name, weight in quantized.items()}
    return tensors


def _split_stacks(
    model: Model, tensors: dict[str, tuple[Node | Quantized, DType]], others: Mapping[str, object]
) -> None:
    """Fused experts are compared one by one where the other side stores them so."""
    for folder, component in model.components.items():
        for name, node in component.tensors.items():
            key = key_of(folder, name)
            stack = experts.split(component, name, node) if key in tensors and key not in others else None
            if stack and key_of(folder, stack.matrices[0].name) in others:
                del tensors[key]
                tensors |= {key_of(folder, matrix.name): (matrix.node, node.dtype) for matrix in stack.matrices}


def _flat(key: str, tensor: Node | Quantized, dtype: DType, other: Node | Quantized) -> Node:
    if isinstance(tensor, Quantized):
        # To the other side's type, so that a weight and its own decoding compare as equal.
        tensor = tensor.decode(other.dtype if isinstance(other, Node) and other.dtype in DENSE_FLOATS else dtype)
    flat = reshape(tensor, (math.prod(tensor.shape),))
    if flat.dtype is COMPLEX64:
        return reinterpret(flat, FLOAT32)
    return flat if flat.dtype in KERNEL_FLOATS else cast(flat, FLOAT64, key)

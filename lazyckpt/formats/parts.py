"""Checks on the tensors that make up a stored weight."""

from collections.abc import Sequence

from lazyckpt.errors import RefusedError
from lazyckpt.formats.architectures import Architecture, Role
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Component


def require(component: Component, name: str, dtypes: Sequence[DType], *shapes: Shape) -> Node:
    """A part of a quantized weight, which must have one of `dtypes` and, if any are given, one of `shapes`."""
    node = component.tensors.get(name)
    if node is None:
        raise RefusedError(f"{name} is missing, and its weight cannot be decoded without it. Is a shard missing?")
    if node.dtype not in dtypes or (shapes and node.shape not in shapes):
        shape = f" of shape {list(shapes[0])}" if shapes else ""
        raise RefusedError(
            f"{name}: expected {' or '.join(map(str, dtypes))}{shape}, found {node.dtype} of shape {list(node.shape)}. "
            "It does not fit its weight or the quantization_config, or is of a variant that lazyckpt does not read."
        )
    return node


def require_matrix(component: Component, name: str, dtypes: Sequence[DType]) -> Node:
    node = require(component, name, dtypes)
    if len(node.shape) != 2 or 0 in node.shape:
        raise RefusedError(f"{name}: expected a matrix, found shape {list(node.shape)}, which lazyckpt does not read.")
    return node


def is_conv1d(architecture: Architecture, name: str, shape: Shape) -> bool:
    """Whether the dense weight is the transpose of the linear layer that was quantized in its place."""
    return architecture.role_by_shape(name, shape[::-1]) is Role.CONV1D

"""Merges one module's factors into one weight: linear, Conv1D, convolution or embedding."""

import math

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import concatenate, reshape, sliced
from lazyckpt.transforms.lora.adapter import Entry, Factors
from lazyckpt.transforms.lora.nodes import Delta, merged, merged_with_magnitudes


def as_matrix(node: Node) -> Node:
    return reshape(node, (node.shape[0], math.prod(node.shape[1:])))


def cut(node: Node, axis: int, picked: range) -> Node:
    return sliced(node, [picked if index == axis else range(extent) for index, extent in enumerate(node.shape)])


def rank_of(factors: Factors) -> int:
    down, up = factors.down.node.shape, factors.up.node.shape
    if up[1] != down[0] or math.prod(up[2:]) != 1:
        raise RefusedError(
            f"{factors.down.key} has shape {list(down)} and {factors.up.key} {list(up)}, which share no rank. "
            "The factors of a grouped convolution cannot be merged."
        )
    return down[0]


def fits(factors: Factors, shape: Shape, transposed: bool) -> bool:
    """Whether the product has this shape. Either side may spell a matrix as a 1x1 convolution."""
    inputs, outputs = factors.down.node.shape[1:], factors.up.node.shape[0]
    if len(shape) < 2 or (transposed and len(shape) != 2):
        return False
    rows, columns = (shape[1], shape[:1]) if transposed else (shape[0], shape[1:])
    flattened = 1 in (len(inputs), len(columns)) and math.prod(inputs) == math.prod(columns)
    return rows == outputs and (inputs == columns or flattened)


def merge_factors(weight: Node, factors: Factors, scale: float, transposed: bool, dtype: DType, name: str) -> Node:
    """`transposed` is for a weight that is stored with its inputs first."""
    if not fits(factors, weight.shape, transposed):
        raise factors.misfit(name, weight.shape)
    delta = Delta(as_matrix(factors.up.node), as_matrix(factors.down.node), scale)
    outputs, delta = delta.shape[0], delta.transposed() if transposed else delta
    if factors.magnitudes is None:
        return reshape(merged(as_matrix(weight), delta, dtype, name), weight.shape)
    magnitudes = _one_for_each_output(factors.magnitudes, outputs)
    result = merged_with_magnitudes(as_matrix(weight), delta, magnitudes, int(transposed), dtype, name)
    return reshape(result, weight.shape)


def merge_bias(bias: Node, addend: Entry, scale: float, dtype: DType, name: str) -> Node:
    """A bias is a matrix of one row, and what is added to it a product of rank one."""
    if len(bias.shape) != 1:
        raise RefusedError(f"{name}: expected a vector to add {addend.key} to, found shape {list(bias.shape)}.")
    row = (1, *bias.shape)
    right = reshape(_one_for_each_output(addend, bias.shape[0]), row)
    delta = Delta(constant(np.ones((1, 1), np.float32), FLOAT32), right, scale)
    return reshape(merged(reshape(bias, row), delta, dtype, name), bias.shape)


def replace_rows(weight: Node, rows: Entry, indices: list[int], dtype: DType, name: str) -> Node:
    if len(weight.shape) != 2 or rows.node.shape != (len(indices), weight.shape[1]):
        raise RefusedError(
            f"{rows.key}: expected {len(indices)} rows for {name} of shape {list(weight.shape)}, "
            f"found shape {list(rows.node.shape)}."
        )
    if outside := [index for index in indices if not 0 <= index < weight.shape[0]]:
        raise RefusedError(
            f"The adapter trains token {outside[0]}, but {name} has {weight.shape[0]} rows. "
            "Save it with save_embedding_layers=True, or resize the base first."
        )
    runs: list[tuple[Node, int, int]] = []
    position = 0
    for index, row in sorted({index: row for row, index in enumerate(indices)}.items()):
        if index > position:
            runs.append((weight, position, index))
        follows = runs and runs[-1][0] is rows.node and runs[-1][2] == row
        runs.append((rows.node, runs.pop()[1] if follows else row, row + 1))
        position = index + 1
    runs.append((weight, position, weight.shape[0]))
    return concatenate([cast(cut(node, 0, range(start, stop)), dtype, name) for node, start, stop in runs], 0)


def check_replacement(entry: Entry, name: str, shape: Shape, dtype: DType, can_resize: bool) -> None:
    key, node = entry
    resized = can_resize and len(node.shape) == len(shape) and node.shape[1:] == shape[1:] and node.shape[0]
    if node.shape != shape and not resized:
        raise RefusedError(
            f"{key} has shape {list(node.shape)}, but {name}, which it replaces, has {list(shape)}. "
            "Is the adapter for another base?"
        )
    if node.dtype is not dtype and not (node.dtype in DENSE_FLOATS and dtype in DENSE_FLOATS):
        raise RefusedError(f"{key} is {node.dtype}, but {name}, which it replaces, is {dtype}.")


def _one_for_each_output(entry: Entry, outputs: int) -> Node:
    shape = entry.node.shape
    if math.prod(shape) != outputs or max(shape, default=1) != outputs:
        raise RefusedError(f"{entry.key}: expected one value for each of {outputs} outputs, found shape {list(shape)}.")
    return reshape(entry.node, (outputs,))

"""Merges one module's factors into one weight: linear, Conv1D, convolution or embedding.

The update is `(B @ A) * scale`, as in LoRA (https://arxiv.org/abs/2106.09685). Its orientation
for each kind of layer is that of PEFT's `get_delta_weight`:
https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/layer.py
Its `fan_in_fan_out` flag does not settle which weights are Conv1D, since PEFT corrects the flag layer by layer.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import concatenate, cut, reshape
from lazyckpt.model.rescaling import Rescaling
from lazyckpt.steps.lora.adapter import AdapterTensor, Factors, cause_of_misfit
from lazyckpt.steps.lora.nodes import Delta, Rounding, merged, merged_with_magnitudes
from lazyckpt.steps.lora.working_copy import WorkingCopy


def as_matrix(node: Node) -> Node:
    """The node with all axes after the first flattened into one."""
    return reshape(node, (node.shape[0], math.prod(node.shape[1:])))


def rank_of(factors: Factors) -> int:
    """The LoRA rank: the rows of A and the columns of B. Refuses factors in which those differ."""
    down = factors.down.node.shape
    up = factors.up.node.shape
    if up[1] != down[0] or math.prod(up[2:]) != 1:
        raise RefusedError(
            f"{factors.down.key} has shape {list(down)} and {factors.up.key} {list(up)}, which share no rank. "
            "The factors of a grouped convolution cannot be merged."
        )
    return down[0]


def fits(factors: Factors, shape: Shape, *, transposed: bool) -> bool:
    """Whether the product of LoRA's factors has a weight's shape. Either may spell a matrix as a 1x1 convolution."""
    if len(shape) < 2 or (transposed and len(shape) != 2):
        return False
    if transposed:
        shape = shape[::-1]
    rows = shape[0]
    columns = shape[1:]
    outputs = factors.up.node.shape[0]
    inputs = factors.down.node.shape[1:]
    flattened = 1 in (len(inputs), len(columns)) and math.prod(inputs) == math.prod(columns)
    return rows == outputs and (inputs == columns or flattened)


def merge_factors(weight: Node, factors: Factors, scale: float, rounding: Rounding, *, transposed: bool) -> Node:
    """A weight plus the product of its LoRA factors. `transposed` says that it is stored as `[in, out]`."""
    if not fits(factors, weight.shape, transposed=transposed):
        raise factors.misfit(rounding.name, weight.shape)
    delta = Delta(as_matrix(factors.up.node), as_matrix(factors.down.node), scale)
    outputs = delta.shape[0]
    if transposed:
        delta = delta.transposed()
    if factors.magnitudes is None:
        return reshape(merged(as_matrix(weight), delta, rounding), weight.shape)
    magnitudes = one_for_each_output(factors.magnitudes, outputs)
    matrix = merged_with_magnitudes(as_matrix(weight), delta, magnitudes, int(transposed), rounding)
    return reshape(matrix, weight.shape)


def rescaled(factors: Factors, name: str, rescaling: Rescaling) -> Factors:
    """LoRA's factors for the weight `name` once its channels are rescaled: B follows its rows, and A its columns."""
    up, down = rescaling.rows(name, as_matrix(factors.up.node)), rescaling.columns(name, as_matrix(factors.down.node))
    return replace(factors, up=factors.up._replace(node=up), down=factors.down._replace(node=down))


def merge_bias(bias: Node, addend: AdapterTensor, scale: float, rounding: Rounding) -> Node:
    """Adds a LoRA adapter's bias to a layer's: `bias + addend * scale`, with the same kernel as for weights."""
    if len(bias.shape) != 1:
        raise RefusedError(
            f"{rounding.name}: expected a vector to add {addend.key} to, found shape {list(bias.shape)}."
        )
    row = (1, *bias.shape)
    right = reshape(one_for_each_output(addend, bias.shape[0]), row)
    delta = Delta(constant(np.ones((1, 1), np.float32), FLOAT32), right, scale)
    return reshape(merged(reshape(bias, row), delta, rounding), bias.shape)


def replace_rows(weight: Node, rows: AdapterTensor, indices: list[int], rounding: Rounding) -> Node:
    """The weight with `rows` in place of its rows `indices`. Of a repeated index, the last counts."""
    name = rounding.name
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
    trained = rounding.of_part("token rows").applied_to(rows.node)
    row_of_token = {token: row for row, token in enumerate(indices)}
    # The result is made of runs of rows, each a source with a start and a stop.
    runs: list[tuple[Node, int, int]] = []
    position = 0
    for token, row in sorted(row_of_token.items()):
        if token > position:
            runs.append((weight, position, token))
        start = row
        continues_run = runs and runs[-1][0] is trained and runs[-1][2] == row
        if continues_run:
            _, start, _ = runs.pop()
        runs.append((trained, start, row + 1))
        position = token + 1
    runs.append((weight, position, weight.shape[0]))
    pieces = [cut(node, 0, range(start, stop)) for node, start, stop in runs]
    return concatenate([cast(piece, rounding.dtype, name) for piece in pieces], 0)


def check_replacement(tensor: AdapterTensor, name: str, shape: Shape, dtype: DType, *, can_resize: bool) -> None:
    """Refuses an adapter's full copy of a weight if its shape or dtype is wrong. `can_resize` frees the row count."""
    key, node = tensor
    other_axes_agree = len(node.shape) == len(shape) and node.shape[1:] == shape[1:]
    resized = can_resize and other_axes_agree and node.shape[0] > 0
    if node.shape != shape and not resized:
        raise RefusedError(
            f"{key} has shape {list(node.shape)}, but {name}, which it replaces, has {list(shape)}. "
            f"{cause_of_misfit(shape, node.shape)}"
        )
    if node.dtype is not dtype and not (node.dtype in DENSE_FLOATS and dtype in DENSE_FLOATS):
        raise RefusedError(f"{key} is {node.dtype}, but {name}, which it replaces, is {dtype}.")


def one_for_each_output(tensor: AdapterTensor, outputs: int) -> Node:
    """An adapter's tensor with one value for each output, as a vector. It may be stored with axes of length one."""
    shape = tensor.node.shape
    if math.prod(shape) != outputs or max(shape, default=1) != outputs:
        raise RefusedError(
            f"{tensor.key}: expected one value for each of {outputs} outputs, found shape {list(shape)}."
        )
    return reshape(tensor.node, (outputs,))


def shapes_show_conv1d(working: WorkingCopy, placed: Iterable[tuple[str, Factors]]) -> bool | None:
    """Whether a model stores weights as `[in, out]` (GPT-2's `Conv1D`), judged by how LoRA factors fit them.

    None if all the adapted weights are square, or if they disagree.
    """
    orientations = set()
    for name, factors in placed:
        if factors.embedding or working.role(name) is Role.HEAD:
            continue
        shape = working.shape(name)
        fits_transposed = fits(factors, shape, transposed=True)
        if fits_transposed != fits(factors, shape, transposed=False):
            orientations.add(fits_transposed)
    if len(orientations) == 1:
        return orientations.pop()
    return None


def is_conv1d(working: WorkingCopy, name: str, factors: Factors, *, has_conv1d: bool | None) -> bool:
    """Whether a weight that LoRA adapts is a `Conv1D`, stored as `[in, out]`. Refuses a square one that may be either.

    `has_conv1d` says whether the model has such layers at all, and is None if that is unknown.
    """
    if working.component.naming:  # An engine's own layout has every matrix as `[out, in]`.
        return False
    shape = working.shape(name)
    role = working.role(name)
    if role is Role.CONV1D:
        return True
    if has_conv1d is False or role is Role.HEAD or not fits(factors, shape, transposed=True):
        return False
    if has_conv1d is None and fits(factors, shape, transposed=False):
        raise RefusedError(
            f"The adapter's config sets fan_in_fan_out, but nothing shows whether the square {name} is stored "
            "transposed. If it belongs to a plain linear layer, set that flag to false."
        )
    return True

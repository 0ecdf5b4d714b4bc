"""The limits on what a file may claim, and the checks that every reader makes of names and shapes."""

import math

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Shape

MAX_TENSORS = 5_000_000
MAX_RANK = 32
MAX_NAME_LENGTH = 4096
MAX_BYTES = 1 << 62
"""The limit on sizes and offsets, such that the sum of two fits a signed 64-bit integer."""

METADATA = "__metadata__"
"""The key of a safetensors header that is not a tensor. No tensor of this name could be saved."""


def checked_name(name: str, label: str) -> str:
    """Validates a tensor's name from the file `label`. Refuses one that a safetensors file cannot hold."""
    if len(name) > MAX_NAME_LENGTH:
        raise RefusedError(f"{label}: the name {name[:40]}... is longer than the limit of {MAX_NAME_LENGTH}.")
    if name == METADATA:
        raise RefusedError(f"{label}: a tensor cannot be called {METADATA}.")
    refuse_broken_text(name, label)
    return name


def refuse_broken_text(text: str, label: str) -> None:
    """Refuses lone surrogates, which JSON and pickles can spell but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RefusedError(f"{label}: {text!a} is not valid Unicode.") from None


def whole_numbers(value: object, what: str) -> Shape:
    """Validates a shape, strides or offsets from a file, as a tuple. `what` starts a refusal's message."""
    if not isinstance(value, tuple | list):
        raise RefusedError(f"{what}: expected a list of whole numbers.")
    if len(value) > MAX_RANK:
        raise RefusedError(f"{what} has {len(value)} axes; the limit is {MAX_RANK}.")
    if not all(type(number) is int and 0 <= number < MAX_BYTES for number in value):
        raise RefusedError(f"{what}: expected whole numbers from 0 up.")
    return tuple(value)


def checked_shape(value: object, dtype: DType, what: str) -> Shape:
    """Validates the shape that a file gives the tensor `what`."""
    shape = whole_numbers(value, f"The shape of {what}")
    if is_too_large(shape, dtype):
        raise RefusedError(f"{what} has a shape too large for any file.")
    return shape


def is_too_large(shape: Shape, dtype: DType) -> bool:
    """Whether a shape's size overflows. Axes of length 0 are skipped, since the strides could still overflow."""
    return math.prod(filter(None, shape)) * dtype.itemsize >= MAX_BYTES


def lone_rank_error(label: str) -> RefusedError:
    """The refusal of a file that holds only one rank's part of a model."""
    return RefusedError(f"{label} is the file of one rank, and no whole model. Open the folder that holds all ranks.")

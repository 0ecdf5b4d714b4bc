"""The limits on what a file may claim, and the checks that every reader makes of names and shapes."""

import math

from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Shape

MAX_TENSORS = 5_000_000
MAX_RANK = 32
MAX_NAME_LENGTH = 4096
MAX_BYTES = 1 << 62
"""Sizes and offsets stay below this, so that the sum of two fits a signed 64-bit integer."""

METADATA = "__metadata__"
"""The key of a safetensors header that is not a tensor. No tensor of this name could be saved."""


def checked_name(name: str, label: str) -> str:
    """A tensor's name from the file `label`, if a safetensors file can hold it."""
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
    """A shape, strides or offsets from a file, as a tuple. `what` starts the message of a refusal."""
    if not isinstance(value, tuple | list):
        raise RefusedError(f"{what}: expected a list of whole numbers.")
    if len(value) > MAX_RANK:
        raise RefusedError(f"{what} has {len(value)} axes; the limit is {MAX_RANK}.")
    if not all(type(number) is int and 0 <= number < MAX_BYTES for number in value):
        raise RefusedError(f"{what}: expected whole numbers from 0 up.")
    return tuple(value)


def checked_shape(value: object, dtype: DType, what: str) -> Shape:
    """The shape that a file gives the tensor `what`."""
    shape = whole_numbers(value, f"The shape of {what}")
    if is_too_large(shape, dtype):
        raise RefusedError(f"{what} has a shape too large for any file.")
    return shape


def is_too_large(shape: Shape, dtype: DType) -> bool:
    """Axes of length 0 do not count, since the strides of an empty tensor can still overflow."""
    return math.prod(filter(None, shape)) * dtype.itemsize >= MAX_BYTES

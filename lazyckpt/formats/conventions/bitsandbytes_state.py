"""The JSON that bitsandbytes keeps in a tensor beside each four-bit weight, as its `QuantState.as_dict` packs it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import nf4
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32, KERNEL_FLOATS, UINT8, DType, find_dtype
from lazyckpt.graph.node import Node, Producer, Statistic
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.stored import constant

STATE = ".quant_state.bitsandbytes__"
"""The text between a weight's name and its table's (`nf4` or `fp4`) in the name of the state tensor."""
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)

_LONGEST_OFFSET = 1.1754943508222875e-38


@dataclass(frozen=True, slots=True)
class State:
    """bitsandbytes' `QuantState`: the settings, dtype and shape of one 4-bit weight."""

    codec: nf4.Nf4
    dtype: DType
    shape: Shape
    """The shape of the linear layer, even where the dense weight is its transpose."""
    offset: Node | None = None
    """In double quantization, the mean that was subtracted from the scales."""

    def tensor(self) -> Node:
        if self.offset is None:
            return constant(np.frombuffer(self.to_json(), np.uint8), UINT8)
        return _PendingState(self, self.offset)

    def to_json(self, offset: float = 0.0) -> bytes:
        codec = self.codec
        fields: dict[str, Any] = {
            "quant_type": codec.table,
            "blocksize": codec.block,
            "dtype": self.dtype.name,
            "shape": self.shape,
        }
        if codec.group:
            fields |= {"nested_blocksize": codec.group, "nested_dtype": "float32", "nested_offset": offset}
        return json.dumps(fields).encode()


class _PendingState(Statistic):
    """A lazy tensor of bitsandbytes' `quant_state` JSON, padded to a fixed length until its offset is computed."""

    __slots__ = ("offset", "state")

    def __init__(self, state: State, offset: Node) -> None:
        self.state = state
        self.offset = offset
        self.dtype = UINT8
        # A multiple of 8 stays beside its weight in the file, where the offset has just been computed.
        self.shape = (ceil_div(len(state.to_json(_LONGEST_OFFSET)), 8) * 8,)

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.offset,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        text = self.state.to_json(float(values[0][0]))
        return np.frombuffer(bytearray(text.ljust(self.shape[0])), np.uint8)


def is_block_size(value: Any) -> bool:
    """Whether bitsandbytes supports this block size."""
    return type(value) is int and value in BLOCK_SIZES


def parse_state(name: str, text: bytes) -> State:
    """Parses the JSON in the state tensor `name`. Refuses settings that cannot be decoded."""
    table = name.rpartition(STATE)[2]
    if table not in nf4.TABLES:
        raise RefusedError(f"{name}: lazyckpt reads bitsandbytes' nf4 and fp4, but not {table!r}.")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise RefusedError(f"{name}: expected a JSON object, found {text[:40]!r}. The tensor is damaged.")

    def check(key: str, expected: str, *, is_valid: bool) -> None:
        if not is_valid:
            raise RefusedError(f"{name}: expected {key} to be {expected}, found {fields.get(key)!r}.")

    dtype = find_dtype(fields.get("dtype"))
    check("quant_type", table, is_valid=fields.get("quant_type") == table)
    check("blocksize", "a power of two from 32 to 4096", is_valid=is_block_size(fields.get("blocksize")))
    check("dtype", "bfloat16, float16 or float32", is_valid=dtype in KERNEL_FLOATS)
    check("shape", "a list of sizes", is_valid=_is_shape(fields.get("shape")))
    group = 0
    offset = None
    if any(key.startswith("nested_") for key in fields):
        check(
            "nested_blocksize", "a power of two from 32 to 4096", is_valid=is_block_size(fields.get("nested_blocksize"))
        )
        check("nested_dtype", "float32", is_valid=fields.get("nested_dtype") == "float32")
        check("nested_offset", "a finite number", is_valid=_is_float32(fields.get("nested_offset")))
        group = fields["nested_blocksize"]
        offset = constant(np.array([fields["nested_offset"]], np.float32), FLOAT32)
    return State(nf4.Nf4(fields["blocksize"], group, table), dtype or FLOAT32, tuple(fields["shape"]), offset)


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(extent) is int and extent > 0 for extent in value)


def _is_float32(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 3.4e38

"""bitsandbytes' serialized weights: NF4, which is also written, and FP4 and int8."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import nf4
from lazyckpt.formats.architectures import Architecture, Role, is_expert
from lazyckpt.formats.base import Quantized, Scheme, Weight
from lazyckpt.formats.config import skip_list, with_quantization_config
from lazyckpt.formats.hidden_metadata import read_metadata
from lazyckpt.formats.integer import Affine, decode_oriented
from lazyckpt.formats.parts import is_conv1d, require, require_matrix
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32, INT8, KERNEL_FLOATS, UINT8, DType, find_dtype
from lazyckpt.graph.node import Node, Producer, Statistic
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import reinterpret, reshape, transpose
from lazyckpt.model import Component

_STATE = ".quant_state.bitsandbytes__"
_BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_STORAGE_TYPES = (UINT8, INT8, *KERNEL_FLOATS)
_LONGEST_OFFSET = 1.1754943508222875e-38


@dataclass(frozen=True, slots=True)
class _State:
    """What a 4-bit weight's JSON says."""

    kind: str
    block: int
    dtype: DType
    shape: Shape
    group: int = 0
    """The blocks for each nested scale; 0 without double quantization."""
    offset: Node | None = None

    def to_json(self, offset: float = 0.0) -> bytes:
        fields = {"quant_type": self.kind, "blocksize": self.block, "dtype": self.dtype.name, "shape": self.shape}
        nested = {"nested_blocksize": self.group, "nested_dtype": "float32", "nested_offset": offset}
        return json.dumps(fields | nested if self.group else fields).encode()


class _PendingState(Statistic):
    """JSON that holds an offset which is yet to be computed. Spaces pad it to a length that is known now."""

    __slots__ = ("offset", "state")

    def __init__(self, state: _State, offset: Node) -> None:
        self.state, self.offset, self.dtype = state, offset, UINT8
        # A multiple of 8 stays beside its weight in the file, where the offset has just been computed.
        self.shape = (ceil_div(len(state.to_json(_LONGEST_OFFSET)), 8) * 8,)

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.offset,)

    def reduce(self, values: Sequence[HostArray]) -> HostArray:
        return np.frombuffer(bytearray(self.state.to_json(float(values[0][0])).ljust(self.shape[0])), np.uint8)


def _flat(node: Node) -> Node:
    return reshape(node, (math.prod(node.shape),))


def _decode(name: str, parts: Mapping[str, Node], state: _State, transposed: bool, dtype: DType) -> Node:
    """bitsandbytes rounds to the dtype that the weight had."""
    codes, absmax = reinterpret(parts[name], UINT8), _flat(parts[f"{name}.absmax"])
    if state.offset:
        table, nested = (cast(parts[f"{name}.nested_{part}"], FLOAT32, name) for part in ("quant_map", "absmax"))
        absmax = nf4.DecodeScales(absmax, table, nested, state.group, state.offset)
    dense = nf4.decode(codes, cast(absmax, FLOAT32, name), state.block, state.kind, state.shape, state.dtype)
    return cast(transpose(dense) if transposed else dense, dtype, name)


def _four_bit(name: str, parts: Mapping[str, Node], state: _State, transposed: bool) -> Quantized:
    scheme = None
    if state.kind == "nf4" and len(state.shape) == 2 and state.group in (0, nf4.GROUP):
        scheme = NF4(bool(state.group), state.block, parts[name].dtype, transposed)
    decode = partial(_decode, name, parts, state, transposed)
    label = NF4.name if state.kind == "nf4" else "bitsandbytes-fp4"
    return Quantized(name, state.shape[::-1] if transposed else state.shape, label, parts, decode, scheme)


@dataclass(frozen=True)
class NF4(Scheme):
    name = "nf4"
    double_quant: bool = False
    block_size: int = 64
    _storage: DType = UINT8
    _transposed: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.double_quant, bool):
            raise RefusedError(f"double_quant: expected True or False, found {self.double_quant!r}.")
        if not _is_block_size(self.block_size):
            sizes = ", ".join(map(str, _BLOCK_SIZES))
            raise RefusedError(f"block_size: bitsandbytes takes one of {sizes}, found {self.block_size!r}.")

    def loader_obstacle(self, weight: Weight) -> str | None:
        if is_expert(weight.name):
            return "transformers fuses experts as it loads them, and cannot do that with bitsandbytes' weights"
        return None if weight.role is Role.CONV1D else super().loader_obstacle(weight)

    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        table, scale_table = constant(nf4.TABLES["nf4"], FLOAT32), constant(nf4.scale_table(), FLOAT32)
        for weight in weights:
            name, transposed = weight.name, self._transposed or weight.role is Role.CONV1D
            node = transpose(weight.node) if transposed else weight.node
            state = _State("nf4", self.block_size, node.dtype, node.shape)
            parts: dict[str, Node]
            if self.double_quant:
                joint = nf4.EncodeTwice(node, self.block_size, name)
                codes, absmax, nested = map(_flat, joint.parts())
                state = replace(state, group=nf4.GROUP, offset=joint.offset)
                parts = {".nested_absmax": nested, ".nested_quant_map": scale_table}
                parts[f"{_STATE}nf4"] = _PendingState(state, joint.offset)
            else:
                codes, absmax = map(_flat, nf4.Encode(node, self.block_size, name).parts())
                parts = {f"{_STATE}nf4": constant(np.frombuffer(state.to_json(), np.uint8), UINT8)}
            codes = reinterpret(codes, self._storage)
            parts = {"": reshape(codes, (*codes.shape, 1)), ".absmax": absmax, ".quant_map": table, **parts}
            yield _four_bit(name, {name + suffix: part for suffix, part in parts.items()}, state, transposed)

    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        entry = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": self.double_quant,
            "bnb_4bit_compute_dtype": _compute_dtype(component).name,
            "bnb_4bit_quant_storage": self._storage.name,
            "llm_int8_skip_modules": skip_list(dense, quantized, None),
        }
        return with_quantization_config(component, entry)

    def warnings(self, component: Component, weights: Sequence[Weight]) -> tuple[str, ...]:
        if component.setting("model_type") is None and any(weight.role is Role.CONV1D for weight in weights):
            raise RefusedError(
                "nf4 stores Conv1D weights transposed, and only the config's model_type can tell a reader so. "
                "Put the model's config.json beside its weights."
            )
        columns = {weight.name: weight.node.shape[0 if weight.role is Role.CONV1D else 1] for weight in weights}
        if not (crossing := [name for name in columns if columns[name] % self.block_size]):
            return ()
        fitting = [size for size in _BLOCK_SIZES if math.gcd(*columns.values()) % size == 0]
        remedy = f"use block_size={fitting[-1]}" if fitting else "exclude these weights"
        return (
            f"Blocks of {self.block_size} cross the rows of {some(crossing)}. That is valid, but on a CPU with AVX-512 "
            f"bitsandbytes misreads it. To load it there, {remedy}.",
        )


SCHEMES = (NF4,)


def _compute_dtype(component: Component) -> DType:
    dtype = component.declared_dtype or component.main_dtype(lambda name: ".weight." in name)
    return dtype if dtype is not None and dtype in KERNEL_FLOATS else BFLOAT16


def _is_block_size(value: Any) -> bool:
    return type(value) is int and value in _BLOCK_SIZES


def detect(component: Component) -> Iterator[Quantized]:
    tensors = component.tensors
    states = [name for name in tensors if _STATE in name]
    modules = [name.removesuffix(".SCB") for name in tensors if name.endswith(".SCB")]
    if not states and not modules:
        return
    architecture, layouts = Architecture(component), [f"{module}.weight_format" for module in modules]
    known = {name: node.state for name in states if isinstance(node := tensors[name], _PendingState)}
    texts = read_metadata(component, [name for name in (*states, *layouts) if name in tensors and name not in known])
    for state_name in states:
        state = known.get(state_name) or _parse_state(state_name, texts[state_name])
        name = state_name.rpartition(_STATE)[0]
        parts = _four_bit_parts(component, name, state) | {state_name: tensors[state_name]}
        yield _four_bit(name, parts, state, is_conv1d(architecture, name, state.shape))
    for module, layout in zip(modules, layouts, strict=True):
        if any(texts.get(layout, b"")):
            raise RefusedError(
                f"{layout}: bitsandbytes' int8 weights in a GPU's tiled layout are not read; expected 0, for rows. "
                "Load and save the model with the version of bitsandbytes that wrote it."
            )
        yield _eight_bit(component, architecture, module)


def _parse_state(name: str, text: bytes) -> _State:
    kind = name.rpartition(_STATE)[2]
    if kind not in nf4.TABLES:
        raise RefusedError(f"{name}: lazyckpt reads bitsandbytes' nf4 and fp4, but not {kind!r}.")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise RefusedError(f"{name}: expected a JSON object, found {text[:40]!r}. The tensor is damaged.")

    def check(key: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise RefusedError(f"{name}: expected {key} to be {expected}, found {fields.get(key)!r}.")

    shape, dtype = fields.get("shape"), find_dtype(fields.get("dtype"))
    check("quant_type", fields.get("quant_type") == kind, kind)
    check("blocksize", _is_block_size(fields.get("blocksize")), "a power of two from 32 to 4096")
    check("dtype", dtype in KERNEL_FLOATS, "bfloat16, float16 or float32")
    is_shape = isinstance(shape, list) and bool(shape) and all(type(extent) is int and extent > 0 for extent in shape)
    check("shape", is_shape, "a list of sizes")
    state = _State(kind, fields["blocksize"], dtype or FLOAT32, tuple(fields["shape"]))
    if not any(key.startswith("nested_") for key in fields):
        return state
    offset = fields.get("nested_offset")
    check("nested_blocksize", _is_block_size(fields.get("nested_blocksize")), "a power of two from 32 to 4096")
    check("nested_dtype", fields.get("nested_dtype") == "float32", "float32")
    check("nested_offset", isinstance(offset, int | float) and abs(offset) < 3.4e38, "a finite number")
    return replace(state, group=fields["nested_blocksize"], offset=constant(np.array([offset], np.float32), FLOAT32))


def _four_bit_parts(component: Component, name: str, state: _State) -> dict[str, Node]:
    size, codes = math.prod(state.shape), require(component, name, _STORAGE_TYPES)
    if codes.nbytes != ceil_div(size, 2) or not codes.shape:
        raise RefusedError(
            f"{name}: its quant_state gives the shape {list(state.shape)}, which takes {ceil_div(size, 2)} bytes, "
            f"but it has {codes.nbytes}. It may be one rank's piece of a sharded weight; save the gathered model."
        )
    blocks = ceil_div(size, state.block)
    expected = {"absmax": ((UINT8,) if state.group else KERNEL_FLOATS, blocks), "quant_map": (KERNEL_FLOATS, 16)}
    if state.group:
        expected["nested_absmax"] = KERNEL_FLOATS, ceil_div(blocks, state.group)
        expected["nested_quant_map"] = KERNEL_FLOATS, 256
    return {name: codes} | {
        f"{name}.{part}": require(component, f"{name}.{part}", dtypes, (length,))
        for part, (dtypes, length) in expected.items()
    }


def _eight_bit(component: Component, architecture: Architecture, module: str) -> Quantized:
    name, layout = f"{module}.weight", f"{module}.weight_format"
    codes = require_matrix(component, name, (INT8,))
    maxima = require(component, f"{module}.SCB", KERNEL_FLOATS, codes.shape[:1])
    rows, columns = codes.shape
    scales = reshape(cast(maxima, FLOAT32, name), (rows, 1))
    weight = Affine(name, codes.shape, codes, 8, scales, None, (1, columns), factor=1 / 127)
    transposed = is_conv1d(architecture, name, codes.shape)
    shape, decode = (columns, rows) if transposed else (rows, columns), partial(decode_oriented, weight, transposed)
    companions = (layout,) if layout in component.tensors else ()
    return Quantized(name, shape, "bitsandbytes-int8", {name: codes, f"{module}.SCB": maxima}, decode, None, companions)

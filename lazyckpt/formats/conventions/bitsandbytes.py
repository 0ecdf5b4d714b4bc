"""bitsandbytes' serialized weights: NF4, which is also written, and FP4 and int8."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import nf4
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.codecs.transposed import Transposed
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.conventions.bitsandbytes_state import BLOCK_SIZES, STATE, State, parse_state
from lazyckpt.formats.conventions.skip_lists import skip_list
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT32, INT8, KERNEL_FLOATS, UINT8, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import ceil_div
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import reinterpret, reshape
from lazyckpt.model import Change, Codec, Component, Config, Dense, Format, Quantized
from lazyckpt.model.weights import Parts

PART_ENDINGS = (".SCB",)

_VECTOR_WIDTH = 16
"""bitsandbytes decodes with AVX-512 only where this divides the rows."""
_STORAGE_TYPES = (UINT8, INT8, *KERNEL_FLOATS)


@dataclass(frozen=True)
class BitsAndBytes(BaseConvention):
    """Stores NF4 weights under bitsandbytes' tensor names, and writes its `quantization_config`."""

    method = "bitsandbytes"
    storage: DType = UINT8
    """The dtype under which the bytes of 4-bit codes are stored (`bnb_4bit_quant_storage`)."""

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        codes, scales, *nested = map(nf4.flattened, parts)
        codes = reinterpret(codes, self.storage)
        offset = nested.pop() if nested else None
        shape = weight.shape[::-1] if isinstance(codec, Transposed) else weight.shape
        state = State(_four_bit_codec(codec), weight.dtype, shape, offset)
        return reshape(codes, (*codes.shape, 1)), scales, _table_tensor(), *nested, state.tensor()

    def warnings(self, weights: Iterable[Quantized]) -> list[str]:
        crossing = crossing_blocks(weights)
        return [crossing] if crossing else []

    def entry(self, change: Change) -> Config:
        is_transposed = (isinstance(weight.format.codec, Transposed) for weight in change.added)
        if change.after.setting("model_type") is None and any(is_transposed):
            raise RefusedError(
                "nf4 stores Conv1D weights transposed, and only the config's model_type can tell a reader so. "
                "Put the model's config.json beside its weights."
            )
        codec = _four_bit_codec(change.added[0].format.codec)
        return {
            "quant_method": self.method,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": codec.table,
            "bnb_4bit_use_double_quant": bool(codec.group),
            "bnb_4bit_compute_dtype": _compute_dtype(change.after).name,
            "bnb_4bit_quant_storage": self.storage.name,
            "llm_int8_skip_modules": skip_list(change.after),
        }


def four_bit(codec: Codec, storage: DType = UINT8, *, is_matrix: bool = True) -> Format:
    """bitsandbytes' 4-bit format for an `Nf4` codec, which may be transposed."""
    inner = _four_bit_codec(codec)
    names = ["{weight}", "{weight}.absmax", "{weight}.quant_map"]
    if inner.group:
        names += ["{weight}.nested_absmax", "{weight}.nested_quant_map"]
    names.append(f"{{weight}}{STATE}{inner.table}")
    is_nf4 = inner.table == "nf4"
    writable = is_nf4 and is_matrix and inner.group in (0, nf4.GROUP)
    return Format("nf4" if is_nf4 else "bitsandbytes-fp4", codec, BitsAndBytes(storage), tuple(names), writable)


def _four_bit_codec(codec: Codec) -> nf4.Nf4:
    inner = codec.inner if isinstance(codec, Transposed) else codec
    if not isinstance(inner, nf4.Nf4):
        raise TypeError(f"bitsandbytes has no four-bit layout for {codec}")
    return inner


def crossing_blocks(weights: Iterable[Quantized]) -> str | None:
    """Warns of 4-bit weights whose blocks cross rows, which bitsandbytes misreads on CPUs with AVX-512."""
    widths = set()
    crossing: dict[str, int] = {}
    for weight in weights:
        codec = weight.format.codec
        inner = codec.inner if isinstance(codec, Transposed) else codec
        if isinstance(inner, nf4.Nf4) and weight.shape:
            width = weight.shape[-1 if inner is codec else 0]
            widths.add(width)
            if width % inner.block and not width % _VECTOR_WIDTH:
                crossing[weight.name] = inner.block
    if not crossing:
        return None
    fitting = [size for size in BLOCK_SIZES if math.gcd(*widths) % size == 0]
    remedy = f"use block_size={fitting[-1]}" if fitting else "exclude these weights"
    return (
        f"Blocks of {max(crossing.values())} cross the rows of {some(crossing)}. That is valid, but on a CPU with "
        f"AVX-512 bitsandbytes misreads it. To load it there, {remedy}."
    )


@functools.cache
def _table_tensor() -> Node:
    return constant(nf4.TABLES["nf4"], FLOAT32)


def _compute_dtype(component: Component) -> DType:
    dtype = component.declared_dtype or component.main_dtype(least_rank=0)
    return dtype if dtype is not None and dtype in KERNEL_FLOATS else BFLOAT16


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds bitsandbytes' 4-bit and int8 weights."""
    states = [name for name in listing.tensors if STATE in name]
    modules = [name.removesuffix(".SCB") for name in listing.tensors if name.endswith(".SCB")]
    layouts = [f"{module}.weight_format" for module in modules if f"{module}.weight_format" in listing.tensors]
    data = listing.read([*states, *layouts])
    for state_name in states:
        name = state_name.rpartition(STATE)[0]
        yield _four_bit_weight(listing, name, parse_state(state_name, data[state_name]))
    for layout in layouts:
        if any(data[layout]):
            raise RefusedError(
                f"{layout}: bitsandbytes' int8 weights in a GPU's tiled layout are not read; expected 0, for rows. "
                "Load and save the model with the version of bitsandbytes that wrote it."
            )
    for module in modules:
        yield _eight_bit_weight(listing, module)


def _four_bit_weight(listing: Listing, name: str, state: State) -> Quantized:
    size = math.prod(state.shape)
    codes = listing.require(name, _STORAGE_TYPES)
    if codes.nbytes != ceil_div(size, 2) or not codes.shape:
        raise RefusedError(
            f"{name}: its quant_state gives the shape {list(state.shape)}, which takes {ceil_div(size, 2)} bytes, "
            f"but it has {codes.nbytes}. It may be one rank's piece of a sharded weight; save the gathered model."
        )
    blocks = ceil_div(size, state.codec.block)
    scale_dtypes = (UINT8,) if state.codec.group else KERNEL_FLOATS
    parts = [reinterpret(codes, UINT8), listing.require(f"{name}.absmax", scale_dtypes, (blocks,))]
    listing.require(f"{name}.quant_map", KERNEL_FLOATS, (16,))
    if state.offset is not None:
        groups = ceil_div(blocks, state.codec.group)
        parts.append(listing.require(f"{name}.nested_absmax", KERNEL_FLOATS, (groups,)))
        parts.append(listing.require(f"{name}.nested_quant_map", KERNEL_FLOATS, (256,)))
        parts.append(state.offset)
    codec, shape = listing.oriented(name, state.codec, state.shape)
    format = four_bit(codec, codes.dtype, is_matrix=len(shape) == 2)
    return listing.weight(name, shape, format, tuple(parts), state.dtype)


def _eight_bit_weight(listing: Listing, module: str) -> Quantized:
    name = f"{module}.weight"
    codes = listing.require_matrix(name, (INT8,))
    rows = codes.shape[0]
    maxima = listing.require(f"{module}.SCB", KERNEL_FLOATS, (rows,))
    scales = reshape(cast(maxima, FLOAT32, name), (rows, 1))
    codec, shape = listing.oriented(name, Integers(8, None, factor=1 / 127), codes.shape)
    names = ("{weight}", "{module}.SCB")
    format = Format("bitsandbytes-int8", codec, BitsAndBytes(), names, writable=False, endings=(".weight",))
    return listing.weight(name, shape, format, (codes, scales), companions=("{module}.weight_format",))

"""Vectors of eight 32-bit lanes, for loops too short or too scattered for the compiler to vectorise.

Arithmetic, comparisons, `min` and `max` work lane by lane, and a number stands for eight copies of
itself. They become portable LLVM vector code. Positions count elements from an array's start,
whatever its rank.

Write a kernel as a plain loop first. These keep their lanes because a plain loop with the same bits
takes this many times as long (bfloat16, 256 x 4096, one core of a Xeon, compiled for each target):

    kernel                        AVX2   AVX-512
    nf4.round_trip                 9.5   10.6
    nf4.decode                     3.3    3.2
    nf4.encode                     1.6    1.3
    fp4.encode_nv                  2.4    2.3
    fp4.decode_nv                  1.5    1.6
    fp4.encode_mx                  1.2    1.0
    fp4.decode_mx                  1.5    0.8
    fp4.encode_mx_transposed       1.4    1.4
    fp4.decode_mx_transposed       1.4    1.9
    integer.decode, 4 bits         1.5    1.2
    integer.decode_indexed         1.4    1.4
    integer.decode_interleaved     1.2    1.3
    dense.transpose                1.4    1.4
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from lazyckpt_kernels.cpu.numerics import INFINITY_BITS, Array, Scalar, by_carrier, inline

LANES = 8
_WORD = ir.IntType(32)
_WORDS = ir.VectorType(_WORD, LANES)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"lanes({element})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.element).get_value_type(), LANES))


_FLOATS = _Lanes(types.float32)
_BITS = _Lanes(types.uint32)
_MASK = _Lanes(types.boolean)


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_WORD, len(order)), order))


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, wanted: _Lanes) -> Any:
    if given == wanted:
        return value
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, wanted.element), _WORD(0))
    return _shuffle(builder, first, empty, [0] * LANES)


def _define(function: Any, on_floats: Any, on_bits: Any, result: _Lanes | None = None) -> None:
    def kind_of(*operands: Any) -> Any:
        kinds = {operand for operand in operands if isinstance(operand, _Lanes)}
        return kinds.pop() if len(kinds) == 1 else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = kind_of(*signature.args)
        left, right = (_as_lanes(context, builder, *pair, kind) for pair in zip(arguments, signature.args, strict=True))
        return (on_floats if kind == _FLOATS else on_bits)(builder, left, right)

    type_callable(function)(
        lambda context: lambda left, right: kind_of(left, right) and (result or kind_of(left, right))
    )
    for operands in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(function, *operands)(generate)


def _comparing(symbol: str, *, choose: bool = False) -> list[Callable[..., Any]]:
    def using(compare: Any) -> Callable[..., Any]:
        def emit(builder: Any, left: Any, right: Any) -> Any:
            holds = compare(builder, symbol, left, right)
            return builder.select(holds, left, right) if choose else holds

        return emit

    return [using(ir.IRBuilder.fcmp_ordered), using(ir.IRBuilder.icmp_unsigned)]


for _function, _on_floats, _on_bits in (
    (operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add),
    (operator.sub, ir.IRBuilder.fsub, ir.IRBuilder.sub),
    (operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul),
    (operator.truediv, ir.IRBuilder.fdiv, None),
    (operator.and_, None, ir.IRBuilder.and_),
    (operator.or_, None, ir.IRBuilder.or_),
    (operator.lshift, None, ir.IRBuilder.shl),
    (operator.rshift, None, ir.IRBuilder.lshr),
    (min, *_comparing("<", choose=True)),
    (max, *_comparing(">", choose=True)),
):
    _define(_function, _on_floats, _on_bits)
for _function, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.eq, "==")):
    _on_floats, _on_bits = _comparing(_symbol)
    _define(_function, _on_floats, _on_bits, _MASK)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *arguments)`, which gets an array as a pointer and integers in 64 bits."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = []
            for value, kind in zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], strict=True):
                if isinstance(kind, types.Array):
                    pointer = context.make_array(kind)(context, builder, value).data
                    value = builder.bitcast(pointer, ir.IntType(kind.dtype.bitwidth).as_pointer())
                values.append(
                    context.cast(builder, value, kind, types.int64) if kind in types.integer_domain else value
                )
            made = emit(builder, *values)
            if isinstance(made, tuple):
                return context.make_tuple(builder, result, made)
            return context.get_dummy_value() if made is None else made

        def typed(typing_context: Any, *kinds: Any) -> Any:
            return result(types.StarArgTuple.from_types([types.unliteral(kind) for kind in kinds])), generate

        return intrinsic(typed)

    return decorate


def _pointer(builder: Any, array: Any, position: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(array, [position]), kind.as_pointer())


def _load(builder: Any, array: Any, position: Any, count: int = LANES) -> Any:
    return builder.load(_pointer(builder, array, position, ir.VectorType(array.type.pointee, count)), align=1)


def _store(builder: Any, array: Any, position: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, array, position, value.type), align=1)


def _steps(builder: Any, position: Any, stride: Any) -> list[Any]:
    return [builder.add(position, builder.mul(stride, stride.type(lane))) for lane in range(LANES)]


def _interleave(builder: Any, even: Any, odd: Any, start: int, count: int) -> Any:
    return _shuffle(builder, even, odd, (start + index // 2 + index % 2 * LANES for index in range(count)))


@_operation(_BITS)
def bits(builder: Any, floats: Any) -> Any:
    return builder.bitcast(floats, _WORDS)


@_operation(_FLOATS)
def floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), LANES))


def _where(typing_context: Any, mask: Any, chosen: Any, other: Any) -> Any:
    """Selects in each lane the bits of `chosen` where the mask holds, and otherwise those of `other`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sides = (_as_lanes(context, builder, arguments[side], signature.args[side], _BITS) for side in (1, 2))
        return builder.select(arguments[0], *sides)

    return _BITS(mask, chosen, other), generate


where = intrinsic(_where)


def _reducing(operation: str) -> Any:
    def reduce(builder: Any, bits: Any) -> Any:
        name = f"llvm.vector.reduce.{operation}.v{LANES}i32"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, [_WORDS]), name)
        return builder.call(function, [bits])

    return _operation(types.uint32)(reduce)


largest = _reducing("umax")
joined = _reducing("or")


@_operation(_BITS)
def read(builder: Any, array: Any, position: Any) -> Any:
    """Loads eight elements into the lanes, as bits."""
    return builder.zext(_load(builder, array, position), _WORDS)


@_operation(types.void)
def write(builder: Any, array: Any, position: Any, bits: Any) -> None:
    _store(builder, array, position, builder.trunc(bits, ir.VectorType(array.type.pointee, LANES)))


@_operation(types.UniTuple(_BITS, 2))
def read_pairs(builder: Any, array: Any, position: Any) -> Any:
    """Loads sixteen 16-bit or 32-bit elements, as one vector of the even ones and one of the odd."""
    both = _load(builder, array, position, 2 * LANES)
    if array.type.pointee.width == 32:
        return tuple(_shuffle(builder, both, both, range(first, 2 * LANES, 2)) for first in (0, 1))
    words = builder.bitcast(both, _WORDS)
    return builder.and_(words, _WORDS([0xFFFF] * LANES)), builder.lshr(words, _WORDS([16] * LANES))


@_operation(types.void)
def write_pairs(builder: Any, array: Any, position: Any, even: Any, odd: Any) -> None:
    if array.type.pointee.width == 32:
        _store(builder, array, position, _interleave(builder, even, odd, 0, 2 * LANES))
    else:
        _store(builder, array, position, builder.or_(even, builder.shl(odd, _WORDS([16] * LANES))))


def _strided(width: int) -> tuple[Any, Any]:
    """Functions that read and write one integer of `width` bits for each lane, `stride` elements apart."""
    kind = ir.IntType(width)

    def gather(builder: Any, array: Any, position: Any, stride: Any) -> Any:
        lanes = ir.Constant(_WORDS, ir.Undefined)
        for lane, place in enumerate(_steps(builder, position, stride)):
            value = builder.load(_pointer(builder, array, place, kind), align=1)
            lanes = builder.insert_element(lanes, builder.zext(value, _WORD), _WORD(lane))
        return lanes

    def scatter(builder: Any, array: Any, position: Any, stride: Any, bits: Any) -> None:
        for lane, place in enumerate(_steps(builder, position, stride)):
            _store(builder, array, place, builder.trunc(builder.extract_element(bits, _WORD(lane)), kind))

    return _operation(_BITS)(gather), _operation(types.void)(scatter)


gather_bytes, scatter_bytes = _strided(8)
gather_words, scatter_words = _strided(32)


@_operation(types.void)
def transpose_tile(builder: Any, source: Any, start: Any, stride: Any, out: Any, target: Any, out_stride: Any) -> None:
    """Transposes eight rows of eight elements, in three rounds of interleaving."""
    rows = [_load(builder, source, place) for place in _steps(builder, start, stride)]
    half = LANES // 2
    for _ in range(3):
        rows = [
            _interleave(builder, rows[row], rows[row + half], first, LANES)
            for row in range(half)
            for first in (0, half)
        ]
    for place, row in zip(_steps(builder, target, out_stride), rows, strict=True):
        _store(builder, out, place, row)


STACK_FLOATS = 256


@_operation(types.CPointer(types.float32))
def stack_floats(builder: Any) -> Any:
    """Allocates `STACK_FLOATS` floats on the stack, valid until the calling function returns."""
    return cgutils.alloca_once(builder, ir.FloatType(), STACK_FLOATS)


@inline
def as_floats(small: Scalar) -> Scalar:
    """Converts integers below 2^23 to floats, by way of the low bits of 2^23."""
    return floats(small | 150 << 23) - 2.0**23


@inline
def _from_float16(codes: Scalar) -> Scalar:
    magnitude = codes & 0x7FFF
    normal = (magnitude << 13) + where(magnitude < 0x7C00, 112 << 23, 224 << 23)
    subnormal = bits(floats(magnitude | (126 << 23)) - 0.5)
    return floats(where(magnitude < 0x400, subnormal, normal) | (codes & 0x8000) << 16)


@inline
def _to_float16(values: Scalar) -> Scalar:
    magnitude = bits(values) & 0x7FFFFFFF
    normal = min((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00)
    subnormal = bits(floats(magnitude) + 0.5) - (126 << 23)
    codes = where(magnitude > INFINITY_BITS, 0x7E00, where(magnitude < 113 << 23, subnormal, normal))
    return codes | bits(values) >> 16 & 0x8000


@inline
def _to_bfloat16(values: Scalar) -> Scalar:
    raw = bits(values)
    return where(values == values, (raw + 0x7FFF + (raw >> 16 & 1)) >> 16, 0x7FC0)


# widened(array, bits): elements that were read from the array, as float32.
widened = by_carrier(
    float32=lambda array, raw: floats(raw),
    uint16=lambda array, raw: floats(raw << 16),
    int16=lambda array, raw: _from_float16(raw),
)

# narrowed(array, floats): the bits to write to the array.
narrowed = by_carrier(
    float32=lambda array, values: bits(values),
    uint16=lambda array, values: _to_bfloat16(values),
    int16=lambda array, values: _to_float16(values),
)


@inline
def read_widened_pairs(array: Array, position: int) -> Scalar:
    """Loads sixteen floats as float32, in one vector of the even ones and one of the odd."""
    even, odd = read_pairs(array, position)
    return widened(array, even), widened(array, odd)

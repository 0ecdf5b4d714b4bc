"""What the merge kernels need in LLVM itself: a tile of the product whose sums stay in registers, and a root."""

from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic


def _has_wide_registers() -> bool:
    try:
        return bool(llvm.get_host_cpu_features().get("avx512f"))
    except RuntimeError:  # Not every platform reports them.
        return False


# The shape fills half of the vector registers. It decides the speed, and has no bearing on any sum.
TILE_ROWS = 4
TILE_COLUMNS = 64 if _has_wide_registers() else 16
_CACHE_LINE_BITS = 512


def _generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    left, panel, sums = (
        context.make_array(signature.args[position])(context, builder, arguments[position]) for position in (0, 2, 3)
    )
    top = arguments[1]
    column = arguments[4]
    rows, rank = cgutils.unpack_tuple(builder, left.shape)
    _, sums_stride = cgutils.unpack_tuple(builder, sums.shape)
    index = rows.type
    lane = ir.IntType(32)
    vector = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
    fma = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fma.v{TILE_COLUMNS}f32"
    )

    def vector_at(data: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())

    def broadcast(value: Any) -> Any:
        first = builder.insert_element(vector(ir.Undefined), value, lane(0))
        return builder.shuffle_vector(first, first, ir.VectorType(lane, TILE_COLUMNS)(None))

    last = builder.sub(rows, index(1))
    wanted = [builder.add(top, index(row)) for row in range(TILE_ROWS)]
    starts = [builder.mul(builder.select(builder.icmp_signed("<", row, last), row, last), rank) for row in wanted]
    totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in starts]
    with cgutils.for_range(builder, rank) as loop:
        right = builder.load(vector_at(panel.data, builder.mul(loop.index, index(TILE_COLUMNS))), align=4)
        for start, total in zip(starts, totals, strict=True):
            factor = broadcast(builder.load(builder.gep(left.data, [builder.add(start, loop.index)])))
            builder.store(builder.call(fma, [factor, right, builder.load(total)]), total)
    for row, total in enumerate(totals):
        offset = builder.add(builder.mul(index(row), sums_stride), column)
        builder.store(builder.load(total), vector_at(sums.data, offset), align=4)
    return context.get_dummy_value()


def _multiply_tile(typing_context: Any, left: Any, top: Any, panel: Any, sums: Any, column: Any) -> Any:
    """`sums[:, column : column + TILE_COLUMNS] = left[top : top + TILE_ROWS] @ panel`, all float32.

    `panel` is `[rank, TILE_COLUMNS]`, flattened. Rows past the end of `left` repeat its last.
    """
    return numba.void(left, numba.int64, panel, sums, numba.int64), _generate


multiply_tile: Any = intrinsic(_multiply_tile)


def _generate_prefetch(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, arguments[0])
    _, width = cgutils.unpack_tuple(builder, matrix.shape)
    flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # To be read, kept in every cache, and data.
    function = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *(flag.type for flag in flags)])
    prefetch = cgutils.get_or_insert_function(builder.module, function, "llvm.prefetch.p0")
    for row in range(TILE_ROWS):
        start = builder.add(builder.mul(builder.add(arguments[1], width.type(row)), width), arguments[2])
        for column in range(0, TILE_COLUMNS, _CACHE_LINE_BITS // kind.dtype.bitwidth):
            element = builder.gep(matrix.data, [builder.add(start, width.type(column))])
            builder.call(prefetch, [builder.bitcast(element, cgutils.voidptr_t), *flags])
    return context.get_dummy_value()


def _prefetch_tile(typing_context: Any, matrix: Any, top: Any, column: Any) -> Any:
    """Starts fetching a tile into the cache, so that it arrives during the product. It may pass the end."""
    return numba.void(matrix, numba.int64, numba.int64), _generate_prefetch


prefetch_tile: Any = intrinsic(_prefetch_tile)


def _generate_root(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [ir.DoubleType()]), arguments)


# The processor's own instruction. `math.sqrt` would call the C library.
square_root: Any = intrinsic(lambda typing_context, value: (numba.float64(numba.float64), _generate_root))

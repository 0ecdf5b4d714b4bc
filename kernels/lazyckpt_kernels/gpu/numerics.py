"""Building blocks for kernels: positions, bit casts, and exact conversions between float types.

Rounding is done with integer arithmetic. Triton's own FP8 does not compile for sm_80 and rounds
twice on sm_89, and its interpreter gets FP8 and bfloat16 wrong. Bits are held as int32.
"""

import triton.language as tl

from lazyckpt_kernels.gpu.launching import Block, jit

INFINITY_BITS = tl.constexpr(0x7F800000)
E4M3_MAX = tl.constexpr(448.0)
TO_INTEGER = tl.constexpr(1.5 * 2**23)
"""A constant whose addition rounds a float to the nearest even integer, and leaves that in the low bits."""


@jit
def positions(SIZE: tl.constexpr) -> Block:
    """The positions of a 1-D array that this Triton program handles."""
    return tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)


@jit
def tile_corner(COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    """This program's tile of a matrix: a column of row numbers, and the number of the tile along them."""
    ACROSS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    return row[:, None], (tl.program_id(0) % ACROSS).to(tl.int64)


@jit
def tile_positions(COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    """This program's tile of a matrix: a column of row numbers, and a row of column numbers."""
    row, number = tile_corner(COLUMNS, HEIGHT, WIDTH)
    return row, number * WIDTH + tl.arange(0, WIDTH)[None, :]


@jit
def set_flag(flag: Block, condition: Block) -> None:
    """Sets `flag[0]` if any of a tile is true. Programs may race, but all write the same value."""
    tl.store(flag, 1, mask=tl.max(condition.to(tl.int32)) != 0)


@jit
def bits_of(value: Block) -> Block:
    return value.to(tl.int32, bitcast=True)


@jit
def float_of(bits: Block) -> Block:
    return tl.cast(bits, tl.int32).to(tl.float32, bitcast=True)


@jit
def magnitude_bits(value: Block) -> Block:
    """A float's bits without the sign, which order like its magnitude, with infinity and NaN highest."""
    return bits_of(value) & 0x7FFFFFFF


@jit
def divide(dividend: Block, divisor: Block) -> Block:
    """Divides with correct rounding, which Triton's `/` does not."""
    dividend, divisor = tl.broadcast(tl.cast(dividend, tl.float32), tl.cast(divisor, tl.float32))
    return tl.div_rn(dividend, divisor)


@jit
def clamp(value: Block, low: Block, high: Block) -> Block:
    """Clamps as the CPU's lanes do, which turn a NaN into `high`."""
    value = tl.where(value < high, value, high)
    return tl.where(value > low, value, low)


@jit
def pick(tile: Block, is_picked: Block, AXIS: tl.constexpr) -> Block:
    """The one float along an axis that a mask marks, with its bits unchanged. The axis stays, with a length of 1."""
    return float_of(tl.sum(tl.where(is_picked, bits_of(tile), 0), axis=AXIS, keep_dims=True))


@jit
def _evens_then_odds(tiles: Block) -> Block:
    evens: Block = ()
    odds: Block = ()
    for number in tl.static_range(len(tiles)):
        tile = tiles[number]
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1], tile.shape[2] // 2, 2)))
        evens += (even,)
        odds += (odd,)
    return evens + odds


@jit
def unstack(tile: Block) -> Block:
    """A tuple with a matrix for each place along the last of three axes, which is at most 32 long."""
    parts: Block = (tile,)
    for level in tl.static_range(5):
        if tile.shape[2] >> level > 1:
            parts = _evens_then_odds(parts)
    matrices: Block = ()
    for number in tl.static_range(len(parts)):
        matrices += (tl.reshape(parts[number], (tile.shape[0], tile.shape[1])),)
    return matrices


@jit
def from_e4m3(code: Block) -> Block:
    code = code.to(tl.int32)
    # Placed at the bottom of float32's range, subnormals stay subnormal; the product is exact.
    value = float_of(((code & 0x7F) << 20) | ((code & 0x80) << 24)) * 2.0**120
    return tl.where((code & 0x7F) == 0x7F, float_of(0x7FC00000), value)


@jit
def to_e4m3(value: Block) -> Block:
    """Converts to FP8 E4M3, rounding to nearest even and saturating at 448."""
    magnitude = tl.minimum(magnitude_bits(value), 0x43E00000)
    normal = (magnitude + (0x7FFFF - (120 << 23)) + ((magnitude >> 20) & 1)) >> 20
    subnormal = bits_of(float_of(magnitude) + 2.0**14) - (141 << 23)
    code = tl.where(magnitude < (121 << 23), subnormal, normal)
    return (code | ((bits_of(value) >> 24) & 0x80)).to(tl.uint8)


@jit
def _nearest_bfloat16(value: Block) -> Block:
    """Rounds to bfloat16, in the upper half of the result. It keeps a NaN from carrying into the sign."""
    bits = bits_of(value)
    return tl.where(value == value, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)


@jit
def nearest_float16(value: Block) -> Block:
    """Rounds to float16 in a way that AMD's compiler cannot fuse with a product, which loses a zero's sign."""
    magnitude = magnitude_bits(value)
    finite = tl.minimum(magnitude, INFINITY_BITS)
    normal = tl.minimum((finite + (0xFFF - (112 << 23)) + ((finite >> 13) & 1)) >> 13, 0x7C00)
    subnormal = bits_of(float_of(finite) + 0.5) - (126 << 23)
    code = tl.where(magnitude > INFINITY_BITS, 0x7E00, tl.where(finite < (113 << 23), subnormal, normal))
    return (code | ((bits_of(value) >> 16) & 0x8000)).to(tl.int16)


@jit
def widen(stored: Block) -> Block:
    """Converts an array's stored elements to float32."""
    if stored.dtype == tl.uint16:
        value = float_of(stored.to(tl.int32) << 16)
    elif stored.dtype == tl.int16:
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif stored.dtype == tl.uint8:
        value = from_e4m3(stored)
    else:
        tl.static_assert(stored.dtype == tl.float32)
        value = stored
    return value


@jit
def narrow(array: Block, value: Block) -> Block:
    """A float32 rounded to what the array stores."""
    if array.dtype.element_ty == tl.uint16:
        stored = (_nearest_bfloat16(value) >> 16).to(tl.uint16)
    elif array.dtype.element_ty == tl.int16:
        stored = nearest_float16(value)
    elif array.dtype.element_ty == tl.uint8:
        stored = to_e4m3(value)
    else:
        tl.static_assert(array.dtype.element_ty == tl.float32)
        stored = value
    return stored


@jit
def round_like(array: Block, value: Block) -> Block:
    """A float32 rounded to the array's precision, and kept as float32."""
    if array.dtype.element_ty == tl.uint16:
        rounded = float_of(_nearest_bfloat16(value) & -0x10000)
    else:
        rounded = widen(narrow(array, value))
    return rounded


@jit
def load(array: Block, index: Block, inside: Block) -> Block:
    """Elements as float32, and zero where they are not `inside`."""
    return widen(tl.load(array + index, mask=inside, other=0))


@jit
def store(array: Block, index: Block, value: Block, inside: Block) -> None:
    tl.store(array + index, narrow(array, value), mask=inside)


@jit
def store_checked(array: Block, index: Block, value: Block, inside: Block, invalid: Block) -> None:
    """Stores values, and sets `invalid[0]` if any is NaN or infinite."""
    stored = narrow(array, value)
    tl.store(array + index, stored, mask=inside)
    set_flag(invalid, inside & (magnitude_bits(widen(stored)) >= INFINITY_BITS))


@jit
def run_positions(start: Block, left: Block, end: Block, LENGTH: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    """The positions of a stretch of several runs, from a column of starts, and a mask of those before `end`.

    Masks of this form let the compiler keep loads 16 bytes wide.
    """
    step = left + tl.arange(0, WIDTH)[None, :]
    return start + step, (step < LENGTH) & (start + step < end)


@jit
def amax_bits(array: Block, start: Block, end: Block, LENGTH: tl.constexpr, WIDTH: tl.constexpr) -> Block:
    """The largest `magnitude_bits` in each run, as a column."""
    peaks = tl.full((start.shape[0], WIDTH), 0, tl.int32)
    for left in range(0, LENGTH, WIDTH):
        index, inside = run_positions(start, left, end, LENGTH, WIDTH)
        peaks = tl.maximum(peaks, magnitude_bits(load(array, index, inside)))
    return tl.max(peaks, axis=1)[:, None]


@jit
def pack_nibbles(codes: Block, HIGH_FIRST: tl.constexpr) -> Block:
    """Packs each two neighbouring 4-bit codes along a tile's rows into one byte."""
    first, second = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
    return (first << 4 | second if HIGH_FIRST else first | second << 4).to(tl.uint8)


@jit
def unpack_nibbles(pairs: Block, HIGH_FIRST: tl.constexpr) -> Block:
    low = pairs.to(tl.int32) & 0xF
    high = pairs.to(tl.int32) >> 4
    both = tl.join(high, low) if HIGH_FIRST else tl.join(low, high)
    return tl.reshape(both, (pairs.shape[0], pairs.shape[1] * 2))

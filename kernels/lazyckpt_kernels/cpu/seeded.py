"""Random weights. Each is a hash of a key and its own position, so any part of a matrix can be made alone."""

from lazyckpt_kernels.cpu.numerics import Array, Scalar, f32, i32, inline, jit, narrow, u32

GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio: its multiples spread evenly.


@inline
def keyed_hash(counter: Scalar, first_key: Scalar, second_key: Scalar) -> Scalar:
    """MurmurHash3's 32-bit finalizer. The key between its rounds keeps one stream from being a shift of another."""
    bits = u32(u32(counter * u32(GOLDEN)) + first_key)
    bits = u32(u32(bits ^ u32(bits >> u32(16))) * u32(0x85EBCA6B))
    bits = u32(bits + second_key)
    bits = u32(u32(bits ^ u32(bits >> u32(13))) * u32(0xC2B2AE35))
    return u32(bits ^ u32(bits >> u32(16)))


@jit
def uniform(out: Array, first_key: int, second_key: int, top: int, left: int, step: float) -> None:
    """Fills a tile at `(top, left)` of a matrix with uniform random values within ±2^23 times `step`.

    The keys have 32 bits. An element is an odd integer times `step` in float32, rounded to the array's type.
    """
    scale = f32(step)
    for number in range(out.shape[0]):
        row = out[number]
        position = u32(top + number)
        first = keyed_hash(position, u32(first_key), u32(second_key))
        second = keyed_hash(position, u32(second_key), u32(~first_key))
        column = u32(left)
        for index in range(row.size):
            odd = i32(i32(i32(keyed_hash(column, first, second)) >> i32(8)) | i32(1))
            row[index] = narrow(row, f32(odd) * scale)
            column = u32(column + u32(1))

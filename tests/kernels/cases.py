"""Calls of every kernel, for the interpreter, the compiler and a real device. The first of each is its usual one."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.codecs.fp4_grids import Nvfp4Grid
from lazyckpt.formats.codecs.ggml_grids import grid_of
from lazyckpt.formats.codecs.integer_grids import integer_grid
from lazyckpt.graph.dtypes import BFLOAT16
from lazyckpt_kernels import cpu

BF16, F16, F32, F64, U8, I32 = map(np.dtype, ("uint16", "int16", "float32", "float64", "uint8", "int32"))
FLOATS = {BF16: ml_dtypes.bfloat16, F16: np.float16, F32: np.float32}
_MARGIN = 64  # Bytes on both sides of each array, which must stay as they are.


@dataclass
class Out:
    shape: tuple
    dtype: np.dtype
    role: str = "result"
    """Or `flag`; or `refusal`, a flag after which results mean nothing; or `scratch`; or `sums`."""


INVALID, FLAG = Out((1,), I32, "refusal"), Out((1,), I32, "flag")
FAULTS = Out((2,), I32, "refusal")
SURVIVED = Out((3, 64), F64, "sums")
DITHER, NEAREST = np.array([1, 0xDEADBEEF, 0x8000001F], np.int64), np.zeros(3, np.int64)


def _random(*seed):
    return np.random.default_rng([0, *seed])


def stored(values, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(FLOATS[dtype]).view(dtype)


def normal(shape, dtype, scale=0.02, seed=0):
    return stored(_random(seed, *shape).standard_normal(shape) * scale, dtype)


def awkward(shape, dtype, run=None):
    """Finite. Each `run` of elements is ordinary, full of ties, zero, one-sided, subnormal, huge or widely spread."""
    random, size, info = _random(*shape), int(np.prod(shape)), ml_dtypes.finfo(FLOATS[dtype])
    run = run or shape[-1]
    values = random.standard_normal((-(-size // run), run))
    tiny, huge = float(info.smallest_subnormal), float(info.max)
    for number, row in enumerate(values):
        kinds = (
            row * 0.02,
            np.round(row * 8) / 4 * 2.0 ** (number % 5),
            row * 0,
            np.abs(row),
            np.round(row * 2) * tiny,
            np.clip(row, -1, 1) * huge / 2,
            np.tanh(row) * 2.0 ** random.uniform(np.log2(tiny), 4, run),
            row * tiny * 2.0 ** random.integers(24),
            -np.abs(row) * 300,
        )
        values[number] = kinds[number % len(kinds)]
    return stored(values.reshape(-1)[:size].reshape(shape), dtype)


def spoiled(shape, value):
    values = normal(shape, F32)
    values.reshape(-1)[-2] = value
    return stored(values, BF16)


def codes(*shape, dtype=U8):
    info = np.iinfo(dtype)
    return _random(*shape).integers(info.min, info.max, shape, dtype, endpoint=True)


def one(value):
    return np.array([value], F32)


def starts_of(matrix):
    """Rows far enough apart that their positions pass 32 bits."""
    return np.arange(len(matrix), dtype=np.int64) * (2**29 - 3) + 5


def _dense():
    every = np.arange(1 << 16).astype(BF16)
    edges = (every.astype("u4")[::3, None] << 16 | np.array([0x0FFF, 0x1000, 0x3000, 0x8000, 0x8001], "u4")).view(F32)
    for source, dtype in (
        *((every, F16), (every, F32), (every.view(F16), BF16), (every.view(F16), F32)),
        *((edges.reshape(-1), BF16), (edges.reshape(-1), F16), (every[:256].astype(U8), BF16), (every[:1], F16)),
    ):
        yield "dense.cast", source, Out(source.shape, dtype), FLAG
    for source, dtype in ((edges, BF16), (edges, F16), (every.reshape(2, -1), F16), (awkward((18, 300), F32), F16)):
        for dither in (DITHER, NEAREST):
            yield "dense.round_runs", source, dither, starts_of(source), Out(source.shape, dtype), FLAG


def _fp8():
    for weight in (
        *(awkward((9, 4096), BF16), awkward((9, 4200), F16), awkward((45, 77), F32), normal((1, 1), BF16)),
        *(spoiled((3, 40), np.nan), spoiled((3, 40), -np.inf)),
    ):
        rows, out = weight.shape[:1], Out(weight.shape, U8)
        yield "fp8.encode_rows", weight, 2.0**-7, out, Out(rows, weight.dtype), INVALID
        yield "fp8.encode_rows_multiplied", weight, out, Out(rows, F32), INVALID
    for weight, height, width, power_of_two in (
        (normal((128, 256), BF16), 128, 128, False),
        (awkward((19, 70), BF16, 140), 2, 48, True),
        (awkward((19, 30), F32, 60), 2, 128, False),
        (awkward((9, 5000), F16, 15000), 3, 4500, False),
        (spoiled((3, 40), np.nan), 16, 16, False),
    ):
        grid = Out((-(-weight.shape[0] // height), -(-weight.shape[1] // width)), F32)
        yield "fp8.encode_blocks", weight, height, width, power_of_two, Out(weight.shape, U8), grid, INVALID
    for values, grid, block, first_row, divide, dtype in (
        (codes(1, 32, 512), (1, 1, 4), (128, 128), 0, False, BF16),
        (codes(3, 21, 70), (3, 6, 3), (4, 24), 3, False, F16),
        (codes(1, 9, 4100), (1, 9, 1), (1, 4100), 0, True, F32),
        (normal((1, 1, 5), F32), (1, 1, 1), (1, 5), 0, False, BF16),
    ):
        yield "fp8.decode", values, awkward(grid, F32, 1), *block, first_row, divide, Out(values.shape, dtype)


def _fp4():
    for weight in (*(awkward((160 * 32,), dtype, 32) for dtype in FLOATS), spoiled((32,), np.nan)):
        out = Out((weight.size // 2,), U8)
        for round_up in (False, True):
            yield "fp4.encode_mx", weight, round_up, out, Out((weight.size // 32,), U8), INVALID
        yield "fp4.row_amax", weight.reshape(-1, 32), Out((weight.size // 32,), F32), INVALID
    for dtype in (BF16, F16):  # An amax at every quarter of every power of two, or finer.
        peaks = np.arange(0, 0x7F80 if dtype == BF16 else 0x7C00, 32).astype(dtype)
        weight = np.outer(peaks, np.arange(32) == 5).astype(dtype).reshape(-1)
        for round_up in (False, True):
            yield "fp4.encode_mx", weight, round_up, Out((weight.size // 2,), U8), Out(peaks.shape, U8), INVALID
    yield "fp4.row_amax", awkward((3, 4500), BF16), Out((3,), F32), INVALID
    for dtype, overall in ((BF16, 2688 / 3.1), (F16, 1.0), (F32, 2.0**-118), (BF16, 2.0**126)):
        weight = awkward((304 * 16,), dtype, 16)
        yield "fp4.encode_nv", weight, one(overall), Out((304 * 8,), U8), Out((304,), U8)
    scales = np.arange(272).astype(U8)
    for dtype in FLOATS:
        yield "fp4.decode_mx", codes(272 * 16), scales, Out((272 * 32,), dtype)
        yield "fp4.decode_nv", codes(272 * 8), scales, one(771.3), dtype != F16, Out((272 * 16,), dtype)
    for batch, groups, columns in ((2, 3, 144), (1, 1, 8)):
        shape, packed, grid = (batch, groups * 32, columns), (batch, columns, groups * 16), (batch, columns, groups)
        weight = np.ascontiguousarray(awkward((batch, columns, groups * 32), BF16, 32).transpose(0, 2, 1))
        yield "fp4.encode_mx_transposed", weight, Out(packed, U8), Out(grid, U8), INVALID
        yield "fp4.decode_mx_transposed", codes(*packed), codes(*grid), Out(shape, BF16)
    yield "fp4.encode_mx_transposed", spoiled(shape, np.inf), Out(packed, U8), Out(grid, U8), INVALID


def _nf4():
    table = np.sort(np.append(np.tanh(normal((13,), F32, 1)), [-1, 0, 1])).astype(F32)
    bounds = (table[1:] + table[:-1]) / 2
    for weight, block in (
        *((awkward((80 * 64,), BF16, 64), 64), (awkward((20 * 48 + 7,), F16, 48), 48)),
        *((awkward((3 * 8192 + 1,), F32, 8192), 8192), (stored([0.0], BF16), 64), (spoiled((128,), np.nan), 64)),
    ):
        packed, count = (-(-weight.size // 2),), -(-weight.size // block)
        yield "nf4.encode", weight, block, bounds, Out(packed, U8), Out((count,), F32), INVALID
        yield "nf4.decode", codes(*packed), awkward((count,), F32, 1), block, table, Out(weight.shape, weight.dtype)
    for weight in (awkward((3, 4096), BF16, 64), awkward((5, 100), F32, 64), spoiled((1, 64), np.inf)):
        yield "nf4.block_maxima", weight, 64, Out((len(weight), -(-weight.shape[1] // 64)), F32), INVALID
    yield "nf4.sum_groups", np.abs(awkward((3, 600), F32, 1)) / F32.type(1e9), Out((3, 3), F64)
    absmax = np.abs(normal((700,), F32))
    absmax[256:512] = 0.015
    yield "nf4.encode_scales", absmax, one(0.015), codes(1 << 16), Out((700,), U8), Out((3,), F32)
    yield "nf4.decode_scales", codes(4200), normal((256,), F32), normal((17,), F32), 256, one(0.1), Out((4200,), F32)
    values = normal((3, 300 * 32 - 16), F32)
    values[0, :64], values[2] = 0, 0.5
    weight = stored(values, BF16)
    widened = np.pad(weight.view(FLOATS[BF16]).astype(F32), ((0, 0), (0, 16)))
    absmax = np.abs(widened).reshape(3, 300, 32).max(axis=2)
    means = absmax.mean(axis=1).astype(FLOATS[BF16]).astype(F32)
    yield "nf4.round_trip", weight, 32, absmax, means, bounds, table, Out(weight.shape, BF16)


def _integer():
    for weight, across, bits, asymmetric in (
        (awkward((9, 512), BF16, 128), 4, 4, False),
        (awkward((9, 4200), BF16), 1, 8, False),
        (awkward((27, 36), F16, 12), 3, 4, True),
        (awkward((27, 64), BF16, 32), 2, 4, True),
        (awkward((27, 13), F32), 1, 4, False),
        (awkward((27, 13), F32), 1, 8, True),
        (spoiled((2, 8), np.nan), 1, 4, True),
        (stored([[6e4, -6e4]], F16), 1, 4, True),
    ):
        (rows, columns), grid = weight.shape, (len(weight), across)
        outputs = Out((rows, -(-columns * bits // 32) * 4), U8), Out(grid, weight.dtype), Out(grid, U8)
        yield "integer.encode", weight, bits, asymmetric, 2.0**-7, *outputs, INVALID
    for rows, bits in ((32, 4), (13, 8), (1, 4)):
        yield "integer.pack_rows", codes(rows, 48) >> (8 - bits), bits, Out((-(-rows * bits // 32), 48), I32)
    for bits, interleaved, increment in ((4, False, 0), (4, True, 0), (4, False, 0x11111111), (3, False, 0), (8, 0, 1)):
        out = Out((32, 48), U8)
        yield "integer.unpack_rows", codes(bits, 48, dtype=I32), bits, interleaved, increment, out, FLAG
    for bits in (2, 3, 8):
        yield "integer.unpack_columns", codes(5, 44 * bits), bits, Out((5, 352), U8)
    for values, bits, columns, scale_type, offset, factor, block, first_row, dtype in (
        (codes(16, 256), 4, 512, BF16, 0, 1.0, (1, 128), 0, BF16),
        (codes(9, 8), 4, 13, F16, 8, 1.0, (4, 6), 3, F32),
        (codes(3, 4200, dtype="int8"), 8, 4200, F32, 0, 1 / 127, (1, 4200), 0, F16),
    ):
        grid = -(-(first_row + len(values)) // block[0]), -(-columns // block[1])
        scales, zeros = awkward(grid, scale_type, 1), codes(*grid, dtype=values.dtype) >> (8 - bits)
        out = Out((len(values), columns), dtype)
        yield "integer.decode", values, bits, scales, zeros, offset, factor, *block, first_row, out
    scales, zeros, groups = awkward((16, 5), F16, 1), codes(16, 5) >> 4, codes(304).astype(I32) % 5
    for bits, numbers in ((4, groups), (8, groups), (4, groups + 1), (4, groups - (1 << 30))):
        spare, out = Out((2, 5), F32, "scratch"), Out((16, 304), F16)
        yield (
            "integer.decode_indexed",
            codes(16, 38 * bits),
            bits,
            scales,
            zeros,
            8 - bits,
            numbers,
            spare,
            out,
            INVALID,
        )
    yield "integer.decode_interleaved", codes(2, 608, dtype=I32), scales, zeros, 128, Out((16, 608), F16)


def _lora():
    for weight, rank, dtype in (
        *((normal((48, 256), BF16), 16, BF16), (awkward((37, 131), F32), 5, F32)),
        *((awkward((9, 20), F16), 1, F16), (spoiled((1, 8), np.nan), 2, BF16)),
    ):
        rows, columns = weight.shape
        factors = normal((rows, rank), F32, 1), normal((rank, columns), dtype, 1)
        scratch = Out((64 * rank,), F32, "scratch"), Out((4, 64), F32, "scratch")
        results = Out(weight.shape, dtype), INVALID, FLAG, SURVIVED
        for scale, dither, every in ((0.3, DITHER, 40), (0.3, NEAREST, 1), (0.0, DITHER, 2)):
            rounding = dither, starts_of(weight), (np.arange(rows) % every == 0).astype(U8)
            yield "lora.merge", weight, *factors, scale, *rounding, *scratch, *results
    for values, dtype in ((normal((16, 256), F32), BF16), (normal((11, 700), F32), F32), (np.zeros((1, 3), F32), F16)):
        (rows, columns), out = values.shape, Out(values.shape, dtype)
        yield "lora.normalize_rows", values, normal((rows,), F32, 1), Out((64,), F64, "scratch"), out, INVALID
        yield "lora.column_squares", values, 4, Out((-(-rows // 4), columns), F64)
        yield "lora.scale_columns", values, normal((columns,), F32, 1), out, INVALID
    yield "lora.scale_columns", np.ones((1, 3), F32), np.full(3, 7e4, F32), Out((1, 3), F16), INVALID
    yield "lora.alignment", *(normal((9008,), BF16, seed=seed) for seed in range(3)), Out((4, 64), F64, "sums")
    yield "lora.survival", *(normal((9008,), F32, seed=seed) for seed in range(3)), SURVIVED
    yield "lora.survival", normal((99,), BF16), normal((99,), F32, seed=1), normal((99,), BF16, seed=2), SURVIVED


def _recode():
    for shape, dtype, bits, block, top in (
        ((8, 512), BF16, 0, (1, 512), 448),
        ((9, 70), F32, 0, (4, 48), 448),
        ((27, 96), BF16, 4, (1, 32), 7),
        ((5, 1100), F16, 8, (1, 1100), 127),
    ):
        grid = -(-shape[0] // block[0]), -(-shape[1] // block[1])
        packed = shape[0], shape[1] // (2 if bits == 4 else 1)
        values = normal(shape, F32, 1) * normal(shape, F32, 0.3, seed=1)
        moved = values + normal(shape, F32, 0.3, seed=2) ** 3 * (codes(*shape) > 50)
        old = np.full(grid, 1 / top, F32)
        old[0, 0] = 0
        fresh = stored(np.exp(normal(grid, F32, 0.4) - 0.2) / top, dtype)
        given = stored(values, dtype), stored(moved, dtype), old, codes(*packed), fresh, *block, bits, 1.2
        results = Out(block[1:], U8, "scratch"), Out(packed, U8), Out(grid, dtype)
        yield "recode.round_codes", *given, DITHER, starts_of(values), *results


def _search():
    def importance(weight):
        return np.exp(normal(weight.shape[1:], F32, 2.0))

    for weight, across, bits, asymmetric in (
        (awkward((9, 128), BF16, 32), 4, 4, False),
        (awkward((27, 36), F16, 12), 3, 4, True),
        (awkward((27, 13), F32), 1, 4, False),
        (awkward((27, 13), BF16), 1, 8, True),
        (spoiled((2, 8), np.nan), 1, 4, False),
    ):
        rows, columns = weight.shape
        grid = rows, across
        results = Out((rows, -(-columns * bits // 32) * 4), U8), Out(grid, weight.dtype), Out(grid, U8), INVALID
        yield "search.integers", weight, importance(weight), bits, asymmetric, 2.0**-7, *results
    for weight, overall in (
        *((awkward((45, 96), BF16, 16), 1536 / 3.1), (awkward((18, 64), F16, 32), 1.0)),
        *((awkward((18, 64), F32, 32), 2.0**-118), (spoiled((1, 32), np.inf), 1.0)),
    ):
        rows, columns = weight.shape
        given, out = (weight, importance(weight)), Out((rows, columns // 2), U8)
        yield "search.nvfp4", *given, one(overall), out, Out((rows, columns // 16), U8), INVALID
        yield "search.mxfp4", *given, out, Out((rows, columns // 32), U8), INVALID


def k_blocks(count):
    """Blocks of 256 whose sub-blocks are ordinary, full of ties, zero, one-sided, all alike, tiny or widely spread."""
    random = _random(count)
    values = random.standard_normal((count, 8, 32))
    for number, block in enumerate(values):
        kinds = (
            *(block * 0.02, np.round(block * 2) / 4, block * 0, np.abs(block), block * 0 - 0.25, block * 1e-41),
            *(block * 1e-16, block * 2.0 ** random.uniform(-30, 4, block.shape), (block > 2) * block - 1e-9),
        )
        own = random.integers(len(kinds), size=8) if number % 2 else np.full(8, number // 2 % len(kinds))
        values[number] = np.stack(kinds)[own, range(8)]
    return values.astype(F32).reshape(-1)


def ggml_k_call(name, weights, importance):
    kind = getattr(ggml_types, name)
    kernel = "ggml_k.encode_centred" if name in ("Q3_K", "Q6_K") else "ggml_k.encode_with_minimums"
    blocks = Out((len(weights) // 256, kind.size), U8)
    return kernel, weights, importance, kind.layout.code_bits, kind.layout.strip_table, blocks, FAULTS


def _ggml_k():
    none, importance = np.zeros(0, F32), np.exp(normal((512,), F32, 2.0)) * (np.arange(512) % 300 > 40)
    for name in ("Q4_K", "Q2_K", "Q5_K", "Q3_K", "Q6_K"):
        yield ggml_k_call(name, k_blocks(18), none)
        yield ggml_k_call(name, k_blocks(18)[: (16 if name in ("Q4_K", "Q5_K") else 8) * 256], importance)
    for name, value in (("Q2_K", 2e8), ("Q3_K", np.inf), ("Q3_K", 1e7)):
        yield ggml_k_call(name, spoiled((256,), value).view(FLOATS[BF16]).astype(F32), none)


def gptq_call(grid, columns, candidates=None):
    """Rows 0 to 2 are zero, all alike and tiny. `candidates` keeps so many of the grid's, to save time."""
    weights = normal((32, columns), F32)
    weights[0], weights[1], weights[2] = 0, 0.25, weights[2] * 1e-6
    feedback = np.triu(normal((columns, columns), F32, 0.1), 1) + np.eye(columns, dtype=F32)
    pivots = np.exp(normal((columns,), F32, 1.0))
    whole = np.pad(weights, ((0, 0), (0, -columns % (256 if 256 % grid.group == 0 else 1))))
    units = grid.units(whole, np.ones(whole.shape[1], F32), 3000.0)[:, : columns // grid.group].transpose(1, 2, 0)
    low, high, table, numbers, has_zero_point, tried = grid.kernel_settings()
    settings = low, high, table, numbers, has_zero_point, tried[:: -(-len(tried) // (candidates or len(tried)))].copy()
    results = Out((grid.group, 32), F32, "scratch"), *[Out((columns, 32), F32)] * 2, Out(units.shape, F32)
    return "gptq.round_tile", weights.T.copy(), feedback, pivots, *settings, units.copy(), *results


def _gptq():
    yield gptq_call(integer_grid(4, 32, BFLOAT16, has_zeros=False), 192, 6)
    yield gptq_call(integer_grid(4, 12, BFLOAT16, has_zeros=True), 24, 16)
    yield gptq_call(integer_grid(8, 1, BFLOAT16, has_zeros=False), 3, 1)
    yield gptq_call(Nvfp4Grid(), 32)
    for kind in (ggml_types.Q2_K, ggml_types.Q6_K, ggml_types.Q4_1, ggml_types.IQ4_NL):
        yield gptq_call(grid_of(kind, "w"), 32, 7)


def _seeded():
    yield "seeded.uniform", Out((16, 512), BF16), 0xDEADBEEF, 1, 0, 0, 3e-9
    yield "seeded.uniform", Out((3, 4100), F32), 16, 0xFFFFFFFF, 2**32 - 2, 2**31 - 9, 1e-7
    yield "seeded.uniform", Out((1, 1), F16), 0, 2**31, 1, 1, 1e-7


CASES = {}
for _family in (_dense, _fp8, _fp4, _nf4, _integer, _lora, _recode, _search, _ggml_k, _gptq, _seeded):
    for _name, *_arguments in _family():
        CASES.setdefault(_name, []).append(_arguments)


def _framed(argument):
    """An array's bytes between two margins. Results start as a pattern, so that one left unwritten shows."""
    if isinstance(argument, Out):
        size = int(np.prod(argument.shape)) * argument.dtype.itemsize
        body = np.full(size, 0x5A if argument.role == "result" else 0, U8)
    else:
        body = np.ascontiguousarray(argument).reshape(-1).view(U8)
    return np.pad(body, _MARGIN, constant_values=0xA5)


def call(function, arguments, device=None):
    """Gives the framed bytes of each array afterwards. Without a torch `device`, `function` gets NumPy arrays."""
    frames, given = {}, list(arguments)
    for position, argument in enumerate(arguments):
        if isinstance(argument, Out | np.ndarray):
            frame, dtype = _framed(argument), argument.dtype
            if device:
                import torch  # The emulated machines have none.

                frame, dtype = torch.from_numpy(frame).to(device), getattr(torch, dtype.name)
            frames[position], given[position] = frame, frame[_MARGIN:-_MARGIN].view(dtype).reshape(argument.shape)
    function(*given)
    return {position: frame.cpu().numpy() if device else frame for position, frame in frames.items()}


def assert_like_cpu(name, function, device):
    for number, arguments in enumerate(CASES[name]):
        expected, found = call(cpu.kernel(name), arguments), call(function, arguments, device)
        assert_same_results(arguments, found, expected, f"{name}, call {number}")


def assert_same_results(arguments, found, expected, call_label):
    """Compares what `call` gave twice for the same arguments."""
    roles = [argument.role if isinstance(argument, Out) else "input" for argument in arguments]
    refused = any(role == "refusal" and expected[place][_MARGIN:-_MARGIN].any() for place, role in enumerate(roles))
    for position, frame in found.items():
        argument, role, label = arguments[position], roles[position], f"{call_label}, argument {position}"
        assert (frame[:_MARGIN] == 0xA5).all() and (frame[-_MARGIN:] == 0xA5).all(), f"{label}: wrote outside"
        ours, theirs = (item[_MARGIN:-_MARGIN].view(argument.dtype) for item in (frame, expected[position]))
        if role == "sums":
            totals = [item.reshape(argument.shape).sum(axis=1) for item in (ours, theirs)]
            np.testing.assert_allclose(*totals, rtol=1e-12, err_msg=label)
        elif role != "scratch" and not (refused and role == "result"):
            _assert_same_bits(ours, theirs, label)


def _assert_same_bits(ours, theirs, label):
    bits = f"u{ours.itemsize}"
    differs = ours.view(bits) != theirs.view(bits)
    if ours.dtype in (F16, F32):  # The pipeline leaves a chunk with such a NaN to the CPU.
        differs &= ~(np.isnan(ours.view(FLOATS[ours.dtype])) & np.isnan(theirs.view(FLOATS[ours.dtype])))
    places = np.flatnonzero(differs)
    assert not places.size, f"{label}: {places.size} differ; at {places[0]}, {ours[places[0]]} for {theirs[places[0]]}"

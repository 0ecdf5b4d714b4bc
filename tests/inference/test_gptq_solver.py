"""GPTQ's rounding of one block of rows, against the papers' algorithms in float64 and the formats' own decoders."""

import numpy as np
import pytest
import torch

from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.codecs.mlx_affine import Affine
from lazyckpt.formats.codecs.mxfp4 import Mxfp4
from lazyckpt.formats.codecs.nvfp4 import Nvfp4
from lazyckpt.formats.conventions.gguf import Ggml
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32
from lazyckpt.graph.peek import peek
from lazyckpt.graph.stored import constant
from lazyckpt.inference.gptq.curvature import InputHessian, InputSet
from lazyckpt.inference.gptq.solver import round_block
from lazyckpt.model import Dense, Format, Quantized
from lazyckpt.model.grids import ScalarGrid, candidates
from lazyckpt.namings.arrangements import Arrangement

ROWS, COLUMNS = 72, 512
_SCALAR_TYPES = "Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS IQ4_NL Q4_0 Q4_1 Q5_0 Q5_1 Q8_0"
CODECS = {
    **{name: Ggml(Arrangement(), (getattr(ggml_types, name),)) for name in _SCALAR_TYPES.split()},
    **{f"mlx {bits}": Affine(bits, group) for bits, group in ((2, 32), (3, 64), (4, 64), (5, 64), (6, 128), (8, 64))},
    **{
        f"int{bits} {group} {has_zeros}": Integers.packed(bits, group, has_zeros=has_zeros)
        for bits, group in ((4, 32), (4, 128), (4, 256), (4, None), (8, 64), (8, None))
        for has_zeros in (False, True)
    },
    "nvfp4": Nvfp4(),
    "mxfp4": Mxfp4(),
}
BY_THEIR_ENCODER = {name: Ggml(Arrangement(), (getattr(ggml_types, name),)) for name in ("IQ3_S", "IQ2_XS", "MXFP4")}


def correlated(count, width, seed):
    """Vectors that mostly lie in a few directions, with channels of very different sizes."""
    generator = torch.Generator().manual_seed(seed)
    few = torch.randn(count, 24, generator=generator) @ torch.randn(24, width, generator=generator)
    sizes = (0.5 * torch.randn(width, generator=generator)).exp()
    return (torch.randn(count, width, generator=generator) + 0.5 * few) * sizes


INPUTS = correlated(4096, COLUMNS, 0)
GRADIENTS = correlated(4096, ROWS, 1)
WEIGHTS = (0.03 * torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(2))).bfloat16().float()


def hessian_of(inputs):
    return InputHessian(InputSet({}, [lambda: inputs], len(inputs), 1.0), inputs.square().mean(0), torch.device("cpu"))


HESSIAN = hessian_of(INPUTS)


def dense(weights, dtype):
    return Dense("w", constant(weights.numpy().astype(dtype.numpy), dtype))


def decoded(codec, parts, shape):
    weight = Quantized("w", shape, Format("", codec, None, ()), tuple(parts), ())
    return torch.from_numpy(peek(weight.decode(FLOAT32)))


def by_gptq(codec, weights=WEIGHTS, dtype=BFLOAT16, output_hessian=None, grid=None, hessian=HESSIAN):
    grid = grid or codec.grids(dense(weights, dtype))[0]
    inputs, ones = np.arange(COLUMNS), np.ones(COLUMNS, np.float32)
    columns = hessian.columns(inputs, ones, grid.group, by_column=isinstance(grid, ScalarGrid))
    scale = np.array([(grid.global_range or 1) / max(weights.abs().max(), 1e-9)], np.float32)
    arrays = round_block(weights.clone(), grid, columns, output_hessian, float(scale[0]) if grid.global_range else 1.0)
    parts = [
        constant(np.ascontiguousarray(one), kind) for one, (_, kind) in zip(arrays, grid.layout(COLUMNS), strict=True)
    ]
    shared = [constant(scale, FLOAT32)] if grid.global_range else []
    return decoded(codec, [*grid.parts(parts), *shared], weights.shape)


def loss(rounded, gradients=None):
    outputs = (WEIGHTS - rounded) @ INPUTS.T
    return float((outputs if gradients is None else gradients[:512] @ outputs).square().mean())


@pytest.mark.parametrize("name", CODECS)
def test_what_is_packed_decodes_to_far_better_outputs_than_the_formats_own_encoder_gives(name):
    codec = CODECS[name]
    (parts,) = codec.encode([dense(WEIGHTS, FLOAT16)])
    assert loss(by_gptq(codec, dtype=FLOAT16)) < 0.4 * loss(decoded(codec, parts, WEIGHTS.shape))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.sweep) for name in ("IQ3_S", "IQ2_XS")] + ["MXFP4"]
)
def test_errors_pass_between_the_groups_that_ggmls_encoder_rounds(name):
    codec = BY_THEIR_ENCODER[name]
    (parts,) = codec.search([dense(WEIGHTS, FLOAT32)], [[constant(INPUTS.square().mean(0).numpy(), FLOAT32)]])
    assert loss(by_gptq(codec)) < 0.8 * loss(decoded(codec, parts, WEIGHTS.shape))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32])
@pytest.mark.parametrize("name", CODECS)
def test_rows_of_zeros_of_one_value_and_of_tiny_values_come_back(name, dtype):
    weights = WEIGHTS[:5].clone()
    weights[0], weights[1], weights[2], weights[3, :256] = 0, 0.25, -0.25, 0
    weights[4] *= 1e-6
    errors = (by_gptq(CODECS[name], weights, dtype) - weights).square().mean(1).sqrt()
    assert (errors < torch.tensor([1e-6, 0.04, 0.04, 0.015, 1e-4])).all()


def test_under_given_scales_it_rounds_as_the_paper_does():
    """The paper's algorithm, with its inverse Hessian."""
    codec = Integers.packed(4, None, has_zeros=False)
    (grid,) = codec.grids(dense(WEIGHTS, FLOAT32))
    columns = HESSIAN.columns(np.arange(COLUMNS), np.ones(COLUMNS, np.float32), grid.group, by_column=True)
    steps = torch.from_numpy(grid.units(WEIGHTS.numpy(), columns.pivots[columns.order.argsort()], 1)[:, 0, 0]).double()
    order = torch.from_numpy(columns.order[::-1].copy())
    factor = torch.linalg.cholesky(torch.linalg.inv(HESSIAN._gram.double()[order][:, order]), upper=True)
    remaining = WEIGHTS.double()[:, order]
    expected = torch.empty_like(remaining)
    for place, column in enumerate(order):
        expected[:, column] = (remaining[:, place] / steps).round().clamp(-8, 7) * steps
        error = (remaining[:, place] - expected[:, column]) / factor[place, place]
        remaining[:, place:] -= torch.outer(error, factor[place, place:])
    # A value that float32 rounds to the other side changes the rest of its row.
    assert ((by_gptq(codec, dtype=FLOAT32) - expected).abs() < steps[:, None] / 100).all(1).double().mean() > 0.9


def test_trying_scales_within_the_loop_gains_on_the_plain_one():
    codec = CODECS["mlx 3"]
    (plain,) = codec.grids(dense(WEIGHTS, BFLOAT16))
    plain.candidates = candidates([1])
    assert loss(by_gptq(codec)) < 0.85 * loss(by_gptq(codec, grid=plain))


def test_passing_errors_between_rows_gains_where_the_outputs_gradients_are_correlated():
    codec = CODECS["Q4_K"]
    with_feedback = by_gptq(codec, output_hessian=GRADIENTS.T @ GRADIENTS)
    assert loss(with_feedback, GRADIENTS) < 0.85 * loss(by_gptq(codec), GRADIENTS)


def test_in_mxfp4_a_quiet_input_does_not_get_huge_weights_to_make_up_for_a_loud_one():
    inputs = INPUTS.clone()
    inputs[:, 7] *= 100
    inputs[:, 300] = inputs[:, 7] / 100
    errors = (by_gptq(CODECS["mxfp4"], hessian=hessian_of(inputs)) - WEIGHTS).abs()
    assert (errors.amax(1) <= 0.75 * WEIGHTS.abs().amax(1)).all()


@pytest.mark.parametrize("name", ["MXFP4", pytest.param("IQ3_S", marks=pytest.mark.sweep)])
def test_an_attention_sink_does_not_spoil_what_ggmls_encoder_rounds(name):
    inputs = INPUTS.clone()
    inputs[0, :3] = 1e5
    codec = BY_THEIR_ENCODER[name]
    (parts,) = codec.search([dense(WEIGHTS, FLOAT32)], [[constant(inputs.square().mean(0).numpy(), FLOAT32)]])
    assert loss(by_gptq(codec, hessian=hessian_of(inputs))) < 1.2 * loss(decoded(codec, parts, WEIGHTS.shape))


def test_an_attention_sink_does_not_swamp_the_other_inputs():
    inputs = INPUTS.clone()
    inputs[0, :3] = 1e5
    ordinary, with_sink = (one.unexplained[3:] / one.unexplained[3:].median() for one in (HESSIAN, hessian_of(inputs)))
    assert torch.allclose(with_sink, ordinary, rtol=0.1)
    assert torch.allclose(HESSIAN.unexplained, 1 / torch.linalg.inv(HESSIAN._gram).diagonal(), rtol=1e-3)

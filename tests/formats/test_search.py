"""Searched scales, against trying every candidate in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from lazyckpt import Checkpoint, RefusedError
from tests.support import assert_same_bits, computed, read_tensors, weights, write_checkpoint

NAME = "model.layers.0.mlp.down_proj.weight"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def searched(folder, weight, importance, format, **options):
    write_checkpoint(folder / "model", {NAME: weight})
    tensors = {f"{NAME}.importance": importance, "amax": torch.ones(1), "tokens": torch.ones(1, dtype=torch.int64)}
    save_file(tensors, folder / "importance.safetensors", {"lazyckpt.calibration": "1"})
    return Checkpoint.open(folder / "model").quantize(format, calibration=folder / "importance.safetensors", **options)


def group_errors(rounded, weight, importance, size):
    return ((rounded.double() - weight.double()).square() * importance).unflatten(1, (-1, size)).sum(2)


def through_integers(weight, steps, half):
    return (weight / steps).round().clamp(-half, half - 1) * steps


def through_e2m1(weight, steps):
    return _E2M1[((weight / steps).abs()[..., None] - _E2M1).abs().argmin(-1)] * weight.sign() * steps


def candidates(format, weight, quantized):
    """The group size, and the weight under each scale that the manual says is tried."""
    size = {"nvfp4": 16}.get(format, 32)
    amax = weight.abs().unflatten(1, (-1, size)).amax(2).repeat_interleave(size, 1)
    if format == "mxfp4":
        return size, [
            through_e2m1(weight.double(), 2 ** (amax.double().log2().floor() + shift)) for shift in (-3, -2, -1)
        ]
    if format == "nvfp4":
        overall = quantized[f"{NAME}_global_scale"].torch()
        usual = (amax.float() / 6 * overall).to(torch.float8_e4m3fn).view(torch.uint8).long()
        return size, [through_e2m1(weight.double(), _E4M3[usual + shift] / overall) for shift in range(-1, 7)]
    half, stride = (8, 1 / 30) if format == "int4" else (128, 1 / 256)
    usual = amax / (half - 0.5)
    scales = [(usual.float() * (1 + shift * stride)).to(weight.dtype).double() for shift in range(-12, 4)]
    return size, [through_integers(weight.double(), steps, half) for steps in scales]


@settings(max_examples=24)
@given(
    format=st.sampled_from(["int4", "int8", "nvfp4", "mxfp4"]),
    rows=st.integers(1, 9),
    scale=st.sampled_from([1e-6, 0.02, 300.0]),
    seed=st.integers(0, 99),
)
def test_each_group_gets_the_best_of_its_candidates(tmp_path_factory, format, rows, scale, seed):
    weight = weights(rows, 96, seed=seed, dtype=torch.float32, scale=scale)
    importance = weights(96, seed=seed + 1, dtype=torch.float32, scale=2).exp()
    quantized = searched(tmp_path_factory.mktemp("search"), weight, importance, format)
    size, tried = candidates(format, weight, quantized)
    least = torch.stack([group_errors(rounded, weight, importance, size) for rounded in tried]).amin(0)
    found = group_errors(quantized.dequantize("float32")[NAME].torch(), weight, importance, size)
    torch.testing.assert_close(found, least, rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("format", "options"),
    [("int4", {}), ("int4", {"asymmetric": True}), ("int4", {"group_size": -1}), ("nvfp4", {}), ("mxfp4", {})],
)
def test_it_beats_rounding_whatever_the_cap_and_keeps_zeros(tmp_path, format, options, dtype):
    weight = weights(700, 1024, dtype=dtype)
    weight[3] = 0
    importance = weights(1024, seed=1, dtype=torch.float32, scale=2).exp()
    quantized = searched(tmp_path, weight, importance, format, **options)
    nearest = Checkpoint.open(tmp_path / "model").fake_quantize(format, **options)[NAME].torch()
    found = quantized.dequantize()[NAME].torch()
    assert (
        group_errors(found, weight, importance, 1024).sum()
        < 0.97 * group_errors(nearest, weight, importance, 1024).sum()
    )
    assert not found[3].any()
    assert (quantized[f"{NAME}_scale"].torch().float() > 0).all()
    quantized.save(tmp_path / "out", max_memory=quantized.explain().min_memory)
    assert_same_bits(read_tensors(tmp_path / "out"), computed(quantized))


@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4"])
def test_a_weight_that_is_not_finite_is_refused(tmp_path, format):
    weight = weights(4, 64)
    weight[2, 40] = torch.inf
    with pytest.raises(RefusedError, match="NaN or infinity"):
        searched(tmp_path, weight, torch.ones(64), format).save(tmp_path / "out")

import math

import pytest
import torch

from lazyckpt import Checkpoint
from lazyckpt.cli import main
from tests.support import weights, write_checkpoint

TENSORS = {f"layers.{n}.fc.weight": weights(300, 257, seed=n) for n in range(8)} | {
    "zeros": torch.zeros(4),
    "mask": torch.tensor([0, -torch.inf, torch.nan]),
    "steps": torch.tensor(2**40),
    "empty": torch.zeros(0, 2),
}
LAST = "layers.7.fc.weight"


@pytest.fixture
def reference(tmp_path):
    return write_checkpoint(tmp_path / "reference", TENSORS)


def test_the_figures_equal_torchs(reference):
    quantized = Checkpoint.open(reference).quantize("fp8")
    comparison = quantized.verify(reference)
    ours, theirs = quantized.dequantize()[LAST].torch().double().flatten(), TENSORS[LAST].double().flatten()
    metrics = comparison.tensors[LAST]
    assert comparison.ok and sorted(comparison.tensors) == sorted(TENSORS)
    assert metrics.cosine == pytest.approx(torch.cosine_similarity(ours, theirs, dim=0).item(), rel=1e-12)
    assert metrics.mean_absolute_error == pytest.approx((ours - theirs).abs().mean().item(), rel=1e-12)
    assert metrics.max_absolute_error == (ours - theirs).abs().max().item()
    assert metrics.relative_error == pytest.approx(((ours - theirs).norm() / theirs.norm()).item(), rel=1e-12)
    assert not quantized.verify(reference, min_cosine=0.99999)
    assert quantized.verify(quantized.dequantize()).overall.max_absolute_error == 0


def with_nan(tensor):
    tensor = tensor.clone()
    tensor[-1, -1] = torch.nan
    return tensor


@pytest.mark.parametrize(
    ("change", "key", "reason"),
    [
        ({LAST: None}, LAST, "missing"),
        ({"more": torch.ones(1)}, "more", "extra"),
        ({LAST: TENSORS[LAST].T.contiguous()}, LAST, "has shape [257, 300]"),
        ({LAST: with_nan(TENSORS[LAST])}, LAST, "NaN"),
        ({LAST: TENSORS[LAST].flip(0)}, LAST, "cosine"),
        ({LAST: TENSORS[LAST] * 0}, LAST, "cosine"),
        ({LAST: TENSORS[LAST].double() * -1e200}, LAST, "cosine"),
        ({"steps": TENSORS["steps"] + 1}, "steps", "whole numbers"),
    ],
)
def test_one_bad_tensor_fails(tmp_path, reference, change, key, reason):
    tensors = {name: tensor for name, tensor in (TENSORS | change).items() if tensor is not None}
    comparison = Checkpoint.open(write_checkpoint(tmp_path / "other", tensors)).verify(reference)
    assert not comparison
    assert list(comparison.failures) == [key]
    assert reason in comparison.failures[key]


def changed(tensor, index, factor):
    tensor = tensor.clone()
    tensor[index] *= factor
    return tensor


def verified(folder, ours, theirs, **options):
    sides = [write_checkpoint(folder / side, {"w": tensor}) for side, tensor in (("ours", ours), ("theirs", theirs))]
    return Checkpoint.open(sides[0]).verify(sides[1], **options)


TALL = weights(9000, 64)


@pytest.mark.parametrize(
    ("index", "factor", "reason"),
    [
        (..., 1000, "1e+03 times the size"),
        (..., 0.8, "0.8 times the size"),
        (slice(100), 0, "[0, :] is zero, and the reference is not (the first of at least 100"),
        (8999, 0, "[8999, :] is zero"),
        (4096, 2, "[4096, :] is 2 times the size"),
        (7, 0.5, "[7, :] is 0.5 times the size"),
        (7, -1, "near [7, "),
        ((5000, slice(32, 48)), 2, "near [5000, 32]"),
        ((5000, slice(32, 48)), 0.5, "near [5000, 32]"),
        ((5000, slice(32, 48)), 0, "near [5000, 32]"),
    ],
)
def test_damage_that_cosine_cannot_see_fails_and_is_located(tmp_path, index, factor, reason):
    assert reason in verified(tmp_path, changed(TALL, index, factor), TALL).failures["w"]


@pytest.mark.parametrize(
    ("shape", "index", "place"),
    [((140000,), slice(4096, 8192), "the stretch from [4096]"), ((256, 8, 3, 3), 5, "the stretch from [5, 0, 0, 0]")],
)
def test_damage_is_found_in_tensors_without_rows(tmp_path, shape, index, place):
    tensor = weights(*shape)
    assert place in verified(tmp_path, changed(tensor, index, 0), tensor).failures["w"]


def test_a_size_that_is_a_little_off_is_warned_about(tmp_path):
    comparison = verified(tmp_path, TALL * 1.1, TALL)
    assert comparison.ok and "w passed, but is over 5% off in size" in comparison.warnings[0]


def test_a_row_that_underflows_in_a_narrower_type_is_no_damage(tmp_path):
    tensor = changed(TALL, 3, 1e-8)
    assert not tensor.half()[3].any() and verified(tmp_path, tensor.half(), tensor)


def rounded(tensor, levels):
    """To evenly spaced levels in blocks of 16, about as llama.cpp's smallest types do."""
    blocks = tensor.float().view(-1, 16)
    low = blocks.amin(1, keepdim=True)
    step = (blocks.amax(1, keepdim=True) - low) / (levels - 1)
    return (((blocks - low) / step).round() * step + low).view(tensor.shape)


@pytest.mark.parametrize("levels", [3, 4, 5])
def test_the_default_cosine_gives_way_to_coarse_values_and_a_given_one_does_not(tmp_path, levels):
    coarse = rounded(TALL, levels)
    assert verified(tmp_path, coarse, TALL) and verified(tmp_path, TALL, coarse)
    assert "cosine" in verified(tmp_path, coarse, TALL, min_cosine=0.98).failures["w"]
    assert "[11, :] is zero" in verified(tmp_path, changed(coarse, 11, 0), TALL).failures["w"]


def test_a_block_that_a_search_clipped_passes_from_either_side_and_a_doubled_one_fails(tmp_path):
    block = (0, slice(16, 32))
    original = changed(TALL, block, 2).view(-1, 128)
    clipped = rounded(changed(original, block, 0.55), 8)
    assert verified(tmp_path, clipped, original) and verified(tmp_path, original, clipped)
    assert "near [0, 16]" in verified(tmp_path, changed(rounded(original, 8), block, 2), original).failures["w"]


def test_noise_or_pruning_as_large_as_two_bit_rounding_fails(tmp_path):
    for other in (TALL + 0.3 * weights(9000, 64, seed=1), TALL * (TALL.abs() > 0.015)):
        assert "below 0.98" in verified(tmp_path, other, TALL).failures["w"]


def test_identical_tensors_are_counted_and_max_error_limits_the_others(tmp_path, reference, capsys):
    tuned = write_checkpoint(tmp_path / "tuned", TENSORS | {LAST: TENSORS[LAST] + weights(300, 257, scale=2e-4)})
    comparison = Checkpoint.open(tuned).verify(reference)
    assert comparison.ok and comparison.identical == comparison.to_dict()["identical"] == 11
    assert "11 of 12 tensors are identical." in str(comparison)
    for limit, status in (("0", 1), ("0.009", 1), ("0.011", 0), ("-1", 2), ("nan", 2)):
        assert main(["verify", str(tuned), str(reference), f"--max-error={limit}"]) == status
    assert main(["verify", str(reference), str(reference), "--max-error", "0"]) == 0
    assert main(["verify", str(reference), "--max-error", "0"]) == 2
    assert "needs a REFERENCE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        ((2**53 + 1, torch.int64), (2**53, torch.int64), 1),
        ((2**64 - 1, torch.uint64), (2**64 - 1000, torch.uint64), 999),
        ((2**64 - 1, torch.uint64), (-1, torch.int64), 2.0**64),
        ((-(2**63), torch.int64), (1 - 2**63, torch.int64), 1),
        ((-5, torch.int8), (-5, torch.int64), 0),
        ((True, torch.bool), (1, torch.uint64), 0),
    ],
)
def test_integers_compare_exactly(tmp_path, ours, theirs, difference):
    comparison = verified(tmp_path, *(torch.tensor([0, value], dtype=dtype) for value, dtype in (ours, theirs)))
    assert comparison.ok == (difference == 0)
    assert comparison.overall.max_absolute_error == difference == 2 * comparison.overall.mean_absolute_error


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("exponent", [-1030, -1000, -600, 0, 600, 1020])
def test_float64_has_the_same_figures_over_its_whole_range(tmp_path, exponent):
    theirs = changed(weights(64, 64, dtype=torch.float64, scale=1), slice(32), 0.25)
    ours = theirs + weights(64, 64, dtype=torch.float64, seed=1, scale=0.01)
    scale = math.ldexp(1, exponent)
    comparison = verified(tmp_path, ours * scale, theirs * scale)
    assert comparison.ok
    assert comparison.overall.relative_error == pytest.approx(((ours - theirs).norm() / theirs.norm()).item())
    assert comparison.overall.mean_absolute_error / scale == pytest.approx((ours - theirs).abs().mean().item())
    assert not verified(tmp_path, changed(ours, 40, 0) * scale, theirs * scale)
    assert not verified(tmp_path, -theirs * scale, theirs * scale)


def test_a_limit_of_zero_sees_the_least_difference_beside_the_greatest_value(tmp_path):
    ours, theirs = (torch.tensor([1.7e308, last], dtype=torch.float64) for last in (5e-324, 0))
    assert verified(tmp_path, ours, theirs).identical == 0
    assert not verified(tmp_path, ours, theirs, max_error=0)


def test_the_figures_do_not_depend_on_threads_or_memory(tmp_path):
    limits = ({"threads": 1}, {"threads": 3, "max_memory": "160MiB"})
    first, second = (verified(tmp_path, changed(rounded(TALL, 16), 5000, 2), TALL, **each) for each in limits)
    assert first.to_dict() == second.to_dict()

import pytest
import torch

from lazyckpt import Checkpoint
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


def test_a_wrong_scale_which_cosine_cannot_see_is_warned_about(tmp_path, reference):
    scaled = write_checkpoint(tmp_path / "other", TENSORS | {LAST: TENSORS[LAST] * 64})
    assert LAST in Checkpoint.open(scaled).verify(reference).warnings[0]

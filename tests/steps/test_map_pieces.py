"""`map` sees pieces of tensors, and says so when that changes the result."""

import pytest
import torch

from lazyckpt import Checkpoint, HazardError, LazyCkptWarning
from tests.support import assert_same_bits, read_tensors, weights, write_checkpoint


def zero_last_rows(rows):
    rows[-3:] = 0
    return rows


def zero_first_row(rows):
    rows[0] = 0
    return rows


def zero_distant_rows(rows):
    rows[2000:] = 0
    return rows


def zero_last_columns(rows):
    rows[..., -3:] = 0
    return rows


DEPENDENT = [
    zero_last_rows,
    zero_first_row,
    lambda rows: rows - rows.mean(),
    lambda rows: rows / rows.abs().max(),
    lambda rows: rows.flip(0),
    lambda rows: rows.cumsum(0),
]


def mapped(folder, shape, function):
    return Checkpoint.open(write_checkpoint(folder / "in", {"w": weights(*shape)})).map(function)


@pytest.mark.parametrize("function", DEPENDENT)
@pytest.mark.parametrize("shape", [(3000, 300), (16, 8), (4, 16, 8)])
def test_a_function_that_depends_on_its_piece_is_refused_on_small_models_too(tmp_path, function, shape):
    checkpoint = mapped(tmp_path, shape, function)
    with pytest.raises(HazardError, match=r"depends on which rows it gets together.*Use apply"):
        checkpoint.save(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    with pytest.warns(LazyCkptWarning, match="depends on which rows it gets together"):
        report = checkpoint.save(tmp_path / "out", allow="map-pieces")
    assert len(report.warnings) == 1


def test_a_function_that_names_rows_beyond_its_piece_is_refused(tmp_path):
    with pytest.raises(HazardError, match="depends on which rows"):
        mapped(tmp_path, (3000, 300), zero_distant_rows).save(tmp_path / "out")


def test_reading_one_tensor_is_refused_too(tmp_path):
    with pytest.raises(HazardError, match="zero_last_rows depends on which rows"):
        mapped(tmp_path, (3000, 300), zero_last_rows)["w"].torch()


@pytest.mark.parametrize("shape", [(3000, 300), (16, 8), (4, 16, 8), (9,), (1, 8)])
@pytest.mark.parametrize(
    "function",
    [
        torch.neg,
        torch.log,
        zero_last_columns,
        lambda rows: rows.float() / rows.float().norm(dim=-1, keepdim=True),
        lambda rows: rows.float().softmax(-1),
    ],
)
def test_a_function_of_each_row_gives_the_whole_tensors_result_without_a_warning(tmp_path, shape, function):
    assert not mapped(tmp_path, shape, function).save(tmp_path / "out").warnings
    assert_same_bits(read_tensors(tmp_path / "out")["w"], function(weights(*shape)).bfloat16())


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows + torch.randn_like(rows),
        lambda rows: rows.float() @ weights(300, 300, dtype=torch.float32),
    ],
)
def test_noise_and_the_order_of_sums_are_no_cause_for_a_warning(tmp_path, function):
    assert not mapped(tmp_path, (3000, 300), function).save(tmp_path / "out").warnings

"""How much of the delta is left after a merge into dense weights."""

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning
from tests.storage.test_resuming import SHARDS, stop_before_publishing
from tests.support import read_tensors, weights, write_checkpoint
from tests.transforms.lora.by_hand import pair, write_adapter

pytestmark = pytest.mark.filterwarnings("error::lazyckpt.LazyCkptWarning")

WEIGHT = weights(300, 1100)
LIGHT = pair("a", 300, 1100, scale=0.002)


@pytest.fixture
def base(tmp_path):
    return Checkpoint.open(write_checkpoint(tmp_path / "base", {"a.weight": WEIGHT}))


def true_figures(base, adapter, output):
    before = WEIGHT.double()
    wanted = base.lora_merge(adapter, dtype="float32")["a.weight"].torch().double()
    stored = read_tensors(output)["a.weight"].double()
    delta = wanted - before
    return {
        "delta_survived": float((delta * (stored - before)).sum() / delta.square().sum()),
        "error_relative_to_delta": float((stored - wanted).norm() / delta.norm()),
    }


@pytest.mark.parametrize("dora", [False, True])
def test_a_light_delta_in_bfloat16_is_warned_of_and_the_remedy_keeps_it(base, tmp_path, dora):
    magnitudes = {"a.lora_magnitude_vector": WEIGHT.float().norm(dim=1)} if dora else {}
    adapter = write_adapter(tmp_path / "adapter", LIGHT | magnitudes, use_dora=dora)
    with pytest.warns(LazyCkptWarning, match=r"to bfloat16 kept \d\d% of the adapter's delta.*--dtype\) float16"):
        report = base.lora_merge(adapter).save(tmp_path / "out")
    assert report.measurements[0] == pytest.approx(true_figures(base, adapter, tmp_path / "out"), rel=1e-6)
    assert report.measurements[0]["delta_survived"] < 0.7

    report = base.lora_merge(adapter, dtype="float16").save(tmp_path / "wider")
    assert report.measurements[0] == pytest.approx(true_figures(base, adapter, tmp_path / "wider"), rel=1e-6)
    assert report.measurements[0]["delta_survived"] > 0.95


def test_a_strong_delta_is_measured_without_a_warning_whatever_the_chunks(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", pair("a", 300, 1100, scale=0.05))
    job = base.lora_merge(adapter)
    for name, cap in (("small", job.explain().min_memory), ("large", "4GiB")):
        report = job.save(tmp_path / name, max_memory=cap)
        assert report.measurements[0] == pytest.approx(true_figures(base, adapter, tmp_path / name), rel=1e-6)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("cause", ["factor", "alpha", "strength"])
def test_a_delta_of_zero_is_warned_of(base, tmp_path, cause, quantized):
    factors = LIGHT | {"a.lora_B.weight": torch.zeros(300, 2)} if cause == "factor" else LIGHT
    adapter = write_adapter(tmp_path / "adapter", factors, lora_alpha=0 if cause == "alpha" else 4)
    if quantized:
        base = base.quantize("fp8", include="a.weight")
    with pytest.warns(LazyCkptWarning, match="delta is zero"):
        base.lora_merge(adapter, strength=0 if cause == "strength" else 1).save(tmp_path / "out")


def test_a_delta_that_is_lost_before_it_is_quantized_again_is_warned_of(tmp_path):
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", {"a.weight": torch.ones(300, 1100).bfloat16()}))
    job = base.quantize("fp8", include="a.weight").lora_merge(write_adapter(tmp_path / "adapter", LIGHT))
    with pytest.warns(LazyCkptWarning, match="kept 0% of the adapter's delta.*dequantize.*--dtype"):
        assert job.save(tmp_path / "out").measurements[1]["delta_survived"] == 0


def test_each_of_two_merges_is_measured_by_itself(base, tmp_path):
    strong = write_adapter(tmp_path / "strong", pair("a", 300, 1100, scale=0.05))
    job = base.lora_merge(strong).lora_merge(write_adapter(tmp_path / "light", LIGHT))
    with pytest.warns(LazyCkptWarning, match="kept") as caught:
        first, second = job.save(tmp_path / "out").measurements
    assert len(caught) == 1
    assert first["delta_survived"] > 0.99 > 0.7 > second["delta_survived"]


def test_a_resumed_job_reports_what_its_first_run_measured(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", LIGHT)
    stop_before_publishing(base.lora_merge(adapter), tmp_path / "out")
    with pytest.warns(LazyCkptWarning, match="kept"):
        report = base.lora_merge(adapter).save(tmp_path / "out", **SHARDS)
    assert report.resumed_files
    assert report.measurements[0] == pytest.approx(true_figures(base, adapter, tmp_path / "out"), rel=1e-6)

"""How much of the delta is left after a merge, and after the steps that follow it."""

import warnings

import pytest
import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tests.steps.lora.by_hand import PREFIX, on_every_linear, pair, write_adapter
from tests.storage.hub.conftest import hub  # noqa: F401
from tests.storage.stopping import SHARDS, stop_before_publishing
from tests.support import assert_same_bits, llama_tensors, read_tensors, weights, write_checkpoint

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


def assert_refused(job, output, message):
    with pytest.raises(RefusedError, match=f"{message}.*--allow lost-delta"):
        job.save(output)
    assert not output.exists()


@pytest.mark.parametrize("dora", [False, True])
def test_nearest_loses_a_light_delta_in_bfloat16_and_the_remedies_keep_it(base, tmp_path, dora):
    magnitudes = {"a.lora_magnitude_vector": WEIGHT.float().norm(dim=1)} if dora else {}
    adapter = write_adapter(tmp_path / "adapter", LIGHT | magnitudes, use_dora=dora, lora_alpha=2)
    job = base.lora_merge(adapter, rounding="nearest")
    assert_refused(
        job, tmp_path / "out", r"to bfloat16 kept \d\d% of the adapter's delta.*--rounding.*--dtype\) float16"
    )
    with pytest.warns(LazyCkptWarning, match="Allowed: lost-delta"):
        report = job.save(tmp_path / "out", allow="lost-delta")
    assert report.measurements[0] == pytest.approx(true_figures(base, adapter, tmp_path / "out"), rel=1e-6)

    for name, options in (("wider", {"dtype": "float16"}), ("stochastic", {})):
        report = base.lora_merge(adapter, **options).save(tmp_path / name)
        figures = true_figures(base, adapter, tmp_path / name)
        assert report.measurements[0] == pytest.approx(figures, rel=0.1)
        assert figures["delta_survived"] > 0.9


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_a_strong_delta_is_measured_without_a_warning_whatever_the_chunks(base, tmp_path, rounding):
    adapter = write_adapter(tmp_path / "adapter", pair("a", 300, 1100, scale=0.05))
    job = base.lora_merge(adapter, rounding=rounding)
    small = job.save(tmp_path / "small", max_memory=job.explain().min_memory).measurements[0]
    assert job.save(tmp_path / "large", max_memory="4GiB").measurements[0] == pytest.approx(small, rel=1e-9)
    tolerance = 1e-6 if rounding == "nearest" else 0.1  # Stochastic rounding is measured on a sample of the rows.
    assert small == pytest.approx(true_figures(base, adapter, tmp_path / "small"), rel=tolerance)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("cause", ["factor", "alpha", "strength"])
def test_a_delta_of_zero_is_refused(base, tmp_path, cause, quantized):
    factors = LIGHT | {"a.lora_B.weight": torch.zeros(300, 2)} if cause == "factor" else LIGHT
    adapter = write_adapter(tmp_path / "adapter", factors, lora_alpha=0 if cause == "alpha" else 4)
    if quantized:
        base = base.quantize("fp8", include="a.weight")
    job = base.lora_merge(adapter, strength=0 if cause == "strength" else 1)
    assert_refused(job, tmp_path / "out", "delta is zero")


def test_a_delta_of_zero_in_another_input_of_a_merge_is_refused(base, tmp_path):
    strong = base.lora_merge(write_adapter(tmp_path / "strong", pair("a", 300, 1100)))
    untrained = base.lora_merge(write_adapter(tmp_path / "untrained", LIGHT, lora_alpha=0))
    assert_refused(strong.merge(untrained), tmp_path / "out", "delta is zero")


def test_a_delta_that_is_lost_before_it_is_quantized_again_is_refused(tmp_path):
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", {"a.weight": torch.ones(300, 1100).bfloat16()}))
    job = base.quantize("fp8", include="a.weight").lora_merge(write_adapter(tmp_path / "a", LIGHT), rounding="nearest")
    assert_refused(job, tmp_path / "out", "kept 0% of the adapter's delta.*dequantize.*--dtype")


def test_each_of_two_merges_is_measured_by_itself(base, tmp_path):
    strong = write_adapter(tmp_path / "strong", pair("a", 300, 1100, scale=0.05))
    job = base.lora_merge(strong).lora_merge(write_adapter(tmp_path / "light", LIGHT), rounding="nearest")
    with pytest.warns(LazyCkptWarning, match="kept") as caught:
        first, second = job.save(tmp_path / "out", allow="lost-delta").measurements
    assert len(caught) == 1
    assert first["delta_survived"] > 0.99 > 0.7 > second["delta_survived"]


def test_a_resumed_job_reports_what_its_first_run_measured(base, tmp_path):
    job = base.lora_merge(write_adapter(tmp_path / "adapter", LIGHT))
    stop_before_publishing(job, tmp_path / "out")
    report = job.save(tmp_path / "out", **SHARDS)
    assert report.resumed_files
    assert report.measurements[0] == pytest.approx(job.save(tmp_path / "fresh").measurements[0], rel=1e-9)


@pytest.mark.parametrize("lost_in", ["lora_merge", "cast", "another input"])
def test_a_lost_delta_is_still_refused_when_the_job_resumes_from_inputs_that_have_moved(tmp_path, lost_in):
    def job(folder):
        base, adapter = Checkpoint.open(folder / "base"), folder / "adapter"
        if lost_in == "cast":
            return base.lora_merge(adapter, dtype="float32").cast("bfloat16")
        merged = base.lora_merge(adapter, rounding="nearest")
        return merged if lost_in == "lora_merge" else base.merge(merged)

    first, second = tmp_path / "first", tmp_path / "second"
    write_checkpoint(first / "base", {"a.weight": WEIGHT})
    write_adapter(first / "adapter", LIGHT, lora_alpha=2)
    assert_refused(job(first), tmp_path / "out", "kept")
    first.rename(second)
    assert_refused(job(second), tmp_path / "out", "kept")
    with pytest.warns(LazyCkptWarning, match="Allowed: lost-delta"):
        assert job(second).save(tmp_path / "out", allow="lost-delta").resumed_files


@pytest.mark.parametrize("step", ["quantize", "fake_quantize"])
def test_a_later_step_reports_its_own_figures_under_its_name(base, tmp_path, step):
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", pair("a", 300, 1100, scale=0.01)))
    with warnings.catch_warnings(action="ignore"):
        report = getattr(merged, step)("fp8", include="a.weight").save(tmp_path / "out")
    wanted, stored = merged["a.weight"].torch().double(), Checkpoint.open(tmp_path / "out")
    stored = (stored.dequantize() if step == "quantize" else stored)["a.weight"].torch().double()
    delta = wanted - WEIGHT.double()
    survived = float((delta * (stored - WEIGHT.double())).sum() / delta.square().sum())
    error = float((stored - wanted).norm() / delta.norm())
    first, later = report.measurements
    assert later["is_sample"] and later["delta_survived"] == pytest.approx(survived, rel=1e-4)
    assert first["error_relative_to_delta"] < later["error_relative_to_delta"] == pytest.approx(error, rel=1e-4)
    assert "Measured after lora_merge, delta survived: " in str(report)
    assert f"Measured after {step} (on a sample of weights), error relative to delta: {error:.4g}" in str(report)


def test_chains_that_are_merged_with_each_other_keep_their_own_figures(base, tmp_path):
    merged = base.lora_merge(write_adapter(tmp_path / "adapter", pair("a", 300, 1100, scale=0.01)))
    fine = merged.fake_quantize("fp8", include="a.weight")
    coarse = merged.fake_quantize("int4", include="a.weight", group_size=-1)
    alone = fine.save(tmp_path / "alone").measurements[1]
    assert fine.merge(coarse).save(tmp_path / "both").measurements[1] == pytest.approx(alone, rel=1e-6)


@pytest.mark.parametrize("lost_in", ["lora_merge", "cast"])
def test_a_delta_that_one_base_loses_is_not_hidden_by_bases_that_keep_it(hub, tmp_path, lost_in):  # noqa: F811
    adapter = write_adapter(tmp_path / "adapter", LIGHT, lora_alpha=2)

    def chain(name, weight):
        hub.add(f"org/{name}", write_checkpoint(tmp_path / name, {"a.weight": weight}))
        base = Checkpoint.open(f"org/{name}")
        if lost_in == "cast":
            return base.lora_merge(adapter, dtype="float32").cast("bfloat16")
        return base.lora_merge(adapter, rounding="nearest")

    job = chain("small", WEIGHT / 4096).merge(chain("large", WEIGHT))
    assert_refused(job, tmp_path / "out", "kept")


def decoded(checkpoint, format, step="quantize"):
    """Through a format and back. What loaders make of that format is beside the point."""
    with warnings.catch_warnings(action="ignore"):
        return getattr(checkpoint, step)(format).dequantize()


@pytest.fixture
def tuning(tmp_path):
    """A Llama whose widths suit every format, and a function that merges a light adapter into such a model."""
    tensors, config = llama_tensors(hidden=256, layers=1)
    adapter = write_adapter(tmp_path / "adapter", on_every_linear(tensors, scale=0.004))
    model = Checkpoint.open(write_checkpoint(tmp_path / "llama", tensors, config))
    return model, lambda base, **options: base.lora_merge(adapter, **options)


@pytest.mark.parametrize(
    "format", ["fp8", "fp8-block", "int4", "int8", "nvfp4", "mxfp4", "nf4", "q4_k_m", "q2_k", "mlx"]
)
def test_quantizing_after_a_merge_into_dense_weights_needs_no_flag_and_gives_the_same_bytes(tuning, tmp_path, format):
    model, tuned = tuning
    tuned(model).save(tmp_path / "dense")
    decoded(tuned(model), format).save(tmp_path / "chained")
    decoded(Checkpoint.open(tmp_path / "dense"), format).save(tmp_path / "apart")
    assert_same_bits(read_tensors(tmp_path / "chained"), read_tensors(tmp_path / "apart"))


@pytest.mark.parametrize("step", ["quantize", "fake_quantize"])
@pytest.mark.parametrize("format", ["fp8-block", "nf4", "mxfp4", "q4_0"])
def test_returning_to_the_levels_that_the_base_lay_on_is_refused(tuning, tmp_path, format, step):
    model, tuned = tuning
    model.fake_quantize(format).save(tmp_path / "rounded")  # Once it is saved, only its values show that.
    job = decoded(tuned(Checkpoint.open(tmp_path / "rounded")).cast("float32"), format, step)
    assert_refused(job, tmp_path / "out", f"{step} kept only")


def test_a_later_cast_that_erases_the_delta_is_refused(tuning, tmp_path):
    model, tuned = tuning
    wide = tuned(model, dtype="float32", strength=0.3)
    assert_refused(wide.cast("bfloat16"), tmp_path / "out", "cast kept only")
    assert wide.cast("float16").save(tmp_path / "finer").warnings == []


def test_the_delta_of_a_merge_of_models_is_followed_too(tuning, tmp_path):
    model, tuned = tuning
    rounded = model.fake_quantize("mxfp4")
    job = tuned(rounded).merge(method="task_arithmetic", base=rounded).fake_quantize("mxfp4")
    assert_refused(job, tmp_path / "out", "fake_quantize kept only")


def test_clipping_is_not_taken_for_the_loss_of_a_delta_along_the_weights(tuning, tmp_path):
    model, _ = tuning
    wide = model.cast("float32")
    grown = wide.map(lambda rows: rows * 1.002 + torch.sin(rows * 1e4) * 5e-5)
    assert wide.merge(grown, weights=[0, 1]).fake_quantize("q2_k").save(tmp_path / "out").warnings == []


def test_stacked_experts_are_followed_into_their_single_matrices(tmp_path):
    experts = "model.layers.0.mlp.experts"
    stacks = {f"{experts}.gate_up_proj": weights(3, 128, 128), f"{experts}.down_proj": weights(3, 128, 64)}
    base = Checkpoint.open(write_checkpoint(tmp_path / "base", stacks, {"model_type": "qwen3_moe"}))
    factors = pair(PREFIX + experts, 128, 64, rank=6, scale=0.004)
    adapter = write_adapter(tmp_path / "a", factors, target_parameters=["down_proj"], peft_version="0.19.1")
    job = decoded(base.fake_quantize("mxfp4").lora_merge(adapter), "mxfp4")
    assert_refused(job, tmp_path / "out", "quantize kept only")

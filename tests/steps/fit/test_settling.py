"""`quantize(fit=)` from data, whose choice waits for the model to run."""

import gc

import pytest

from benchmarks import fit_plans
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.inference.gptq.work import GptqWork
from tests.inference.support import random_ids, saved
from tests.support import read_files

IDS = random_ids()
FIRST_PASS = "the calibration"


class Stopped(BaseException):
    pass


def fitted(source, family="gguf", **options):
    return Checkpoint.open(source).quantize(family, **{"fit": "5bpw", "calibration": IDS, **options})


def test_planning_runs_nothing_and_counts_both_passes(source, runs, scratch):
    checkpoint = fitted(source).with_config({"max_position_embeddings": 64})
    plan = checkpoint.explain()
    assert checkpoint and repr(checkpoint) and checkpoint.describe() and checkpoint.check() is not None
    first = Checkpoint.open(source).calibrate(IDS).explain()
    second = Checkpoint.open(source).quantize("q4_k_m", method="gptq", calibration=IDS).explain()
    assert plan.operations == pytest.approx(first.operations + second.operations)
    assert plan.predicted_kl is None and "are provisional" in str(plan)
    assert runs == [] and not list(scratch.rglob("values"))


def test_a_llama_of_70_billion_weights_needs_at_most_16_gib(tmp_path):
    needs = fit_plans.needs_of(fit_plans.MODELS["Llama 3 70B"](tmp_path / "model"))
    assert 2 * 4 * 28672**2 < needs.memory <= 16 * 2**30, "it must hold down_proj's Hessian, and a factor of it"
    assert needs.output_bytes == pytest.approx(70.55e9 * 4.5 / 8, rel=0.01)
    assert needs.times.endswith(" minutes at 20 TFLOP/s (a GPU)"), "a GPU does the rounding too"


def test_a_search_from_data_gives_the_bytes_of_one_from_its_saved_calibration(source, calibration, tmp_path):
    def chain(given):
        settings = {"eos_token_id": [2]}
        checkpoint = fitted(source, "mlx", calibration=given, method="search").with_config(settings)
        checkpoint = checkpoint.keep_layers(iter([0, 1]))
        settings["eos_token_id"].append(3)  # After the call, so it must not count.
        return checkpoint

    assert read_files(saved(chain(IDS), tmp_path / "a")) == read_files(saved(chain(calibration), tmp_path / "b"))


def test_a_save_refuses_what_it_can_before_the_first_pass(source, tmp_path, runs, monkeypatch):
    (tmp_path / "taken.gguf").write_text("someone's")
    with pytest.raises(RefusedError, match="overwrite"):
        fitted(source).save(tmp_path / "taken.gguf")
    with pytest.raises(RefusedError, match="max_memory"):
        fitted(source).save(tmp_path / "out.gguf", max_memory="32MiB")
    monkeypatch.setattr("lazyckpt.storage.scratch.free_bytes", lambda: 1000)
    with pytest.raises(RefusedError, match="are free"):
        fitted(source).save(tmp_path / "out.gguf")
    assert runs == []


def test_the_destination_is_held_during_the_first_pass(source, tmp_path):
    def progress(done, total):
        with pytest.raises(RefusedError, match="nother"):
            Checkpoint.open(source).save(tmp_path / "out.gguf")
        raise Stopped

    with pytest.raises(Stopped):
        fitted(source).save(tmp_path / "out.gguf", progress=progress)
    assert [path.name for path in tmp_path.iterdir()] == ["assets"]


def test_an_interrupted_job_keeps_its_first_pass_and_a_finished_one_runs_nothing(source, tmp_path, runs, scratch):
    def stop_in_gptq(done, total):
        if len(runs) == 2:
            raise Stopped

    path = tmp_path / "out.gguf"
    with pytest.raises(Stopped):
        fitted(source).save(path, progress=stop_in_gptq, threads=1)
    gc.collect()
    report = fitted(source).save(path, threads=1)
    assert runs == [(FIRST_PASS, 1), ("GPTQ", 1), ("GPTQ", 1)]
    predicted = report.plan.predicted_kl
    del report
    gc.collect()
    assert not list(scratch.rglob("values"))

    assert "has already written" in str(fitted(source).explain(path))
    again = fitted(source).save(path)
    assert (again.resumed_files, again.plan.predicted_kl, len(runs)) == (("out.gguf",), predicted, 3)
    with pytest.raises(RefusedError, match="overwrite"):
        fitted(source, fit="6bpw").save(path)

    dense = Checkpoint.open(source)
    by_search = fitted(source, method="search")
    assert Checkpoint.open(path).evaluate(dense, IDS).kl < 0.7 * by_search.evaluate(dense, IDS).kl


def test_several_sizes_share_one_calibrations_pass_and_can_share_gptqs(source, runs):
    dense = Checkpoint.open(source)
    calibration = dense.calibrate(IDS)
    models = [dense.quantize("gguf", fit=size, calibration=calibration)._settled() for size in ("4bpw", "6bpw")]
    first, second = (work for model in models for work in model.sources if isinstance(work, GptqWork))
    assert runs == [(FIRST_PASS, None)]
    assert first.can_serve(second)


def test_verify_settles_it_under_its_own_limits_and_a_read_under_the_default(source, runs):
    assert fitted(source, method="search").verify(source, threads=1)
    assert fitted(source, method="search")["lm_head.weight"].numpy().any()
    assert runs == [(FIRST_PASS, 1), (FIRST_PASS, None)]


def test_a_model_without_a_head_is_refused(tmp_path):
    from tools.transformers_loading import save_tiny

    encoder = Checkpoint.open(save_tiny("bert", tmp_path / "bert"))
    with pytest.raises(RefusedError, match="has no head"):
        encoder.quantize("compressed-tensors", fit="8bpw", calibration=IDS)

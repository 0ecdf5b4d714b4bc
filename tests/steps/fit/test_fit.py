"""`quantize(fit=)` from a saved calibration: the size, the prediction, and what is refused."""

import json
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from benchmarks.measure import measure
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.cli import main
from lazyckpt.formats.ggml_mixes import MIXES
from lazyckpt.steps.quantize.fit import choice
from tests.inference.support import random_ids, saved
from tests.support import read_config

FAMILIES = ("gguf", "mlx", "compressed-tensors")
Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


def weight_bytes(plan):
    return sum(size for path, size in plan.files.items() if path.endswith((".gguf", ".safetensors")))


def least_size(source, family, calibration):
    with pytest.raises(RefusedError, match="The least is") as refusal:
        Checkpoint.open(source).quantize(family, fit=1, calibration=calibration)
    return int(re.search(r"least is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


def with_sensitivity(calibration, path, change):
    """A copy of a calibration in which `change` has replaced the sensitivity of `Q_PROJ`."""
    tensors = load_file(calibration)
    tensors[f"{Q_PROJ}.sensitivity"] = change(tensors[f"{Q_PROJ}.sensitivity"])
    save_file(tensors, path, {"lazyckpt.calibration": "2"})
    return path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_files_never_exceed_the_size_and_leave_at_most_a_hundredth(source, calibration, family):
    least = least_size(source, family, calibration)
    most = Checkpoint.open(source).quantize("q8_0").explain().total_bytes

    @settings(max_examples=6, deadline=None, derandomize=True)
    @given(st.integers(least, most))
    def check(size):
        plan = Checkpoint.open(source).quantize(family, fit=size, calibration=calibration).explain()
        assert 0.99 * size <= weight_bytes(plan) <= size

    check()
    with pytest.raises(RefusedError, match=f"The least is {least:,} "):
        Checkpoint.open(source).quantize(family, fit=least - 1, calibration=calibration)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_predicted_divergence_is_near_the_measured_one(source, calibration, tmp_path, family):
    dense = Checkpoint.open(source)
    size = 8 if family == "compressed-tensors" else 5
    fitted = dense.quantize(family, fit=f"{size}bpw", calibration=calibration)
    path = tmp_path / ("out.gguf" if family == "gguf" else "out")
    report = fitted.save(path)
    written = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.suffix in (".gguf", ".safetensors"))
    assert 0.99 <= 8 * written / sum(math.prod(tensor.shape) for tensor in dense.values()) / size <= 1
    assert f"The predicted KL divergence is {report.plan.predicted_kl:.3g}." in str(report)
    assert 0.5 < Checkpoint.open(path).evaluate(dense, random_ids()).kl / report.plan.predicted_kl < 2
    assert Checkpoint.open(path).verify(dense)


def test_a_fit_beats_the_stock_mix_of_its_size_and_states_its_type(source, calibration, tmp_path):
    dense = Checkpoint.open(source)
    stock = dense.quantize("q3_k_m", calibration=calibration)
    fitted = dense.quantize("gguf", fit=stock.explain().total_bytes, calibration=calibration)
    assert fitted.evaluate(dense, random_ids(seed=1)).kl < 0.8 * stock.evaluate(dense, random_ids(seed=1)).kl
    keys = Checkpoint.open(saved(fitted, tmp_path / "out.gguf"))._model.container.keys
    assert keys["general.file_type"] == MIXES["q3_k_m"].file_type


def test_skipping_formats_that_are_out_of_reach_loses_next_to_nothing(source, calibration, monkeypatch):
    def predicted():
        return Checkpoint.open(source).quantize("gguf", fit="3.5bpw", calibration=calibration).explain().predicted_kl

    usual = predicted()
    monkeypatch.setattr(choice, "_DOUBT", 1e12)  # Then every format is tried.
    assert predicted() <= usual <= 1.01 * predicted()


def test_a_weight_gets_more_bits_the_more_it_matters_and_the_usual_if_no_token_reached_it(
    source, calibration, tmp_path
):
    def bits(factor):
        changed = with_sensitivity(calibration, tmp_path / f"{factor}.safetensors", lambda vector: vector * factor)
        fitted = Checkpoint.open(source).quantize("gguf", fit="4.5bpw", calibration=changed)
        return 8 * fitted[Q_PROJ].nbytes / 256**2

    assert bits(1e-4) < 2 < 3.4 < bits(0) < 5.6 < 8 < bits(1e4)


def test_a_size_beyond_the_widest_formats_is_said_to_be(source, calibration):
    plan = Checkpoint.open(source).quantize("gguf", fit="1GB", calibration=calibration).explain()
    assert plan.predicted_kl == 0
    assert "no choice of formats comes nearer" in str(plan)


def test_what_is_left_out_or_quantized_already_counts_in_the_size(source, calibration):
    pinned = Checkpoint.open(source).quantize("q6_k", include="embed_tokens")
    plan = pinned.quantize("gguf", fit=900_000, exclude="lm_head", calibration=calibration).explain()
    assert 891_000 <= plan.total_bytes <= 900_000
    assert plan.tensors["model.embed_tokens.weight"].startswith("quantized to q6_k")
    assert "lm_head.weight" in plan.left_alone


def test_a_save_that_would_exceed_the_size_is_refused(source, calibration, tmp_path):
    fitted = Checkpoint.open(source).quantize("mlx", fit="4bpw", calibration=calibration)
    with pytest.raises(RefusedError, match="and fit allows"):
        fitted.with_tensors({"extra": np.zeros(10_000, np.float32)}).save(tmp_path / "out")
    least = least_size(source, "gguf", calibration)
    fitted = Checkpoint.open(source).quantize("gguf", fit=least, calibration=calibration)
    with pytest.raises(RefusedError, match="and fit allows"):
        fitted.save(tmp_path / "out.gguf", max_shard_size="50kB")
    assert not list(tmp_path.iterdir())
    assert fitted.dequantize().explain().total_bytes > least
    assert fitted.dequantize().quantize("q8_0").explain().total_bytes > least


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("q4_k_m", {}, "Use one of: --quantize compressed-tensors, --quantize gguf, --quantize mlx"),
        ("gguf", {"fit": None}, r"Only quantize with fit \(--fit\) takes gguf"),
        *(("gguf", {"fit": bad}, "expected a size such as") for bad in ("big", 0, -1, True, "0bpw", math.nan, [1])),
        ("gguf", {"calibration": None}, "Give calibration"),
        ("gguf", {"method": "nearest"}, "search or gptq"),
        ("gguf", {"method": "gptq"}, "GPTQ needs the data itself"),
        ("gguf", {"samples": 3}, "there is no data here"),
        ("gguf", {"target": "vllm"}, "is for llama.cpp"),
        ("mlx", {"bits": 4}, "Leave out bits"),
        ("compressed-tensors", {"activations": True}, "Leave out activations"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(source, calibration, format, options, message):
    with pytest.raises(RefusedError, match=message):
        Checkpoint.open(source).quantize(format, **{"fit": "8bpw", "calibration": calibration, **options})


def test_a_calibration_that_cannot_serve_is_refused(source, calibration, tmp_path):
    dense = Checkpoint.open(source)
    older = {name: tensor for name, tensor in load_file(calibration).items() if "sensitivity" not in name}
    save_file(older, tmp_path / "older.safetensors", {"lazyckpt.calibration": "1"})
    cases = {
        "has no sensitivities": tmp_path / "older.safetensors",
        "q_proj.weight is damaged": with_sensitivity(
            calibration, tmp_path / "nan.safetensors", lambda own: own * np.nan
        ),
        "no sensitivity for model.layers.0": with_sensitivity(
            calibration, tmp_path / "cut.safetensors", lambda own: own[1:]
        ),
    }
    for message, path in cases.items():
        with pytest.raises(RefusedError, match=message):
            dense.quantize("gguf", fit="4bpw", calibration=path)


def test_the_command_fits_in_256_mib_without_torch_and_gives_the_librarys_bytes(source, calibration, tmp_path):
    program = "import sys; from lazyckpt.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    steps = ["--quantize", "gguf", "--fit", "0.8MB", "--calibration", calibration, "--max-memory", "256MiB"]
    command = [sys.executable, "-c", program, "convert", source, tmp_path / "a.gguf", *steps]
    assert measure(command).peak_mib <= 256
    saved(Checkpoint.open(source).quantize("gguf", fit=800_000, calibration=calibration), tmp_path / "b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_the_plan_as_data_has_the_choice(source, calibration, tmp_path, capsys):
    steps = ["--quantize=mlx", "--fit=4bpw", f"--calibration={calibration}"]
    assert main(["convert", str(source), str(tmp_path / "out"), *steps, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    entry = read_config(tmp_path / "out")["quantization"]
    own = entry.get(Q_PROJ.removesuffix(".weight"), entry)
    assert report["tensors"][Q_PROJ] == f"quantized to {own['bits']}-bit/{own['group_size']}"
    assert report["predicted_kl"] > 0

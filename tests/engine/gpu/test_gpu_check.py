"""What `make gpu-check` runs, as far as it goes without a GPU."""

import re
import subprocess
import sys

import pytest

from benchmarks import gpu as benchmark
from benchmarks.measure import ROOT, checkout_environment
from lazyckpt_kernels.gpu import TWINS
from tests.kernels.triton_modes import interpreted
from tests.support import llama_tensors, write_checkpoint
from tools import gpu_check


@pytest.mark.triton
def test_the_benchmark_runs_every_kernel(capsys, monkeypatch):
    # The interpreter's time goes by programs.
    monkeypatch.setattr("lazyckpt_kernels.gpu.ggml_k.LANES", 1024)
    monkeypatch.setattr("lazyckpt_kernels.gpu.gptq.TILE", 1 << 17)

    def once(work):
        work()
        return 1.0

    with interpreted():
        benchmark.measure_kernels(128, "cpu", once)
    rows = [line.split(" | ")[0].removeprefix("| ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert sorted(rows) == sorted(TWINS)


def test_the_benchmark_runs_whole_jobs(inputs, tmp_path, capsys):
    model = inputs / "model"
    benchmark.measure_jobs(model, {"fp8": ["--quantize", "fp8"]}, tmp_path, "cpu", repeats=1)
    benchmark.measure_files(model, model, tmp_path, "cpu")
    benchmark.measure_cores(model, model, ["fp8"], tmp_path)
    printed = capsys.readouterr().out
    assert re.search(r"\| fp8 .* \| cpu \| (met|missed) \|", printed) and "| fp8 | 1 |" in printed
    assert re.search(r"against 6 GB/s or the disk's .*: (met|missed)", printed) and "against 2048: met" in printed


@pytest.mark.sweep
def test_the_benchmark_runs_gptq(tmp_path, capsys):
    def write(folder, layers):
        return write_checkpoint(folder, *llama_tensors(layers=layers, vocabulary=512))

    benchmark.measure_gptq(write, 2, tmp_path, "cpu", tokens=(2, 128))
    assert re.search(r"Extrapolated for 32 layers: .* minutes, against 6: (met|missed)", capsys.readouterr().out)


def test_a_step_that_fails_or_hangs_does_not_stop_the_others(monkeypatch, capsys):
    scripts = {"fails": "exit(3)", "hangs": "import time; time.sleep(600)", "passes": "", "not asked for": "exit(3)"}
    monkeypatch.setattr(
        gpu_check, "STEPS", {name: ["-S", "-c", f"from sys import exit; {one}"] for name, one in scripts.items()}
    )
    monkeypatch.setattr(gpu_check, "_HAS_GPU", "")
    monkeypatch.setattr(gpu_check, "LIMIT_SECONDS", 2)
    assert gpu_check.main(["passes", "hangs", "fails"]) == 1
    outcomes = re.findall(r"(.*) after \d+ s", capsys.readouterr().out)
    assert outcomes == ["fails: failed", "hangs: timed out", "passes: passed"]
    assert gpu_check.main(["passes"]) == 0


def test_each_test_and_benchmark_for_a_gpu_is_in_one_step():
    from _pytest.mark.expression import Expression

    selections = [Expression.compile(step[-1]) for step in gpu_check.STEPS.values() if "pytest" in step]
    source = (ROOT / "tests" / "engine" / "gpu" / "test_real_device.py").read_text()
    names = [*re.findall(r"def (test_\w+)", source), *(f"test_a_kernel_gives_the_cpus_bits[{name}]" for name in TWINS)]
    for name in names:
        assert sum(selection.evaluate(name.__contains__) for selection in selections) == 1, name
    assert [step[2] for step in gpu_check.STEPS.values() if "benchmarks.gpu" in step] == list(benchmark.PARTS)


def test_a_gpu_host_needs_no_other_library(inputs, tmp_path):
    script = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["hypothesis", "safetensors", "transformers", "yaml"]))
import benchmarks.gpu, lazyckpt.cli.commands, lazyckpt.engine.gpu.cuda
import tests.conftest, tests.engine.gpu.conftest, tests.engine.gpu.test_real_device
from tests.engine.gpu.jobs import JOBS
for job in JOBS.values():
    job(pathlib.Path(sys.argv[1])).save(sys.argv[2], overwrite=True)
"""
    command = [sys.executable, "-c", script, inputs, tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, env=checkout_environment(), check=True)

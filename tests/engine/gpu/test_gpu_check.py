"""What `make gpu-check` runs, as far as it goes without a GPU."""

import subprocess
import sys

import pytest

from benchmarks import gpu as benchmark
from benchmarks.measure import ROOT, checkout_environment
from lazyckpt_kernels.gpu import TWINS
from tests.kernels.triton_modes import interpreted


@pytest.mark.triton
def test_the_benchmark_runs_every_kernel(capsys):
    def once(work):
        work()
        return 1.0

    with interpreted():
        benchmark.measure_kernels(128, "cpu", once)
    rows = [line.split(" | ")[0].removeprefix("| ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert sorted(rows) == sorted(TWINS)


def test_the_benchmark_runs_whole_jobs(inputs, tmp_path, capsys):
    benchmark.measure_jobs(inputs / "model", inputs / "lora", tmp_path, "cpu", repeats=1)
    assert "| merge, then nvfp4 |" in capsys.readouterr().out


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

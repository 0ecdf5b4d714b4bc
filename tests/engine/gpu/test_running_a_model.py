"""Calibration, GPTQ and evaluation on a simulated torch device, which has to be registered in a process of its own."""

import subprocess
import sys
from pathlib import Path

from benchmarks.measure import ROOT, checkout_environment


def test_models_on_a_simulated_device():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("model_runs.py"),
    ]
    child = subprocess.run(command, cwd=ROOT, env=checkout_environment(), capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-6000:]

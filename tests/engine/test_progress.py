"""What is shown while a job runs: a status line for its stages, and a bar of bytes or of layers."""

import io
import sys
import threading

import pytest

from lazyckpt import Checkpoint, evaluate_all, showing_progress
from lazyckpt.api import checkpoint
from lazyckpt.cli import main
from lazyckpt.engine import progress
from lazyckpt.engine.progress import stage, tracking
from tests.inference.support import random_ids, saved


class Screen(io.StringIO):
    """A terminal that a test can wait on."""

    def __init__(self):
        super().__init__()
        self._changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        with self._changed:
            self._changed.notify_all()
            return super().write(text)

    def wait_for(self, text):
        with self._changed:
            assert self._changed.wait_for(lambda: text in self.getvalue(), 60), self.getvalue()


@pytest.fixture
def attach(monkeypatch):
    """Makes one screen both standard output and standard error. pytest resets them between a fixture and its test."""
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")

    def attached():
        screen = Screen()
        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setattr(sys, "stdout", screen)
        return screen

    return attached


def test_the_command_says_that_it_is_opening_and_erases_that_before_its_result(llama, attach, monkeypatch):
    screen, read, threads = attach(), checkpoint._read, threading.active_count()
    monkeypatch.setattr(checkpoint, "_read", lambda *place: screen.wait_for("Opening... 0 s") or read(*place))
    assert main(["inspect", str(llama)]) == 0
    assert " \rModel: " in screen.getvalue()
    assert threading.active_count() == threads


def test_a_slow_stage_is_named_in_the_bar_that_hides_the_line(attach):
    screen = attach()
    with tracking(None, "Writing", 10), stage("Compiling kernels"):
        screen.wait_for("Writing (compiling kernels)")
    assert "Compiling kernels..." not in screen.getvalue()


def test_nothing_is_shown_for_false_and_a_function_gets_only_bytes(llama, attach, tmp_path):
    screen, calls = attach(), []
    assert main(["verify", str(llama), str(llama), "--no-progress"]) == 0
    Checkpoint.open(llama).evaluate(llama, random_ids(), progress=lambda *call: calls.append(call))
    assert "\x1b" not in screen.getvalue()
    assert calls == [(calls[0][0] * layers, calls[0][0] * 4) for layers in (1, 2, 3, 4)]


def test_a_log_file_gets_each_stage_once_as_a_plain_line(attach):
    screen = attach()
    screen.isatty = lambda: False
    with showing_progress(progress=True, label="Planning"):
        screen.wait_for("Planning")
        with stage("Importing torch"):
            screen.wait_for("Importing")
    assert screen.getvalue().startswith("Planning...\nImporting torch...\n") and "\x1b" not in screen.getvalue()


def test_a_log_file_gets_each_layer_as_it_is_finished(attach):
    screen = attach()
    screen.isatty = lambda: False
    with tracking(progress=True, description="Calibrating", total=2, passes=[2]) as advance:
        advance(1)
        assert screen.getvalue().endswith("Calibrating: 0/2 layers\nCalibrating: 1/2 layers\n")


def test_the_bar_counts_layers_while_the_model_runs(llama, attach, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    source, ids = Checkpoint.open(llama), random_ids()
    jobs = [
        ("2/2 layers ", lambda: saved(source.quantize("int4", calibration=ids), tmp_path / "search")),
        (
            "2/2 layers, pass 2/2",
            lambda: saved(source.quantize("int4", method="gptq", calibration=ids), tmp_path / "a"),
        ),
        ("2/2 layers, pass 3/3", lambda: evaluate_all({"a": source, "b": source}, source, ids)),
    ]
    for last, job in jobs:
        screen = attach()
        job()
        assert "0/2 layers" in screen.getvalue() and last in screen.getvalue()

"""The command and the library when the system is short of something, or forks."""

import errno
import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from benchmarks.measure import LAZYCKPT, ROOT, checkout_environment
from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.cli import main
from lazyckpt.engine import budget

PEAK_OF_COMMAND = """
import sys
from lazyckpt.cli import main
status = main()
from lazyckpt.storage.system import peak_resident_bytes
print(status, peak_resident_bytes() >> 20)
"""


def run(*arguments, program=LAZYCKPT, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": checkout_environment()} | options
    return subprocess.run([*program, *map(str, arguments)], text=True, timeout=200, **options)


def write_sparse(folder, shapes):
    header = {}
    end = 0
    for name, (rows, columns) in shapes.items():
        header[name] = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [end, end + rows * columns * 2]}
        end += rows * columns * 2
    text = json.dumps(header).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


@pytest.mark.parametrize("moment", ["save", "compile", "locks"])
def test_a_fork_leaves_no_hang_and_no_held_lock(llama, tmp_path, moment):
    result = run(llama, tmp_path, moment, program=[sys.executable, ROOT / "tests" / "storage" / "fork_driver.py"])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("load", ["wide row", "many tensors", "large header", "large config"])
def test_the_cap_holds_up_to_the_refusal(tmp_path, load):
    shapes = {"model.layers.0.mlp.up_proj.weight": (1, 2**28 if load == "wide row" else 16)}
    if load == "many tensors":
        shapes = {f"model.layers.{layer}.mlp.up_proj.weight": (1, 16) for layer in range(200_000)}
    if load == "large header":
        shapes["x" * 60_000_000] = (1, 1)
    source = write_sparse(tmp_path / "in", shapes)
    if load == "large config":
        (source / "config.json").write_text('{"a": [' + "[]," * 3_000_000 + "[]]}")
    arguments = ["convert", source, tmp_path / "out", "--quantize", "fp8", "--max-memory", "128MiB"]
    result = run(*arguments, program=[sys.executable, "-c", PEAK_OF_COMMAND])
    status, peak = map(int, result.stdout.split())
    assert status == 2 and peak < 128
    assert "max_memory is 128MiB" in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_script_is_refused_before_a_plan_that_would_pass_its_cap(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("lazyckpt.engine.job._BYTES_PER_TENSOR", 2**20)
    monkeypatch.setattr("lazyckpt.engine.output.writer_for", None)
    with pytest.raises(RefusedError, match="planning this job would take more"):
        Checkpoint.open(llama).save(tmp_path / "out", max_memory=budget._BOOKKEEPING)


@pytest.mark.parametrize("limit", [48, 200])
def test_an_address_space_limit_gets_one_line(llama, tmp_path, limit):
    def restrict():
        resource.setrlimit(resource.RLIMIT_AS, (limit << 20, limit << 20))

    environment = checkout_environment() | {"LAZYCKPT_KERNEL_CACHE": str(tmp_path / "kernels")}
    result = run("convert", llama, tmp_path / "out", "--quantize", "fp8", preexec_fn=restrict, env=environment)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"limited to {limit}MiB (ulimit -v)" in line


def test_a_thread_that_cannot_start_is_a_clear_error(llama, tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(JobError, match="will not start another thread"):
        Checkpoint.open(llama).save(tmp_path / "out")


@pytest.mark.parametrize("flags", [[], ["--json"], ["--help"]])
def test_a_full_standard_output_gets_one_line(llama, tmp_path, flags):
    with open("/dev/full", "w") as full:
        result = run("convert", llama, tmp_path / "out", *flags, stdout=full)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "standard output: No space left on device" in line
    assert (tmp_path / "out").exists() == (flags != ["--help"])


def test_a_full_standard_error_keeps_the_exit_status(tmp_path):
    with open("/dev/full", "w") as full:
        assert run("inspect", tmp_path / "absent", stderr=full).returncode == 2


@pytest.mark.parametrize(
    ("command", "status"),
    [("inspect team/model", 2), ("inspect team --subfolder model", 2), ("convert llama team/model", 1)],
)
def test_an_unreadable_folder_gets_one_line_and_is_no_hub_repo(llama, tmp_path, monkeypatch, capsys, command, status):
    (tmp_path / "team").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lazyckpt.storage.hub.reading.locate_on_hub", None)
    stat = os.stat

    def as_another_user(path, **options):  # Root may enter any folder.
        if not isinstance(path, int) and "team" in Path(path).parent.parts:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", as_another_user)
    assert main(command.split()) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert "team/model: Permission denied" in line

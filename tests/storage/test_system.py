"""One module knows the operating system, and a job does not depend on what that offers."""

import ast
import os
import re
from pathlib import Path

import pytest

import lazyckpt
from lazyckpt import Checkpoint
from lazyckpt.storage import system
from tests.containers.support import write_nemo
from tests.support import read_files, weights, write_checkpoint

PACKAGE = Path(lazyckpt.__file__).parent
SYSTEM_MODULES = {"ctypes", "fcntl", "mmap", "msvcrt", "platform", "posix", "pwd", "resource", "termios", "winreg"}
# What the os module offers alike on every system. Add a name only if Python's manual says so.
PORTABLE = {
    *("PathLike", "environ", "fsdecode", "fsencode", "fspath", "path", "pathsep", "sep", "strerror"),
    *("access", "listdir", "makedirs", "rename", "replace", "scandir", "stat", "stat_result", "unlink", "walk"),
    *("close", "devnull", "dup2", "fstat", "fsync", "open", "truncate", "O_WRONLY", "R_OK", "W_OK", "X_OK"),
    *("SEEK_CUR", "SEEK_END", "SEEK_SET", "cpu_count", "getpid", "urandom"),
}


def particulars(source):
    """The imports, calls and paths in a module's source that tie it to an operating system."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                found |= {alias.name.partition(".")[0] for alias in names} & SYSTEM_MODULES
            case ast.ImportFrom("os", names):
                found |= {f"os.{alias.name}" for alias in names if alias.name not in PORTABLE}
            case ast.ImportFrom(module) if module in SYSTEM_MODULES:
                found.add(module)
            case ast.Attribute(ast.Name("os"), name) if name not in PORTABLE:
                found.add(f"os.{name}")
            case ast.Attribute(ast.Name("sys"), "platform"):
                found.add("sys.platform")
            case ast.Constant(str(text)) if re.match(r"/(proc|sys|dev)/", text):
                found.add(text)
    return found


def test_no_other_file_is_particular_to_an_operating_system():
    found = {path.relative_to(PACKAGE).as_posix(): particulars(path.read_text()) for path in PACKAGE.rglob("*.py")}
    assert found.pop("storage/system.py") >= {"fcntl", "os.pwrite", "sys.platform", "/proc/meminfo"}
    assert {path: names for path, names in found.items() if names} == {}


def leave_only_plain_python(monkeypatch):
    monkeypatch.setattr(system, "LINUX", False)
    monkeypatch.setattr(system, "POSIX", False)
    for name in ("ctypes", "fcntl", "mmap", "resource", "signal", "_libc"):
        monkeypatch.delattr(system, name)
    for name in ("pwrite", "preadv", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)


@pytest.mark.parametrize("name", ["out", "out.safetensors", "out.zarr", "out.nemo"])
def test_a_job_gives_the_same_bytes_with_only_the_plain_alternatives(tmp_path, monkeypatch, name):
    if name.endswith(".nemo"):
        source = write_nemo(tmp_path, "torch_dist")
    else:  # Large enough to be mapped and written back.
        source = write_checkpoint(tmp_path / "in", {"fc1.weight": weights(1024, 1024).repeat(9, 1)}, {})
    job = Checkpoint.open(source).fake_quantize("nf4-nemo", include="*fc1.weight")
    job.save(tmp_path / "native" / name)
    Checkpoint.open(source).save(tmp_path / "plain" / name)
    with monkeypatch.context() as patch:
        leave_only_plain_python(patch)
        job.save(tmp_path / "plain" / name, overwrite=True, threads=3)
    assert read_files(tmp_path / "plain") == read_files(tmp_path / "native") != {}


def test_a_real_mount_point_is_recognised(tmp_path):
    assert system.is_mount_point(Path("/proc")) and not system.is_mount_point(tmp_path)

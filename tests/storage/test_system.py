"""One package knows the operating system, and a job does not depend on what that offers."""

import ast
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import lazyckpt
from benchmarks.measure import checkout_environment
from lazyckpt import Checkpoint, RefusedError, save_all
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage import system
from lazyckpt.storage.local import checks
from lazyckpt.storage.system import folders, host
from tests.containers.support import write_nemo
from tests.support import read_files, weights, write_checkpoint

PACKAGE = Path(lazyckpt.__file__).parent
SYSTEM_MODULES = {"ctypes", "fcntl", "mmap", "msvcrt", "platform", "posix", "pwd", "resource", "termios", "winreg"}
# What the os module offers alike on every system. Add a name only if Python's manual says so.
PORTABLE = {
    *("PathLike", "environ", "fsdecode", "fsencode", "fspath", "path", "pathsep", "sep", "strerror"),
    *("access", "listdir", "makedirs", "rename", "replace", "scandir", "stat", "stat_result", "unlink", "walk"),
    *("close", "devnull", "dup", "dup2", "fstat", "fsync", "open", "truncate", "O_WRONLY", "R_OK", "W_OK", "X_OK"),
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
    assert found["storage/system/files.py"] >= {"fcntl", "os.pwrite", "sys.platform"}
    others = {path: names for path, names in found.items() if names and not path.startswith("storage/system/")}
    assert others == {"cli/console.py": {"sys.platform"}}


def test_no_text_file_is_opened_in_the_locales_encoding():
    def is_text(call):
        name = ast.unparse(call.func)
        modes = [item.value for item in call.args if isinstance(item, ast.Constant) and isinstance(item.value, str)]
        is_opening = (name == "open" or name.endswith(".open")) and any(
            re.fullmatch("[rwax]t?", mode) for mode in modes
        )
        return is_opening or (name == "open" and len(call.args) == 1) or name.endswith((".read_text", ".write_text"))

    assert [
        f"{path}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and is_text(node) and "encoding" not in {item.arg for item in node.keywords}
    ] == []


def leave_only_plain_python(monkeypatch):
    monkeypatch.setattr(host, "LINUX", False)
    monkeypatch.setattr(host, "POSIX", False)
    monkeypatch.delattr(host, "libc")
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


@pytest.fixture
def mac(monkeypatch):
    """The calls that a job makes of macOS, as they are documented. Linux carries them out."""
    calls = []
    renameat2 = host.linux_call("renameat2")

    def renamex_np(first, second, flags):
        calls.append(("renamex_np", flags))
        return renameat2(-100, first, -100, second, flags)

    monkeypatch.setattr(host, "LINUX", False)
    monkeypatch.setattr(host, "MACOS", True)
    monkeypatch.setattr(host, "libc", lambda: SimpleNamespace(renamex_np=renamex_np))
    monkeypatch.setattr(folders, "fcntl", SimpleNamespace(fcntl=lambda _, command: calls.append(("fcntl", command))))
    return calls


def test_a_mac_flushes_its_drive_and_then_swaps_folders_in_one_step(llama, tmp_path, mac):
    Checkpoint.open(llama).save(tmp_path / "out")
    mac.clear()
    for name in ("out", "fresh"):
        Checkpoint.open(llama).cast("float16").save(tmp_path / name, overwrite=True)
    assert mac[mac.index(("renamex_np", 2)) - 1] == ("fcntl", 51)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_without_proc_memory_is_still_measured(mac):
    before = system.resident_bytes()
    buffer = system.untouched_buffer(64 << 20)
    buffer[:: mmap.PAGESIZE] = 1
    assert 60 << 20 < system.resident_bytes() - before < 70 << 20
    del buffer
    assert system.resident_bytes() - before < 10 << 20
    free = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    assert system.available_bytes() == pytest.approx(free, rel=0.2)


def test_a_mac_takes_destinations_in_another_case_for_the_same(llama, tmp_path, mac):
    with pytest.raises(RefusedError):
        save_all({tmp_path / "out": Checkpoint.open(llama), tmp_path / "OUT" / "inner": Checkpoint.open(llama)})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("names", [("A.txt", "a.txt"), ("Docs/a.txt", "docs/b.txt"), ("\xe9.txt", "e\u0301.txt")])
def test_names_that_a_disk_confuses_are_refused_only_on_such_a_disk(llama, tmp_path, monkeypatch, names):
    for name in names:
        (llama / name).parent.mkdir(exist_ok=True)
        (llama / name).write_bytes(name.encode())
    Checkpoint.open(llama).save(tmp_path / "out", copy=["*.txt"])
    assert read_files(tmp_path / "out").items() >= {name: name.encode() for name in names}.items()
    monkeypatch.setattr(checks, "_are_one_name", lambda *_: True)
    with pytest.raises(RefusedError, match="takes for one name"):
        Checkpoint.open(llama).save(tmp_path / "other", copy=["*.txt"])
    assert sorted(os.listdir(tmp_path)) == ["llama", "out"]


def test_what_a_file_manager_or_a_disk_leaves_does_not_occupy_a_folder(llama, tmp_path):
    (tmp_path / "out" / "System Volume Information").mkdir(parents=True)
    (tmp_path / "out" / "desktop.ini").touch()
    Checkpoint.open(llama).save(tmp_path / "out")
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_windows_paths_are_redacted_in_each_spelling():
    for path in ("C:/Users/ann/run", "D:/work/ann", r"D:\training\ann", r"c:\temp\ann", r"D:\\new\\ann"):
        assert Redactor().text(f"Trained in {path}.") == "Trained in local-path"
    prose = r'"Q:\nthen\nA:\nnothing\n", "B:\nWhy\n", s3://a/b/c and x:/y'
    assert Redactor().text(prose) == prose
    paths = {"data_dir": "\\\\?\\C:\\Users\\ann", "output_dir": "..\\ann\\run"}
    assert Redactor().data(paths) == {"data_dir": "", "output_dir": ""}


def test_windows_timer_ends_cleanly_after_a_handler_that_python_did_not_install():
    program = "from lazyckpt.storage.system import processes\nwith processes._calling_by_thread(bool, 1): pass"
    subprocess.run([sys.executable, "-X", "faulthandler", "-c", program], env=checkout_environment(), check=True)


def test_a_folder_is_replaced_in_place_where_a_macs_notes_move_with_their_files(llama, tmp_path, monkeypatch):
    """As on an exFAT disk, where macOS keeps each file's attributes in `._NAME`."""
    target = tmp_path / "out"
    Checkpoint.open(llama).save(target)
    (target / "._model.safetensors").touch()

    def rename(source, renamed):
        os.rename(source, renamed)
        if (note := source.with_name(f"._{source.name}")).exists():
            os.rename(note, renamed.with_name(note.name))

    monkeypatch.setattr(system, "rename", rename)
    monkeypatch.chdir(target)
    for destination in (target, tmp_path / "fresh"):
        Checkpoint.open(llama).cast("float16").save(destination, overwrite=True)
    assert read_files(target) == read_files(tmp_path / "fresh")

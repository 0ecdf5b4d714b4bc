"""Under Wine: paths, names, open files and the console."""

import json
import ntpath
import os
import shutil
import stat
import sys
import threading
from pathlib import Path

import pytest

from lazyckpt import Checkpoint, JobError, RefusedError, save_all, verify_checksums
from lazyckpt.containers.layout import Layout
from lazyckpt.engine.work_folder import WorkFolder
from lazyckpt.storage import scratch, system
from lazyckpt.storage.local import checks
from lazyckpt.storage.local.reading import LocalFolder
from lazyckpt.storage.system import folders
from tests.platforms import stopping
from tests.platforms.jobs import files_in, reference_folder

BASE = reference_folder() / "inputs" / "base"
_MORE_DATA = 234


@pytest.fixture
def base():
    return Checkpoint.open(BASE)


@pytest.fixture
def too_long(monkeypatch):
    """Wine has no limit on a path's length. This lists the paths that Windows would have refused."""
    found = []
    watching = [True]

    def look(*paths):
        for path in (os.fspath(item) for item in paths if isinstance(item, str | os.PathLike) and watching):
            if not path.startswith("\\\\?\\") and len(os.path.abspath(path)) >= 248:
                found.append(path)

    sys.addaudithook(lambda event, given: look(*given[:2]) if event == "open" or event.startswith("os.") else None)
    for name, function in {"stat": os.stat, "lstat": os.lstat}.items():
        monkeypatch.setattr(os, name, lambda path, call=function, **options: look(path) or call(path, **options))
    final_path = ntpath._getfinalpathname

    def resolve(path):
        try:
            return final_path(path)
        except OSError as error:
            if error.winerror != _MORE_DATA:  # Wine 8 has room for only 260 characters in this one call.
                raise
            return str(system.extended_path(Path(path)))

    monkeypatch.setattr(ntpath, "_getfinalpathname", resolve)
    yield found
    watching.clear()


@pytest.mark.parametrize("length", [199, 240, 400])
@pytest.mark.parametrize("name", ["model", "model.gguf"])
def test_long_paths_work(length, name, base, tmp_path, too_long):
    room = length - len(str(tmp_path)) - len(name) - 3
    target = tmp_path / ("a" * (room // 2)) / ("b" * (room - room // 2)) / name
    base.save(target)
    base.cast("float16").save(target, overwrite=True)
    assert verify_checksums(target).ok
    Checkpoint.open(target).save(tmp_path / "back")
    assert "config.json" in os.listdir(tmp_path / "back") and too_long == []


def test_a_side_file_that_makes_a_path_long_is_copied(tmp_path, too_long):
    name = f"{'d' * 150}/{'f' * 150}.txt"
    file = system.extended_path(shutil.copytree(BASE, tmp_path / "source") / name)
    file.parent.mkdir()
    file.write_bytes(b"deep")
    Checkpoint.open(tmp_path / "source").save(tmp_path / "out", copy=["*.txt"])
    assert verify_checksums(tmp_path / "out").ok
    assert files_in(system.extended_path(tmp_path / "out"))[name] == b"deep" and too_long == []


def test_drives_and_their_spellings(base, tmp_path):
    assert str(system.extended_path(Path(r"\\server\share\a"))) == r"\\?\UNC\server\share\a"
    base.save(tmp_path / "plain")
    Checkpoint.open(BASE.as_uri()).save((tmp_path / "url").as_uri())
    Checkpoint.open(BASE.as_posix().lower()).save(system.extended_path(tmp_path / "extended"))
    assert files_in(tmp_path / "url") == files_in(tmp_path / "extended") == files_in(tmp_path / "plain")
    with pytest.raises(RefusedError, match="no such drive"):
        base.save(r"Q:\model")


@pytest.mark.parametrize("name", ["NUL", "con.gguf", "aux/model", "model.", "model ", "a:stream", "what?"])
def test_a_destination_that_windows_cannot_name_is_refused(name, base, tmp_path):
    with pytest.raises(RefusedError, match="Windows"):
        base.save(f"{tmp_path}\\{name}")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["aux.txt", "..\\outside.txt", "C:outside.txt", "notes.txt:stream"])
def test_a_side_file_that_windows_cannot_name_is_refused(name, base, tmp_path, monkeypatch):
    """As a Hub repo or an archive may list them."""
    monkeypatch.setattr(Layout, "footprint", ["config.json", name])
    with pytest.raises(RefusedError, match="Windows"):
        base.save(tmp_path / "out")
    (tmp_path / "outside.txt").touch()
    assert LocalFolder(tmp_path / "inner", ()).neighbour(name) is None


def test_names_that_differ_only_in_case_are_one(tmp_path):
    source = shutil.copytree(BASE, tmp_path / "source")
    with pytest.raises(RefusedError, match="takes for one name"):
        checks.refuse_confusable_names(["Notes.txt", "notes.txt"], tmp_path, "out")
    with pytest.raises(RefusedError, match="is the source"):
        Checkpoint.open(source).save(tmp_path / "SOURCE", overwrite=True)
    with pytest.raises(RefusedError):
        save_all({tmp_path / "out": Checkpoint.open(source), tmp_path / "OUT" / "inner": Checkpoint.open(source)})
    assert os.listdir(tmp_path) == ["source"]


def test_an_output_that_is_open_elsewhere_stays_until_it_is_closed(base, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_WAITS_FOR_OTHER_PROGRAMS", (0,))
    target = tmp_path / "model.gguf"
    base.save(target)
    old = target.read_bytes()
    with target.open("rb"), pytest.raises(JobError, match="open in another program"):
        base.quantize("q8_0").save(target, overwrite=True)
    assert target.read_bytes() == old
    assert base.quantize("q8_0").save(target, overwrite=True).resumed_files
    assert target.read_bytes() == (reference_folder() / "outputs" / "q8_0" / "model.gguf").read_bytes()
    assert os.listdir(tmp_path) == ["model.gguf"]


def test_a_rename_waits_for_a_scanner(tmp_path, monkeypatch):
    with (tmp_path / "new").open("wb") as scanner:
        monkeypatch.setattr(folders.time, "sleep", lambda _: scanner.close())
        system.replace(tmp_path / "new", tmp_path / "finished")
    assert os.listdir(tmp_path) == ["finished"]


def test_read_only_files_of_a_replaced_output_are_deleted(base, tmp_path):
    base.save(tmp_path / "out")
    (tmp_path / "out" / "config.json").chmod(stat.S_IREAD)
    base.cast("float16").save(tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path) == ["out"]


def test_a_failed_job_holds_no_file_open_while_its_error_lives(base, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(JobError) as kept:
        patch.setattr(system, "write_at", full)
        base.save(tmp_path / "out")
    shutil.rmtree(tmp_path)
    assert "Free some space" in str(kept.value)


def test_a_calibration_starts_again_while_its_last_values_are_being_read(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "scratch_root", lambda: tmp_path)
    folder = WorkFolder("key", [0, 4])
    earlier = folder.values
    system.write_at(earlier.descriptor, 0, memoryview(b"\r\n\x1a\n"))
    folder.clear()
    folder.write_record({"layers": 1})
    for values, wanted in ((earlier, b"\r\n\x1a\n"), (folder.values, bytes(4))):
        assert system.read_at(values.descriptor, 0, memoryview(found := bytearray(4))) and found == wanted
    assert folder.read_record()["layers"] == 1
    del earlier, values
    folder.is_wanted_again = False
    folder.close()
    assert os.listdir(tmp_path / "work") == []


def test_threads_read_and_write_one_file_at_their_own_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "scratch_root", lambda: tmp_path)
    wrong = []

    def work(number):
        for offset in range(number * 512, 1 << 20, 8 * 512):
            scratch.write_at(file, offset, memoryview(bytes([number + 9]) * 512))
            scratch.read_at(file, offset, memoryview(found := bytearray(512)))
            wrong.extend(set(found) - {number + 9})

    with scratch.scratch_file() as file:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        scratch.read_at(file, 0, memoryview(whole := bytearray(1 << 20)))
    assert not wrong and whole == b"".join(bytes([number + 9]) * 512 for number in range(8)) * 256
    assert os.listdir(tmp_path) == []


def test_the_command_prints_utf_8_and_plain_line_ends_into_a_pipe(tmp_path):
    status, output, _ = stopping.command("convert", BASE, tmp_path / "雪é")
    assert status == 0 and "雪é" in output.decode() and b"\r" not in output
    status, output, _ = stopping.command("inspect", tmp_path / "雪é", "--json")
    assert status == 0 and json.loads(output) and b"\r" not in output
    status, _, errors = stopping.command("inspect", tmp_path / "雨")
    assert status == 2 and "雨 does not exist" in errors.decode()


def test_a_reader_that_leaves_ends_the_command_quietly():
    with stopping.start("inspect", BASE, module="lazyckpt") as child:
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 1)

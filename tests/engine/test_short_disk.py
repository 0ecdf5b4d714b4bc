"""On a disk too short for both, the output replaces GPTQ's results piece by piece, and a stopped save still resumes."""

import errno
import gc
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lazyckpt import Checkpoint, JobError, RefusedError
from lazyckpt.engine import ranges
from lazyckpt.engine.work import RunNeeds, Work
from lazyckpt.engine.work_folder import ValuesFile, WorkFolder
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.model import Component
from lazyckpt.model.weights import Dense
from lazyckpt.storage import system
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.staging import Staging

pytestmark = pytest.mark.skipif(not system.LINUX, reason="only Linux frees parts of files")

SHAPE = (65, 500)  # Ends within a block of the disk.
NAMES = [f"layers.{number:02}.weight" for number in range(48)]
RANGE_BYTES = 96 * KIB
SHORT = 9 * MIB  # The results take 6 MiB, and so does the output.


class Counting(Work):
    """Fills each matrix with its number plus 1000 for each run so far, so that two runs never agree."""

    activity = "Counting"
    needs = RunNeeds(memory=MIB, stashed=0, operations=1, weight_bytes=1)

    def __init__(self, model, tally):
        super().__init__("Counting", model, [])
        self._tally = tally
        self.statistic = self.reserve((4096,), FLOAT32)
        self.results = [self.reserve(SHAPE, FLOAT32) for _ in NAMES]

    def compute(self, limits, budget, advance):
        with self._tally.open("a") as tally:
            tally.write("x")
        self.write(self.statistic, np.full(4096, 7, np.float32))
        for number, node in enumerate(self.results):
            self.write(node, np.full(SHAPE, 1000 * self._tally.stat().st_size + number, np.float32))


class Bench:
    """A source checkpoint in `home`, and a `disk` that holds both the scratch folder and the outputs."""

    def __init__(self, home):
        self.home = home
        self.disk = home / "disk"
        self.out = self.disk / "out"

    def checkpoint(self, *, tied=False):
        source = Checkpoint.open(self.home / "source.safetensors")
        model = source._model
        self.work = work = Counting(model, self.home / "runs")
        nodes = dict(zip(NAMES, work.results, strict=True)) | {"statistic": work.statistic}
        nodes["tied"] = work.results[0] if tied else model.root.tensors["tied"]
        root = Component.of(Dense(name, node) for name, node in nodes.items())
        return Checkpoint(
            replace(model, components=dict.fromkeys(model.components, root), sources=(*model.sources, work))
        )

    @property
    def runs(self):
        return len((self.home / "runs").read_text())

    def used(self):
        total = 0
        for parent, _, names in os.walk(self.disk):
            for name in names:
                try:
                    total += Path(parent, name).stat().st_blocks * 512
                except FileNotFoundError:
                    continue
        return total

    def assert_holds_run(self, run, folder=None):
        tensors = {}
        for path in (folder or self.out).glob("*.safetensors"):
            tensors |= load_file(path)
        assert [np.unique(tensors[name]).tolist() for name in NAMES] == [[1000 * run + n] for n in range(len(NAMES))]
        return tensors


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    bench.disk.mkdir()
    bench.capacity = SHORT
    save_file({"tied": np.ones(SHAPE, np.float32)}, tmp_path / "source.safetensors")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=bench.capacity - bench.used()))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(bench.disk / "assets"))
    monkeypatch.setattr(ranges, "RANGE_BYTES", RANGE_BYTES)
    return bench


def before_call(monkeypatch, owner, name, count, action):
    """Has `action` run before the method's call of that number."""
    method = getattr(owner, name)
    calls = iter(range(1, sys.maxsize))

    def wrapped(*arguments):
        if next(calls) == count:
            action()
        return method(*arguments)

    monkeypatch.setattr(owner, name, wrapped)


def stop():
    raise JobError("stopped")


def stopped_save(bench, monkeypatch, owner=Staging, name="record", count=30, **options):
    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        before_call(patch, owner, name, count, stop)
        bench.checkpoint().save(bench.out, threads=2, **options)
    assert not bench.out.exists() and bench.work.was_freed()
    bench.work.folder._lock.release()  # As the end of the process would.


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1MB"}])
@pytest.mark.parametrize("tied", [False, True])
def test_the_disk_that_explain_gives_is_enough(bench, monkeypatch, tied, options):
    checkpoint = bench.checkpoint(tied=tied)
    bench.capacity = 100 * MIB
    plan = checkpoint.explain(bench.out, threads=2, **options)
    assert plan.disk_bytes < 1.4 * plan.total_bytes and not any("lacks room" in each for each in plan.warnings)

    bench.capacity = plan.disk_bytes - 1
    with pytest.raises(RefusedError, match="Running the model and writing the output take"):
        checkpoint.explain(bench.out, threads=2, **options)
    bench.capacity += 1
    assert any("lacks room" in each for each in checkpoint.explain(bench.out, threads=2, **options).warnings)

    seen = []
    free = ValuesFile.free
    monkeypatch.setattr(ValuesFile, "free", lambda *arguments: (seen.append(bench.used()), free(*arguments)))
    checkpoint.save(bench.out, threads=2, **options)
    assert max(seen) <= plan.disk_bytes and bench.runs == 1
    assert np.unique(bench.assert_holds_run(1)["tied"]).tolist() == [1000 if tied else 1]


def test_with_room_for_both_the_results_serve_again(bench):
    bench.capacity = 100 * MIB
    checkpoint = bench.checkpoint()
    checkpoint.save(bench.out)
    checkpoint.save(bench.disk / "second")
    bench.assert_holds_run(1, bench.disk / "second")
    assert bench.runs == 1


def test_results_that_were_read_first_give_way_too_and_are_then_computed_again(bench):
    checkpoint = bench.checkpoint()
    assert checkpoint[NAMES[3]].numpy()[0, 0] == 1003
    checkpoint.save(bench.out, threads=2)
    bench.assert_holds_run(1)
    bench.capacity = 100 * MIB
    checkpoint.save(bench.disk / "second")
    bench.assert_holds_run(2, bench.disk / "second")


def test_a_freed_matrix_is_never_read_as_zeros(bench, monkeypatch):
    checkpoint = bench.checkpoint()
    statistics = []

    def read():
        with pytest.raises(JobError, match="A save has deleted results of Counting"):
            checkpoint[NAMES[0]].numpy()
        statistics.append(checkpoint["statistic"].numpy())

    before_call(monkeypatch, Staging, "publish", 1, read)
    checkpoint.save(bench.out, threads=2)
    assert (statistics[0] == 7).all() and (checkpoint[NAMES[0]].numpy() == 2000).all()


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1MB"}])
@pytest.mark.parametrize(
    "point",
    [
        (WorkFolder, "add_written", 30),
        (Staging, "record", 30),
        (ValuesFile, "free", 40),
        (system, "punch_hole", 20),
        (Staging, "publish", 1),
    ],
    ids=lambda point: point[1],
)
def test_a_stopped_save_resumes_from_the_same_run(bench, monkeypatch, point, options):
    stopped_save(bench, monkeypatch, *point, **options)
    os.utime(bench.home / "source.safetensors", (1, 1))
    bench.checkpoint().save(bench.out, threads=2, **options)
    bench.assert_holds_run(1)
    assert bench.runs == 1


@pytest.mark.parametrize("loss", ["damaged", "deleted", "unlisted", "edited"])
def test_once_freed_values_are_lost_the_whole_output_comes_from_a_new_run(bench, monkeypatch, loss):
    stopped_save(bench, monkeypatch)
    (partial,) = bench.disk.glob(".out*")
    if loss == "damaged":
        with next(partial.rglob("*.part")).open("r+b") as file:
            file.seek(300 * KIB)
            file.write(b"damage")
    elif loss == "deleted":
        shutil.rmtree(partial)
    elif loss == "unlisted":
        (bench.work.folder.path / "written").unlink()
    else:
        save_file({"tied": np.zeros(SHAPE, np.float32)}, bench.home / "source.safetensors")
    bench.checkpoint().save(bench.out, threads=2)
    bench.assert_holds_run(2)


def test_a_stopped_output_is_not_finished_from_a_later_run(bench, monkeypatch):
    stopped_save(bench, monkeypatch)
    bench.capacity = 12 * MIB
    first, bench.out = bench.out, bench.disk / "second"
    stopped_save(bench, monkeypatch, count=60)
    bench.capacity = 100 * MIB
    bench.checkpoint().save(first, threads=2)
    bench.assert_holds_run(3, first)


def test_results_that_pass_through_further_steps_are_freed_after_their_last_read(bench):
    def save(destination):
        (bench.home / "runs").unlink(missing_ok=True)
        bench.checkpoint().quantize("fp8-grok", include=["layers.*"]).save(destination, threads=2)
        was_freed = bench.work.was_freed()
        shutil.rmtree(bench.work.folder.path)
        del bench.work
        gc.collect()  # Or its finalizer might delete the next run's folder, which has the same path.
        return was_freed, (destination / "model.safetensors").read_bytes()

    was_freed, expected = save(bench.home / "roomy")
    assert not was_freed
    bench.capacity = 7600 * KIB
    assert save(bench.out) == (True, expected)


def test_where_holes_cannot_be_punched_both_copies_are_counted(bench, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    monkeypatch.setattr(system, "punch_hole", unsupported)
    with pytest.raises(RefusedError, match="Running the model and writing the output take 12"):
        bench.checkpoint().save(bench.out)
    bench.capacity = 100 * MIB
    plan = bench.checkpoint().save(bench.out).plan
    assert plan.disk_bytes == plan.total_bytes + bench.work.size


def test_gptq_gives_the_same_files_on_a_short_disk(bench, llama, monkeypatch):
    def quantized():
        return Checkpoint.open(llama).quantize("int4", method="gptq", calibration=[list(range(3, 90))] * 4)

    monkeypatch.setattr(ranges, "RANGE_BYTES", 2 * KIB)
    monkeypatch.setattr("lazyckpt.storage.scratch.hole_bytes", lambda: 1)  # The matrices are smaller than a block.
    roomy = quantized()
    roomy.save(bench.home / "roomy", threads=1)
    (work,) = (source for source in roomy._model.sources if isinstance(source, Work))
    shutil.rmtree(work.folder.path)
    size = sum(path.stat().st_size for path in (bench.home / "roomy").glob("*.safetensors"))
    bench.capacity = work.size + size
    with monkeypatch.context() as patch, pytest.raises(JobError, match="stopped"):
        before_call(patch, ValuesFile, "free", 5, stop)
        (short := quantized()).save(bench.out, threads=1)
    monkeypatch.setattr(Work, "finish_stage", lambda work: pytest.fail("GPTQ ran again"))
    bench.capacity = 100 * MIB
    short.save(bench.out, threads=1)
    assert (bench.out / "model.safetensors").read_bytes() == (bench.home / "roomy" / "model.safetensors").read_bytes()


def save_with_kills(home):
    """Saves on a really short disk, in processes that are killed further and further into the job."""
    ranges.RANGE_BYTES = RANGE_BYTES
    bench = Bench(home)
    points = [
        (Staging, "record", 9),
        (system, "punch_hole", 7),
        (WorkFolder, "add_written", 20),
        (ValuesFile, "free", 9),
    ]
    for point in [*points, (Staging, "publish", 1), (Staging, "_published", 1), None]:
        if not (child := os.fork()):
            if point:
                before_call(pytest.MonkeyPatch(), *point, lambda: os.kill(os.getpid(), signal.SIGKILL))
            bench.checkpoint().save(bench.out, threads=2)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-signal.SIGKILL if point else 0)
        assert bench.out.exists() == (point is None or point[1] == "_published")
    bench.assert_holds_run(1)


def test_kills_on_a_really_short_disk(bench):
    mounted = ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={SHORT} tmpfs "$0" && exec "$@"', bench.disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("cannot mount a tmpfs")
    environment = {**os.environ, "HF_ASSETS_CACHE": str(bench.disk / "assets")}
    subprocess.run([*mounted, sys.executable, __file__, bench.home], env=environment, check=True, timeout=100)
    assert bench.runs == 1


if __name__ == "__main__":
    save_with_kills(Path(sys.argv[1]))

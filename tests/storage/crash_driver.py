"""Kills a conversion over and over, and checks what each death leaves. It forks, so it is a program of its own.

crash_driver.py FOLDER MODE steps|random
"""

import itertools
import json
import os
import random
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks.models import write_model
from lazyckpt import Checkpoint, RefusedError
from lazyckpt.engine import ranges
from lazyckpt.storage import system
from lazyckpt.storage.folder import STAGING_SUFFIX

STEPS = [
    *((os, name) for name in ("mkdir", "pwrite", "fsync", "rename", "replace", "unlink", "rmdir")),
    (system, "exchange"),
]


def snapshot(path):
    if not path.is_dir():
        return path.read_bytes() if path.exists() else None
    files = (file for file in path.rglob("*") if file.is_file() and STAGING_SUFFIX not in file.relative_to(path).parts)
    return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}


def die_at_step(number):
    counter = itertools.count()

    def dying(function):
        def step(*arguments, **options):
            if next(counter) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return step

    for module, name in STEPS:
        setattr(module, name, dying(getattr(module, name)))


class Trial:
    def __init__(self, folder, mode, rows):
        self.mode, self.parent = mode, folder / "outputs"
        self.target = self.parent / ("out.safetensors" if mode.startswith("file") else "out")
        source = write_model(
            folder / "source", {f"{name}.weight": (rows, 256) for name in "abc"}, {"model_type": "test"}
        )
        self.checkpoint = Checkpoint.open(source).fake_quantize("fp8")
        self.shard_size = rows * 600
        if mode == "file-in-ranges":
            ranges.RANGE_BYTES = 3000
            self.mode = mode = "file"
        if mode == "two-renames":
            system.exchange = lambda first, second: False
        if mode == "mount-point":
            system.is_mount_point = lambda path: True
        self.original = folder / f"old{self.target.suffix}"
        Checkpoint.open(source).save(self.original)
        self.reset()
        self.old = snapshot(self.target)
        self.save()
        self.new = snapshot(self.target)
        started = time.monotonic()
        self.killed(lambda: None)
        self.seconds = time.monotonic() - started

    def reset(self):
        shutil.rmtree(self.parent, ignore_errors=True)
        self.parent.mkdir()
        if self.mode != "fresh":
            (shutil.copy if self.mode == "file" else shutil.copytree)(self.original, self.target)

    def save(self):
        return self.checkpoint.save(self.target, max_shard_size=self.shard_size, overwrite=self.mode != "fresh")

    def killed(self, prepare, delay=None, *, reset=True):
        if reset:
            self.reset()
        if (child := os.fork()) == 0:
            try:
                prepare()
                self.save()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if delay is not None:
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), "the job failed by itself"
        return status != 0

    def check_what_is_left(self):
        left = snapshot(self.target)
        if left in (self.old, self.new):
            return
        assert self.mode in ("two-renames", "mount-point"), "neither the old output nor the new one"
        assert not {"model.safetensors", "model.safetensors.index.json"} & set(left or ()), "a mixture that loads"
        try:
            Checkpoint.open(self.target)
        except RefusedError:
            (aside,) = self.parent.rglob("old")
            assert ((left or {}) | snapshot(aside)).items() >= self.old.items(), "the old output was not kept"
        else:
            raise AssertionError("lazyckpt opens a mixture")

    def check_the_rerun(self):
        lines = [line for journal in self.parent.rglob("journal") for line in journal.read_text().splitlines()]
        recorded = {json.loads(line)["file"]["path"] for line in lines if line.startswith('{"file"')}
        if lines or snapshot(self.target) != self.new or self.mode != "fresh":
            assert set(self.save().resumed_files) >= recorded - {"lazyckpt.json"}, "finished files were done again"
            assert not list(self.parent.rglob(f"*{STAGING_SUFFIX}"))
        assert snapshot(self.target) == self.new


def main(folder, mode, when):
    generator, deaths = random.Random(0), 0
    trial = Trial(Path(folder), mode, 8 if when == "steps" else 4096)
    while deaths < 50 or when == "steps":
        if when == "random":
            if not trial.killed(lambda: None, generator.uniform(0, trial.seconds)):
                continue
        elif not trial.killed(lambda step=deaths: die_at_step(step)):
            break
        deaths += 1
        trial.check_what_is_left()
        if when == "steps" and any(trial.parent.rglob("old")):  # Die again, while recovering.
            trial.killed(lambda: die_at_step(generator.randrange(14)), reset=False)
            trial.check_what_is_left()
        trial.check_the_rerun()
    print(deaths)


if __name__ == "__main__":
    main(*sys.argv[1:])

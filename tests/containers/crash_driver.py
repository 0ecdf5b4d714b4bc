"""Kills a conversion to .nemo or zarr at every step, and checks what each death leaves.

crash_driver.py FOLDER SOURCE OUTPUT_NAME
"""

import itertools
import json
import shutil
import sys
from pathlib import Path

from lazyckpt import Checkpoint
from lazyckpt.engine import ranges
from lazyckpt.storage.folder import STAGING_SUFFIX
from tests.storage.crash_driver import Trial, die_at_step, snapshot


class ContainerTrial(Trial):
    def __init__(self, folder, source, name):
        self.parent, self.mode = folder / "outputs", "file" if name.endswith(".nemo") else "exchange"
        self.target, self.original = self.parent / name, folder / name
        self.checkpoint = Checkpoint.open(source).fake_quantize("fp8", include="up")
        self.shard_size = 20_000
        ranges.RANGE_BYTES = 10_000
        Checkpoint.open(source).save(self.original)
        self.reset()
        self.old = snapshot(self.target)
        assert len(self.save().plan.files) > 1
        self.new = snapshot(self.target)

    def recorded(self):
        lines = [line for journal in self.parent.rglob("journal") for line in journal.read_text().splitlines()]
        return {json.loads(line)["file"]["path"] for line in lines if line.startswith('{"file"')} - {"zarr.json"}


def main(folder, source, name):
    trial, resumed = ContainerTrial(Path(folder), source, name), 0
    for step in itertools.count():
        if not trial.killed(lambda step=step: die_at_step(step)):
            break
        assert snapshot(trial.target) in (trial.old, trial.new), f"step {step} left a mixture"
        recorded = trial.recorded()
        assert set(trial.save().resumed_files) >= recorded, f"after step {step}, finished work was done again"
        assert snapshot(trial.target) == trial.new, f"after step {step}, the rerun gave other bytes"
        assert not list(trial.parent.rglob(f"*{STAGING_SUFFIX}"))
        resumed += bool(recorded)
    shutil.rmtree(trial.parent)
    print(step, resumed)


if __name__ == "__main__":
    main(*sys.argv[1:])

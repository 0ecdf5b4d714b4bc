"""Checkpoints with stages of any size.

`python -m tests.engine.staged_jobs JOB SOURCE TARGET CAP` saves one, and prints the memory that saving added.
"""

import sys
from dataclasses import replace

import numpy as np

from lazyckpt import Checkpoint
from lazyckpt.graph import views
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.regions import tiles
from lazyckpt.graph.stages import LargeStatistic, Stage
from lazyckpt.model.weights import Dense
from lazyckpt.storage import system


class Intermediate(Stage):
    """The values of `source`, computed once however many chunks go on to read them."""

    def __init__(self, source, name):
        self.source = source
        self.name = name
        self.shape = source.shape
        self.dtype = source.dtype

    @property
    def inputs(self):
        return (self.source,)


class Sum(LargeStatistic):
    """The sum of float32 matrices, element by element."""

    tile = (256, 512)
    working_bytes = 3 * 256 * 512 * FLOAT32.itemsize

    def __init__(self, terms, name):
        self.terms = terms
        self.name = name
        self.shape = terms[0].shape
        self.dtype = FLOAT32

    @property
    def inputs(self):
        return self.terms

    def reduce_into(self, partials, out):
        for region in tiles(self.shape, self.tile):
            for partial in partials:
                out.write(region, out.read(region) + partial.read(region))


def transposed(node, name):
    return views.transpose(Intermediate(cast(node, FLOAT32, name), f"wide {name}"))


def tripled(node, name):
    """A statistic whose partial results depend on an intermediate."""
    wide = Intermediate(cast(node, FLOAT32, name), f"wide {name}")
    return Sum([wide, wide, cast(node, FLOAT32, name)], f"sum of {name}")


JOBS = {"transposed": transposed, "tripled": tripled}
EXPECTED = {"transposed": lambda values: values.T, "tripled": lambda values: values * np.float32(3)}


def staged(source, job):
    """The checkpoint at `source`, with each tensor replaced by `job(node, name)`."""
    model = Checkpoint.open(source)._model
    weights = [Dense(name, job(node, name)) for name, node in model.items()]
    return Checkpoint(replace(model, components={"": model.root.with_weights(weights)}))


if __name__ == "__main__":
    job, source, target, cap = sys.argv[1:]
    checkpoint = staged(source, JOBS[job])
    next(iter(Checkpoint.open(source).cast("float32").values()))[:1].numpy()  # Loads the kernels' linker.
    before = system.resident_bytes()
    report = checkpoint.save(target, max_memory=cap, threads=4)
    print(report.peak_memory - before)

"""`release.json`, from its text to the cards that a later release writes from it."""

import json
import shutil

from lazyckpt import Checkpoint
from lazyckpt.api.release.family import ReleasedFamily
from lazyckpt.api.release.variants import ReleasePlaces, parse_variants
from tests.fuzz import Target, mutate_value
from tests.support import llama_tensors, write_checkpoint


def seeds(folder):
    source = write_checkpoint(folder / "source", *llama_tensors(hidden=64, mlp=64, layers=1))
    Checkpoint.open(source).release(folder / "made", "fp8,nf4")
    return [(folder / "made" / "fp8" / "release.json").read_bytes()]


def run(folder, data):
    shutil.rmtree(folder / "out", ignore_errors=True)
    out = shutil.copytree(folder / "made", folder / "out")
    (out / "fp8" / "release.json").write_bytes(data)
    ReleasedFamily(ReleasePlaces(out), parse_variants("fp8"), None, {}).publish(
        Checkpoint.open(folder / "source")._model
    )


def mutate(data, generator):
    return json.dumps(mutate_value(json.loads(data), generator)).encode()


TARGETS = {"release": Target(seeds, run, mutate)}

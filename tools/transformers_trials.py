"""Adds to `lazyckpt/architectures/transformers.json` what can be learned only by loading tiny quantized models.

Where a model goes wrong though the table's other facts say that it loads, each kind of layer is tried alone.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import kind_of
from lazyckpt.architectures.transformers_table import EVERY_LAYER
from lazyckpt.loaders import Outcome
from lazyckpt.loaders.transformers.families import Family
from tools.transformers_loading import JOBS, observe, save_tiny
from tools.transformers_models import silence
from tools.transformers_sizes import TINY_TYPES
from tools.transformers_table import read_table, write_table

_FORMATS = {Family.UNPACKED: "fp8", Family.PACKED: "int4", Family.BITSANDBYTES: "nf4", Family.FP8_BLOCKS: "fp8-block"}


def _is_surprise(source: Path, format: str, include: list[str] | None = None) -> bool:
    """Whether the job's output is expected to load, and does not."""
    folder = source.with_name("quantized")
    shutil.rmtree(folder, ignore_errors=True)
    try:
        quantized = Checkpoint.open(source).quantize(format, include=include, target="transformers", **JOBS[format])
    except RefusedError:
        return False
    quantized.save(folder, threads=1, progress=False)
    return observe(folder).outcome is not Outcome.LOADS


def _unreadable_layers(source: Path, format: str) -> list[str]:
    if not _is_surprise(source, format):
        return []
    checkpoint = Checkpoint.open(source)
    modules = Modules(checkpoint.config)
    left_alone = checkpoint.quantize(format, target="transformers", **JOBS[format]).explain().left_alone
    by_kind: dict[str, list[str]] = {}
    for name, tensor in checkpoint.items():
        if len(tensor.shape) == 2 and name not in left_alone:
            by_kind.setdefault(kind_of(name), []).append(name)
    culprits = [names[0] for names in by_kind.values() if _is_surprise(source, format, names)]
    if len(culprits) in (0, len(by_kind)):
        return [EVERY_LAYER]
    return sorted({modules.kind(module) for name in culprits for module in modules.loaded_modules(name)})


def learn(model_type: str) -> dict[str, list[str]]:
    """Updates the model type's line of the table, and gives its `unreadable`."""
    table = read_table()
    table[model_type].pop("unreadable", None)
    table[model_type]["tried"] = True
    write_table(table)
    with tempfile.TemporaryDirectory() as scratch:
        source = save_tiny(model_type, Path(scratch, "source"))
        by_family = {family.value: _unreadable_layers(source, format) for family, format in _FORMATS.items()}
    unreadable = {family: kinds for family, kinds in by_family.items() if kinds}
    if unreadable:
        table[model_type]["unreadable"] = unreadable
        write_table(table)
    return unreadable


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TINY_TYPES, help="only these model types")
    silence()
    for model_type in parser.parse_args().types:
        print(model_type, learn(model_type), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Writes an EAGLE-3 head for a base shaped like Llama 3 70B, under a cap of 256 MiB.

The base's 141 GB are sparse files, so they take no space. The output needs 6.5 GB.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import LAZYCKPT, Run, measure
from benchmarks.models import write_sparse_llama

CAP_MIB = 256


def write_scattered_ids(path: Path, vocabulary: int) -> Path:
    """A quarter of the tokens, thinning out towards the high ids as a choice by frequency does."""
    odds = 1 / np.arange(1, vocabulary + 1)
    ids = np.random.default_rng(0).choice(vocabulary, vocabulary // 4, replace=False, p=odds / odds.sum())
    path.write_text(json.dumps(ids.tolist()))
    return path


def write_head(base: Path, output: Path, *options: object) -> Run:
    head = ("--draft-head", "eagle3", "--draft-layout", "alone", *options)
    return measure([*LAZYCKPT, "convert", base, output, *head, "--max-memory", f"{CAP_MIB}MiB"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to work (default: the system's temporary folder)")
    peaks = []
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        scratch = Path(name)
        base = write_sparse_llama(scratch / "base", hidden=8192, mlp=28672, vocabulary=128256, layers=80)
        ids = write_scattered_ids(scratch / "ids.json", 128256)
        for label, options in {"full vocabulary": (), "32064 scattered tokens": ("--draft-vocab", ids)}.items():
            run = write_head(base, scratch / "head", *options)
            size = sum(file.stat().st_size for file in (scratch / "head").iterdir())
            print(f"{label}: {size / 1e9:.2f} GB in {run.seconds:.1f} s, peak {run.peak_mib:.0f} MiB")
            peaks.append(run.peak_mib)
            shutil.rmtree(scratch / "head")
    return int(max(peaks) > CAP_MIB)


if __name__ == "__main__":
    raise SystemExit(main())

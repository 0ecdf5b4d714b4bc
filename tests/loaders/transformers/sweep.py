"""Quantizes tiny models of many architectures, and compares what transformers does with what lazyckpt said it would.

`python -m tests.loaders.transformers.sweep` runs them all, and exits 1 on any fault.
"""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from lazyckpt import Checkpoint, LazyCkptWarning, RefusedError
from tools.transformers_loading import JOBS, observe, save_despite_hazards, save_tiny
from tools.transformers_models import silence
from tools.transformers_sizes import TINY_TYPES

TARGET = "transformers"
REFUSED = "refused"
LOADS = "loads"
WRONG = "loads wrongly"


@dataclass(frozen=True)
class Result:
    model_type: str
    format: str
    target: str | None
    outcome: str
    """What transformers really did, or `refused`."""
    cause: str
    """What lazyckpt said, or failing that what transformers did."""
    checked: str | None = None
    """The outcome according to `check`."""
    is_warned_of: bool = False
    hazards: tuple[str, ...] = ()
    """Those that had to be allowed."""

    @property
    def fault(self) -> str | None:
        if self.outcome == REFUSED:
            return None
        if self.target and (self.outcome != LOADS or self.hazards):
            return f"It was written for transformers, and {self.outcome}."
        # Naming fp8-grok names Grok's own code.
        if self.outcome == WRONG and not self.hazards and self.format != "fp8-grok":
            return "It loads wrongly, and was not refused."
        if self.outcome != LOADS and not self.is_warned_of:
            return f"It {self.outcome}, and no warning named transformers."
        if self.checked != self.outcome and not self._needs_other_cpu:
            return f"It {self.outcome}, but check says: {self.checked}."
        return None

    @property
    def _needs_other_cpu(self) -> bool:
        return "AVX-512" in self.cause and torch.backends.cpu.get_cpu_capability() != "AVX512"


def run(model_type: str, source: Path, format: str, target: str | None, known: Result | None = None) -> Result:
    """One job, into a folder beside `source`. If that holds the same files as for `known`, it is not loaded again."""
    folder = source.with_name(f"{format}-{target}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LazyCkptWarning)
        try:
            quantized = Checkpoint.open(source).quantize(format, target=target, **JOBS[format])
        except RefusedError as error:
            return Result(model_type, format, target, REFUSED, str(error))
        hazards = save_despite_hazards(quantized, folder, threads=1, progress=False)
    said = [str(warning.message) for warning in caught if warning.category is LazyCkptWarning]
    if known and known.outcome != REFUSED and _model_files(folder) == _model_files(folder.with_name(f"{format}-None")):
        return replace(known, target=target, hazards=hazards)
    check = Checkpoint.open(folder).check(target=TARGET)
    observed = observe(folder)
    causes = check.causes[TARGET]
    is_warned_of = any(TARGET in cause and cause in " ".join(said) for cause in causes)
    cause = " ".join(causes) or observed.cause
    outcome = observed.outcome.value
    return Result(model_type, format, target, outcome, cause, check.loaders[TARGET], is_warned_of, hazards)


def _model_files(folder: Path) -> list[bytes]:
    return [(folder / name).read_bytes() for name in ("config.json", "model.safetensors")]


def results_for(model_type: str, formats: list[str], scratch: Path) -> Iterator[Result]:
    """For each format, without a target and then for transformers."""
    source = save_tiny(model_type, scratch / model_type / "source")
    for format in formats:
        untargeted = run(model_type, source, format, None)
        yield untargeted
        yield run(model_type, source, format, TARGET, untargeted)
    shutil.rmtree(source.parent)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TINY_TYPES, help="only these model types")
    parser.add_argument("--formats", default=",".join(JOBS), help="only these formats, with commas between")
    parser.add_argument("--json", type=Path, help="write every outcome to this file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    silence()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in arguments.types:
            for result in results_for(model_type, arguments.formats.split(","), Path(scratch)):
                results.append(result)
                if result.fault:
                    print(model_type, result.format, f"target={result.target}", result.fault, result.cause, flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    faults = sum(result.fault is not None for result in results)
    print(f"{len(results)} jobs, {faults} with a fault.")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())

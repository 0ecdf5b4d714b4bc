"""Prints what `explain` says that a GGUF fit on text needs, for the shapes of three large models.

Planning reads only headers, so the models are sparse files, and nothing is run.

python -m benchmarks.fit_plans
"""

import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.gguf import add_tokenizer
from benchmarks.measure import measure
from benchmarks.models import write_sparse_llama
from benchmarks.planning import write_deepseek
from lazyckpt.storage.sizes import GIB, MIB

CAP = 16 * GIB
MODELS: dict[str, Callable[[Path], Path]] = {
    "Llama 3 8B": partial(write_sparse_llama, hidden=4096, mlp=14336, vocabulary=128256, layers=32, group=4),
    "Llama 3 70B": partial(write_sparse_llama, hidden=8192, mlp=28672, vocabulary=128256, layers=80),
    "DeepSeek-V3 671B": write_deepseek,
}
# The command's dry run would refuse a disk without room. The data has as many tokens as are taken of a text.
_EXPLAIN = """
import json, sys
from lazyckpt import Checkpoint
dense = Checkpoint.open(sys.argv[1]).dequantize()
fitted = dense.quantize("gguf", fit="4.5bpw", calibration=[list(range(512))] * 64)
plan = fitted.explain(max_memory=int(sys.argv[2]))
print(json.dumps([plan.min_memory, plan.total_bytes, plan.disk_bytes, plan.operations, str(plan)]))
"""


class Needs(NamedTuple):
    """What a fit needs. The memory includes the whole process that planned it, as the command's cap does."""

    memory: int
    output_bytes: int
    disk_bytes: int
    operations: float
    times: str
    """The plan's words on how long that takes."""


def needs_of(source: Path) -> Needs:
    add_tokenizer(source)
    run = measure([sys.executable, "-c", _EXPLAIN, source, CAP])
    memory, output_bytes, disk_bytes, operations, text = json.loads(run.stdout)
    (times,) = re.findall(r"TFLOP, or (.*)\.", text)
    return Needs(memory + round(run.peak_mib * MIB), output_bytes, disk_bytes, operations, times)


def main() -> None:
    print(f"| Shape | Least cap, GiB | Output, GB | Disk under {CAP // GIB} GiB, GB | PFLOP | Time |")
    print("|---|--:|--:|--:|--:|---|")
    for name, write in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            needs = needs_of(write(Path(scratch, "model")))
        sizes = f"{needs.memory / GIB:.1f} | {needs.output_bytes / 1e9:.1f} | {needs.disk_bytes / 1e9:.0f}"
        print(f"| {name} | {sizes} | {needs.operations / 1e15:.1f} | {needs.times} |", flush=True)


if __name__ == "__main__":
    main()

"""Takes one expert tensor of gpt-oss-120b's size to MXFP4 and back under 256 MiB. Needs 10 GB of disk.

python -m benchmarks.big_experts [--folder SCRATCH] [--experts 128]
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import LAZYCKPT, measure
from benchmarks.models import write_model

CAP_MIB = 256
HIDDEN = 2880


def run(folder: Path, experts: int) -> dict[str, Any]:
    shapes = {"model.layers.0.mlp.experts.gate_up_proj": (experts, HIDDEN, 2 * HIDDEN)}
    dense = write_model(folder / "dense", shapes, {"model_type": "gpt_oss", "dtype": "bfloat16"})
    packed, decoded = folder / "packed", folder / "decoded"
    commands: dict[str, list[object]] = {
        "quantize": ["convert", dense, packed, "--quantize", "mxfp4"],
        "dequantize": ["convert", packed, decoded, "--dequantize"],
        "verify": ["verify", decoded, dense, "--json"],
    }
    runs = {name: measure([*LAZYCKPT, *words, "--max-memory", f"{CAP_MIB}MiB"]) for name, words in commands.items()}
    return {
        "dense_mib": (dense / "model.safetensors").stat().st_size / 2**20,
        "seconds": {name: round(result.seconds, 1) for name, result in runs.items()},
        "peak_mib": {name: round(result.peak_mib) for name, result in runs.items()},
        "cosine": json.loads(runs["verify"].stdout)["overall"]["cosine"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to put the scratch files")
    parser.add_argument("--experts", type=int, default=128)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        figures = run(Path(scratch), arguments.experts)
    print(json.dumps(figures, indent=2))
    if max(figures["peak_mib"].values()) > CAP_MIB:
        raise SystemExit(f"The peak passed {CAP_MIB} MiB.")


if __name__ == "__main__":
    main()

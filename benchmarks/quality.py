"""Measures how far each format and method takes SmolLM2's predictions from the original's, beside the peers'.

python -m benchmarks.quality [ROW ...] [--folder FOLDER] [--chart FILE]
"""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks import chart, texts
from benchmarks.measure import LAZYCKPT, measure, peer_python, verdict
from lazyckpt import Checkpoint, LazyCkptWarning

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLMCOMPRESSOR = "llmcompressor GPTQ"
PEERS = {LLMCOMPRESSOR: "llmcompressor_gptq", "AutoRound": "auto_round", "DWQ": "mlx_dwq"}
"""Each with its job in `peers.py`."""
_MOST_SECONDS = 3600
_TIMED_OUT = 124


@dataclass(frozen=True)
class Row:
    format: str
    method: str
    flags: str
    """Of `lazyckpt convert`, where IDS stands for the calibration. For a peer, its job's last arguments."""

    @property
    def name(self) -> str:
        return f"{self.format}, {self.method}"


# SmolLM2 is 576 wide, which blocks and groups of 128 do not divide.
_FOUR_BITS = {"int4": "--quantize int4 --group-size 64", "nvfp4": "--quantize nvfp4", "mxfp4": "--quantize mxfp4"}
_MLX = {"mlx 4 bits": "--quantize mlx", "mlx 3 bits": "--quantize mlx --bits 3"}
_OTHERS = {
    "fp8": "--quantize fp8",
    "fp8-block": "--quantize fp8-block --block-size 64",
    "fp8-grok": "--quantize fp8-grok",
    "int8": "--quantize int8 --group-size 64",
    "int4 asymmetric": "--quantize int4 --group-size 64 --asymmetric",
    "nf4": "--quantize nf4",
    "nf4 double_quant": "--quantize nf4 --double-quant",
    "nf4-nemo": "--fake-quantize nf4-nemo",
}
_GPTQ = "--method gptq --calibration IDS"
ROWS = [
    *(Row(format, "nearest", flags) for format, flags in (_OTHERS | _FOUR_BITS | _MLX).items()),
    Row("nvfp4", "search without data", f"{_FOUR_BITS['nvfp4']} --method search"),
    Row("int4", "search on builtin", f"{_FOUR_BITS['int4']} --calibration builtin"),
    *(Row(format, "search", f"{flags} --calibration IDS") for format, flags in _FOUR_BITS.items()),
    *(Row(format, "gptq", f"{flags} {_GPTQ}") for format, flags in (_FOUR_BITS | _MLX).items()),
    Row("int4", LLMCOMPRESSOR, "W4A16 imatrix_mse"),
    Row("nvfp4", LLMCOMPRESSOR, "NVFP4A16 nvfp4_expanded_imatrix"),
    Row("int4", "AutoRound", ""),
    Row("mlx 4 bits", "DWQ", "4"),
]
TARGETS = {
    "nvfp4, search without data": 0.165,
    "int4, search on builtin": 0.235,
    "int4, search": 0.225,
    "nvfp4, search": 0.112,
    "int4, gptq": 0.080,
    "mlx 4 bits, gptq": 0.085,
    "mlx 3 bits, gptq": 0.36,
    "nvfp4, gptq": 0.070,
    "mxfp4, gptq": 0.180,
}
"""The largest KL that each is meant to have."""


class Bench:
    """Each row leaves its output and its figures in the folder, and is not run again while they are there."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        tokenizer = AutoTokenizer.from_pretrained(self._model)
        self._evaluation = texts.evaluation_ids(tokenizer)
        self._calibration = folder / "calibration.json"
        self._calibration.write_text(json.dumps(texts.calibration_ids(tokenizer)))

    def figures(self, row: Row) -> dict[str, Any] | None:
        """None if the job did not finish in time."""
        output = self._folder / row.name.replace(",", "").replace(" ", "-")
        record = output.with_suffix(".json")
        if not record.exists():
            shutil.rmtree(output, ignore_errors=True)
            run = measure(["timeout", _MOST_SECONDS, *self._command(row, output)], check=False)
            if run.status == _TIMED_OUT:
                return None
            if run.status:
                raise RuntimeError(f"{row.name} exited with {run.status}:\n{run.stderr[-4000:]}")
            result = Checkpoint.open(output)
            figures = result.evaluate(self._model, self._evaluation).to_dict()
            linear = sum(tensor.nbytes for name, tensor in result.items() if "_proj." in name)
            dense = sum(tensor.nbytes for name, tensor in Checkpoint.open(self._model).items() if "_proj." in name)
            figures |= {"bits": 16 * linear / dense, "seconds": run.seconds, "peak_mib": run.peak_mib}
            record.write_text(json.dumps(figures))
        return json.loads(record.read_text())

    def _command(self, row: Row, output: Path) -> list[object]:
        words = [self._calibration if word == "IDS" else word for word in row.flags.split()]
        if row.method not in PEERS:
            return [*LAZYCKPT, "convert", self._model, output, *words]
        script = Path(__file__).with_name("peers.py")
        python = peer_python("llmcompressor") if row.method == LLMCOMPRESSOR else sys.executable
        return [python, "-P", script, PEERS[row.method], self._model, output, self._calibration, *words]


def report(folder: Path, parts: Sequence[str]) -> dict[str, list[tuple[str, float, float]]]:
    """Prints the rows whose names contain one of `parts`, or all. Returns the points of KL against bits."""
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(folder)
    points: dict[str, list[tuple[str, float, float]]] = {}
    print("| Format | Method | Bits | KL | Standard error | Same top token | Seconds | MiB | Target |")
    print("|---|---|--:|--:|--:|--:|--:|--:|---|")
    for row in ROWS:
        if parts and not any(part in row.name for part in parts):
            continue
        figures = bench.figures(row)
        if figures is None:
            print(f"| {row.format} | {row.method} | | | | | over {_MOST_SECONDS} | | |", flush=True)
            continue
        cells = "{bits:.2f} | {kl:.4f} | {kl_error:.4f} | {top1:.1%} | {seconds:.1f} | {peak_mib:.0f}"
        target = TARGETS.get(row.name)
        outcome = f"{target}: {verdict(is_met=figures['kl'] <= target)}" if target else ""
        print(f"| {row.format} | {row.method} | {cells.format(**figures)} | {outcome} |", flush=True)
        if row.method in ("nearest", "search", "gptq", LLMCOMPRESSOR) and 4 < figures["bits"] < 5:
            points.setdefault(row.method, []).append((row.format, figures["bits"], figures["kl"]))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="run only the rows whose names contain one of these")
    parser.add_argument("--folder", type=Path, help="keep the outputs here, and take finished rows from it")
    parser.add_argument("--chart", type=Path, help="write an SVG plot of KL against size here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LazyCkptWarning)
    with tempfile.TemporaryDirectory() as scratch:
        points = report(arguments.folder or Path(scratch), arguments.rows)
    if arguments.chart:
        arguments.chart.write_text(chart.scatter(points, "bits for each linear weight", "KL divergence"))


if __name__ == "__main__":
    main()

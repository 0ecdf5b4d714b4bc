"""Measures `fit` and GPTQ in llama.cpp, against llama-quantize with an imatrix of the same tokens, at no more bytes.

python -m benchmarks.fitting [granite] [mixture] [smollm] --folder FOLDER [--chart FILE]

Each part takes about an hour on two cores. It needs cmake.
Whatever the folder holds from an earlier run is not made again.
"""

import argparse
import json
import statistics
import subprocess
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks import chart, quality, texts
from benchmarks.llama_cpp_kl import Scorer, native_build
from benchmarks.measure import verdict
from lazyckpt import Calibration, Checkpoint, LazyCkptWarning
from lazyckpt.engine.budget import Limits
from lazyckpt.formats.codecs.ggml_types import Q6_K
from lazyckpt.inference.gptq.work import GptqWork
from tests import llama_cpp

_SEQUENCES = 128
_EMBEDDING = "model.embed_tokens.weight"
_SECOND_STEP_BYTES = 256  # What one more step adds to a file's provenance.
_SEARCH, _OWN_TYPES, _FIT, _KEPT_EMBEDDING = "fit by search", "GPTQ", "fit", "fit with a Q6_K embedding"


@dataclass(frozen=True)
class Case:
    mix: str
    """The stock mix whose size it has, and whose KL it is compared with."""
    method: str
    target: float | None
    """The largest ratio that it is meant to have."""

    @property
    def file(self) -> str:
        return f"{self.mix}-{self.method}.gguf".replace(" ", "-")


HEADLINE = Case("q4_k_m", _FIT, 0.30)
MODELS = {
    "granite": (
        "ibm-granite/granite-4.0-350m",
        [
            Case("q4_k_m", _SEARCH, 0.60),
            Case("q4_k_m", _OWN_TYPES, 0.55),
            HEADLINE,
            Case("q4_k_m", _KEPT_EMBEDDING, 0.45),
            Case("q3_k_m", _FIT, 0.15),
            Case("q2_k", _FIT, 0.15),
            Case("iq3_xxs", _OWN_TYPES, None),
            Case("iq2_m", _OWN_TYPES, None),
            Case("iq2_m", _FIT, None),
        ],
    ),
    "mixture": ("ibm-granite/granite-3.1-1b-a400m-instruct", [Case("q4_k_m", _FIT, 0.5), Case("q3_k_m", _FIT, 0.5)]),
}


class Bench:
    """One model's files, made and scored in a folder."""

    def __init__(self, repo: str, folder: Path) -> None:
        self._folder = folder / repo.partition("/")[2]
        self._folder.mkdir(parents=True, exist_ok=True)
        original = snapshot_download(repo, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"])
        self._source = Checkpoint.open(original)
        self._tokenizer = AutoTokenizer.from_pretrained(original)
        self._ids = texts.calibration_ids(self._tokenizer, _SEQUENCES)
        self._scorer = Scorer(original, self._folder / "scores")
        self._native = native_build(folder / "llama.cpp")
        self._saved = self._folder / "calibration.safetensors"
        if not self._saved.exists():
            calibration = self._source.calibrate(self._ids)
            print(f"Calibrating: {calibration.save(self._saved).seconds:.0f} s", flush=True)
            calibration.save(self._folder / "imatrix.gguf", overwrite=True)

    def stock(self, mix: str) -> Path:
        path, dense = self._folder / f"{mix}.gguf", self._folder / "bf16.gguf"
        if not dense.exists():
            self._source.save(dense)
        if not path.exists():
            llama_cpp.run("quantize", "--imatrix", self._folder / "imatrix.gguf", dense, path, mix)
        return path

    def make(self, cases: Sequence[Case]) -> None:
        """Writes the cases' files. Those by GPTQ share one pass through the model."""
        chains = {case: self._chain(case) for case in cases if not (self._folder / case.file).exists()}
        works = [work for chain in chains.values() for work in chain._settled().sources if isinstance(work, GptqWork)]
        if works:
            start = time.monotonic()
            works[0].run(Limits(), progress=None, among=works)
            print(f"GPTQ for {len(works)} files: {time.monotonic() - start:.0f} s", flush=True)
        for case, chain in chains.items():
            predicted = chain.save(self._folder / case.file).plan.predicted_kl
            (self._folder / case.file).with_suffix(".json").write_text(json.dumps(predicted))

    def _chain(self, case: Case) -> Checkpoint:
        source, size = self._source, self.stock(case.mix).stat().st_size
        if case.method == _SEARCH:
            return source.quantize("gguf", fit=size, calibration=self._saved)
        # What `calibrate` gives for these ids, without running the model for the sensitivities again.
        measured = Calibration(
            replace(source._calibration(self._saved), sequences=self._ids), source._model, Checkpoint
        )
        if case.method == _OWN_TYPES:
            return source.quantize(case.mix, method="gptq", calibration=measured)
        if case.method == _FIT:
            return source.quantize("gguf", fit=size, calibration=measured)
        dense_bytes = source[_EMBEDDING].nbytes
        size += dense_bytes - dense_bytes // 2 // Q6_K.block * Q6_K.size - _SECOND_STEP_BYTES
        rest = source.quantize("gguf", fit=size, calibration=measured, exclude=_EMBEDDING)
        return rest.quantize("q6_k", include=_EMBEDDING)

    def report(self, cases: Sequence[Case]) -> dict[str, list[tuple[str, float, float]]]:
        """Prints each case's row, and returns the points of KL against size."""
        ids = texts.evaluation_ids(self._tokenizer)
        # llama.cpp rounds the activations of experts in any build.
        build = self._native if self._source.config.get("num_local_experts") else None
        points: dict[str, list[tuple[str, float, float]]] = {}
        print("| Size of | Method | Bytes | KL | Median | Predicted | Stock KL | Ratio | Target |")
        print("|---|---|--:|--:|--:|--:|--:|--:|---|")
        for case in cases:
            paths = self._folder / case.file, self.stock(case.mix)
            ours, stock = (self._scorer.divergences(path, ids, build) for path in paths)
            size, stock_size = (path.stat().st_size for path in paths)
            predicted = json.loads(paths[0].with_suffix(".json").read_text())
            ratio = _ratio(ours, stock)
            # The usual types have the stock file's tensors, and a longer header.
            is_met = ratio <= (case.target or 1) and (size <= stock_size or case.method == _OWN_TYPES)
            cells = [case.mix, case.method, f"{size:,}", f"{statistics.mean(ours):.4f}"]
            cells += [f"{statistics.median(ours):.4f}", f"{predicted:.4f}" if predicted else ""]
            cells += [f"{statistics.mean(stock):.4f}", f"{ratio:.3f}"]
            print("|", " | ".join(cells), "|", f"{case.target}: {verdict(is_met=is_met)} |" if case.target else "|")
            for label, own, own_size in ((case.method, ours, size), ("llama-quantize", stock, stock_size)):
                point = case.mix, own_size / 1e6, statistics.geometric_mean(own)
                if label != _KEPT_EMBEDDING and point not in points.setdefault(label, []):
                    points[label].append(point)
        return points

    def report_other_text(self, case: Case) -> None:
        """Prints a case's ratio on other kinds of text, with activations rounded as in generating, and its speed."""
        paths = self._folder / case.file, self.stock(case.mix)
        kinds = {"The same text": texts.evaluation_ids(self._tokenizer), **texts.unseen_ids(self._tokenizer)}
        print("\n| With rounded activations | KL | Stock KL | Ratio | Worst sequence's |\n|---|--:|--:|--:|--:|")
        for kind, ids in kinds.items():
            ours, stock = (self._scorer.divergences(path, ids, self._native) for path in paths)
            worst = max(one / other for one, other in zip(ours, stock, strict=True))
            figures = statistics.mean(ours), statistics.mean(stock), _ratio(ours, stock), worst
            print(f"| {kind} | {' | '.join(f'{figure:.3f}' for figure in figures)} |", flush=True)
        for path in paths:
            command = [self._native / "bin" / "llama-bench", "-m", path, "-r", "3", "-o", "json"]
            results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            print(f"{path.name}: {results[0]['avg_ts']:.0f} tokens/s of a prompt, {results[1]['avg_ts']:.0f} generated")


def _ratio(ours: Sequence[float], stock: Sequence[float]) -> float:
    """The geometric mean of the sequences' ratios, since a few sequences dominate the mean KL."""
    return statistics.geometric_mean(ours) / statistics.geometric_mean(stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*MODELS, "smollm"])
    parser.add_argument("--folder", type=Path, required=True, help="with 15 GB free")
    parser.add_argument("--chart", type=Path, help="write an SVG plot of granite's KL against size here")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LazyCkptWarning)
    for part in arguments.parts:
        if part == "smollm":
            quality.report(arguments.folder / part, ["mlx", "int4, gptq", "AutoRound"])
            continue
        repo, cases = MODELS[part]
        bench = Bench(repo, arguments.folder)
        bench.make(cases)
        points = bench.report(cases)
        if HEADLINE in cases:
            if arguments.chart:
                arguments.chart.write_text(chart.scatter(points, "megabytes", "KL divergence, geometric mean"))
            bench.report_other_text(HEADLINE)


if __name__ == "__main__":
    main()

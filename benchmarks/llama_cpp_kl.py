"""The KL divergence from a transformers model to a GGUF, by llama.cpp's own logits."""

import hashlib
import json
import subprocess
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from tests import llama_cpp

Ids = Sequence[int]


def native_build(folder: Path) -> Path:
    """Builds llama.cpp for this processor, once. conda-forge's build multiplies quantized rows without vector code."""
    if not (folder / "bin" / "llama-bench").exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DGGML_OPENMP=OFF", "-DLLAMA_BUILD_SERVER=OFF"]
        subprocess.run(["cmake", "-S", llama_cpp.SOURCE, "-B", folder, *options], check=True, capture_output=True)
        subprocess.run(["cmake", "--build", folder, "-j2", "--target", "llama-bench"], check=True, capture_output=True)
        (folder / "lib").symlink_to("bin")
        (folder / "include").symlink_to(llama_cpp.SOURCE.resolve() / "include")
    return folder


class Scorer:
    """Keeps the original's log-probabilities, and each file's scores, in `folder`."""

    def __init__(self, original: str, folder: Path) -> None:
        self._original = original
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def divergences(self, path: Path, sequences: Sequence[Ids], native: Path | None = None) -> list[float]:
        """Each sequence's mean KL. conda-forge's build multiplies in float32, and a `native` one rounds activations."""
        record = self._folder / f"{_digest([path.name, path.stat().st_mtime_ns, sequences, bool(native)])}.json"
        if not record.exists():
            score = partial(_divergence, path, native or llama_cpp.PREFIX)
            with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
                record.write_text(json.dumps(list(pool.map(score, sequences, self._references(sequences)))))
        return json.loads(record.read_text())

    def _references(self, sequences: Sequence[Ids]) -> list[Path]:
        paths = [self._folder / f"{_digest(ids)}.npy" for ids in sequences]
        if missing := [(ids, path) for ids, path in zip(sequences, paths, strict=True) if not path.exists()]:
            import torch
            from transformers import AutoModelForCausalLM

            model = AutoModelForCausalLM.from_pretrained(self._original, dtype=torch.float32)
            for ids, path in missing:
                with torch.no_grad():
                    logits = model(torch.tensor([ids]), use_cache=False).logits[0, :-1]
                np.save(path, logits.log_softmax(-1).half().numpy())
        return paths


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _divergence(path: Path, build: Path, ids: Ids, reference: Path) -> float:
    logits = llama_cpp.logits(path, ids, build)
    total = 0.0
    for found, stored in zip(logits, np.load(reference), strict=False):  # The last position predicts nothing.
        expected = _normalized(stored.astype(np.float32))
        total += float(np.exp(expected) @ (expected - _normalized(found)))
    return total / (len(ids) - 1)


def _normalized(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())

"""The KL divergence from a transformers model to a GGUF, by llama.cpp's own logits."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from tests import llama_cpp

Ids = Sequence[int]


class Scorer:
    """Keeps the original's log-probabilities, and each file's scores, in `folder`."""

    def __init__(self, original: str, folder: Path) -> None:
        self._original = original
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def divergences(self, path: Path, sequences: Sequence[Ids], *, rounds_activations: bool = False) -> list[float]:
        """Each sequence's mean KL. llama.cpp multiplies in float32 unless it `rounds_activations`, as in generating."""
        record = self._folder / f"{_digest([path.name, path.stat().st_mtime_ns, sequences, rounds_activations])}.json"
        if not record.exists():
            score = partial(_divergence, path, 16 if rounds_activations else None)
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


def _divergence(path: Path, at_once: int | None, ids: Ids, reference: Path) -> float:
    logits = llama_cpp.logits(path, ids, llama_cpp.PREFIX, at_once=at_once)
    total = 0.0
    for found, stored in zip(logits, np.load(reference), strict=False):  # The last position predicts nothing.
        expected = _normalized(stored.astype(np.float32))
        total += float(np.exp(expected) @ (expected - _normalized(found)))
    return total / (len(ids) - 1)


def _normalized(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())

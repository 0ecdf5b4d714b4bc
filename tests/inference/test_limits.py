"""Commands that run the model stay under their cap, and end quietly."""

import json
import re
import subprocess

import pytest
import torch

from benchmarks.measure import LAZYCKPT, measure
from lazyckpt import Checkpoint, LazyCkptWarning
from lazyckpt.inference import weights
from tests.inference.support import random_ids
from tests.support import llama_tensors, read_tensors, write_checkpoint


def test_evaluate_with_a_real_vocabulary_stays_under_its_least_cap(tmp_path):
    model = write_checkpoint(tmp_path / "model", *llama_tensors(layers=1, vocabulary=49152))
    (tmp_path / "ids.json").write_text(json.dumps(random_ids(4, 512)))
    command = [*LAZYCKPT, "evaluate", model, model, "--data", tmp_path / "ids.json", "--max-memory"]
    refusal = subprocess.run([*command, "700MiB"], capture_output=True, text=True).stderr
    assert "leaked" not in refusal, "Triton's objects are freed at the exit"
    cap = int(re.search(r"needs at least (\d+)MiB", refusal)[1]) + 8
    assert measure([*command, f"{cap}MiB"]).peak_mib <= cap


def test_bfloat16_products_come_in_few_shapes_however_the_experts_are_routed(tiny, tmp_path, monkeypatch):
    """oneDNN keeps compiled code for each shape, on the processors that have these products."""
    source = Checkpoint.open(tiny("qwen3_moe")).cast("bfloat16")
    ids = [random_ids(1, length, seed=length)[0] for length in range(40, 70)]
    monkeypatch.setattr(weights, "_is_quick_in_bfloat16", lambda device: False)
    source.calibrate(ids).save(tmp_path / "exact.safetensors")

    rows = set()
    linear = torch.nn.functional.linear

    class Watcher:
        @staticmethod
        def linear(inputs, block, bias=None):
            if inputs.dtype is torch.bfloat16:
                rows.add(len(inputs))
            return linear(inputs, block, bias)

    monkeypatch.setattr(weights, "functional", Watcher)
    monkeypatch.setattr(weights, "_is_quick_in_bfloat16", lambda device: True)
    source.calibrate(ids).save(tmp_path / "narrow.safetensors")
    assert rows == {16, 64, 128}
    name = "model.layers.0.self_attn.o_proj.weight.importance"
    exact, narrow = (read_tensors(tmp_path / f"{kind}.safetensors")[name] for kind in ("exact", "narrow"))
    torch.testing.assert_close(narrow, exact, rtol=0.02, atol=0)


def test_an_expert_counts_once_however_many_matrices_it_has(tiny, tmp_path):
    source = Checkpoint.open(tiny("granitemoe"))
    count = source.config["num_local_experts"] * source.config["num_hidden_layers"]
    with pytest.warns(LazyCkptWarning, match=f"of {count} experts saw fewer"):
        source.calibrate([[7] * 40] * 4).save(tmp_path / "importance.safetensors")

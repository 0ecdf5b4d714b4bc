"""Commands that run the model stay under their cap, and end quietly."""

import gc
import itertools
import json
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

from benchmarks.measure import LAZYCKPT, measure
from lazyckpt import Checkpoint, LazyCkptWarning
from lazyckpt.engine import budget
from lazyckpt.graph.collector import collector_paused
from lazyckpt.inference import weights
from lazyckpt.inference.stash import Stash
from lazyckpt.storage import system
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


@pytest.mark.parametrize(
    "steps",
    [
        "--quantize=mlx --fit=4bpw --calibration=IDS",
        "--quantize=int4 --include=self_attn --calibration=IDS "
        "--quantize=int4 --include=mlp --method=gptq --calibration=IDS",
    ],
    ids=["fit", "search, then GPTQ"],
)
def test_a_job_that_runs_the_model_twice_stays_under_the_least_cap_that_it_names(tmp_path, steps):
    model = write_checkpoint(tmp_path / "model", *llama_tensors(hidden=256, mlp=2048, layers=1))
    (tmp_path / "ids.json").write_text(json.dumps(random_ids(4, 512)))
    flags = [flag.replace("IDS", str(tmp_path / "ids.json")) for flag in steps.split()]
    command = [*LAZYCKPT, "convert", model, tmp_path / "out", *flags]
    least = json.loads(measure([*command, "--dry-run", "--json"]).stdout)["min_memory"]
    assert measure([*command, "--max-memory", least]).peak_mib <= least / 2**20


def test_a_run_leaves_no_stash_behind_for_the_next_to_come_on_top_of(tiny, tmp_path):
    gc.collect()
    with collector_paused():
        Checkpoint.open(tiny("llama")).calibrate(random_ids()).save(tmp_path / "calibration.safetensors")
        assert not [each for each in gc.get_objects() if type(each) is Stash]


@pytest.mark.parametrize(("growth", "is_trimmed"), [(2**30, False), (2**31 - 2**26, True)])
def test_near_the_cap_each_product_first_returns_freed_memory(tiny, tmp_path, monkeypatch, growth, is_trimmed):
    """A mixture's temporaries would else fragment the heap by hundreds of megabytes."""
    events = []
    linear = torch.nn.functional.linear

    def product(*arguments):
        events.append("product")
        return linear(*arguments)

    monkeypatch.setattr(weights, "functional", SimpleNamespace(linear=product))
    monkeypatch.setattr(system, "resident_bytes", lambda: growth * ("product" in events))
    monkeypatch.setattr(system, "return_freed_memory", lambda: events.append("trim"))
    Checkpoint.open(tiny("llama")).calibrate(random_ids()).save(tmp_path / "c.safetensors", max_memory=2**31)
    assert (("product", "product") not in itertools.pairwise(events)) == is_trimmed


def test_a_cap_that_an_earlier_part_of_the_job_filled_is_not_refused(monkeypatch):
    limits = budget.Limits(max_memory=8 * 2**30, whole_process=True)
    monkeypatch.setattr(budget, "_after_planning", None)
    monkeypatch.setattr(system, "peak_resident_bytes", lambda: 2**30)
    budget.end_planning(limits)
    monkeypatch.setattr(system, "peak_resident_bytes", lambda: limits.max_memory)
    assert budget.settle_cap(limits, 2**30)[0] == limits.max_memory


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

"""Has PEFT make adapters for tiny models of many architectures, and compares lazyckpt's merges with PEFT's own.

`python -m tests.steps.lora.sweep` runs them all, and exits 1 on any fault.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import peft
import torch

from lazyckpt import Checkpoint, RefusedError
from tools.transformers_loading import load, save_tiny
from tools.transformers_models import outputs_of, silence
from tools.transformers_sizes import TINY_TYPES

EXACT = "exact"
FAULT = "fault"
NO_ORACLE = "no oracle"
"""PEFT cannot adapt the model, or its own merge changes the outputs."""
NO_TARGETS = "no targets"

# Both sides compute in float32, but may sum the ranks in another order.
_WEIGHT_TOLERANCE = 1e-6
_OUTPUT_TOLERANCE = 1e-3


class Result(NamedTuple):
    outcome: str
    cause: str = ""


def all_linear(model):
    return {"target_modules": "all-linear"}


def plain_linear(model):
    """For models in which `all-linear` takes layers that PEFT forbids, or that are not called as plain ones are."""
    head = model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear and module is not head]
    return {"target_modules": [name for name in names if not name.endswith(("out_proj", "dt_proj"))]}


def fused_experts(model):
    stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    endings = {".".join(name.split(".")[-2:]) for name in stacks}
    targets = sorted(ending for ending in endings if ending.startswith("experts."))
    return {"target_modules": [], "target_parameters": targets} if targets else None


# For each kind of adapter, the ways to choose its targets. The first that PEFT merges rightly is the oracle.
KINDS = {"linear": (all_linear, plain_linear), "experts": (fused_experts,)}


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def merged_by_peft(base, folder, choose_targets):
    """Saves an adapter in `folder`. Returns PEFT's merged model and the unmerged outputs, or why there are none."""
    model, _ = load(base, dtype=torch.float32)
    targets = choose_targets(model)
    if targets is None:
        return Result(NO_TARGETS)
    before = outputs_of(model)
    try:
        torch.manual_seed(1)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **targets)).eval()
        for name, parameter in wrapped.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.05)
        wrapped.save_pretrained(folder, save_embedding_layers=False)
        expected = outputs_of(model)
        merged = wrapped.merge_and_unload()
        error = relative_error(outputs_of(merged), expected)
    except Exception as problem:  # PEFT and a model's own code may raise anything.
        return Result(NO_ORACLE, f"{type(problem).__name__}: {str(problem)[:120]}")
    if not error < _OUTPUT_TOLERANCE:
        return Result(NO_ORACLE, f"PEFT's own merge is off by {error:.1%}.")
    assert relative_error(before, expected) > 5 * _OUTPUT_TOLERANCE, "The adapter has too little effect to judge."
    return merged, expected


def judge(base, adapter, reference, expected, **options):
    """Merges, loads the result in transformers, and compares every parameter and the outputs."""
    output = adapter.with_name(f"{adapter.name}-merged")
    try:
        Checkpoint.open(base).lora_merge(adapter, dtype="float32", **options).save(output, threads=1, progress=False)
    except RefusedError as error:
        return Result(FAULT, str(error))
    model, misfits = load(output, dtype=torch.float32)
    if misfits:
        return Result(FAULT, str(misfits))
    theirs = dict(reference.named_parameters())
    ours = dict(model.named_parameters())
    if ours.keys() != theirs.keys():
        return Result(FAULT, f"The parameters differ: {sorted(ours.keys() ^ theirs.keys())[:3]}.")
    for name, parameter in ours.items():
        if not torch.allclose(parameter, theirs[name], rtol=0, atol=_WEIGHT_TOLERANCE):
            return Result(FAULT, f"{name} differs.")
    error = relative_error(outputs_of(model), expected)
    return Result(EXACT) if error < _OUTPUT_TOLERANCE else Result(FAULT, f"The outputs are off by {error:.1%}.")


def results_for(model_type, scratch):
    """The result for each kind of adapter."""
    base = save_tiny(model_type, scratch / model_type / "base")
    results = {}
    for kind, choices in KINDS.items():
        for choose_targets in choices:
            adapter = base.with_name(choose_targets.__name__)
            oracle = merged_by_peft(base, adapter, choose_targets)
            if not isinstance(oracle, Result):
                results[kind] = judge(base, adapter, *oracle)
                break
            results[kind] = oracle
    shutil.rmtree(base.parent)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TINY_TYPES, help="only these model types")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    silence()
    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in arguments.types:
            for kind, (outcome, cause) in results_for(model_type, Path(scratch)).items():
                counts[kind, outcome] += 1
                if outcome in (FAULT, NO_ORACLE):
                    print(model_type, kind, outcome, cause, flush=True)
    for (kind, outcome), count in sorted(counts.items()):
        print(f"{kind}, {outcome}: {count}")
    return int(any(outcome == FAULT for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())

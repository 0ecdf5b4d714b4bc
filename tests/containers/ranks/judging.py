"""What must hold of every run that `trainers` makes."""

import torch

from lazyckpt import Checkpoint
from lazyckpt.cli import main
from tests.containers.ranks.trainers import FROZEN
from tests.support import assert_same_bits, computed, load_model, logits, read_tensors


def source_of(run):
    return run / "saved" / "global_step_2" / "actor" if run.name.startswith("fsdp") else run / "saved"


def assert_converts(run, out, source=None):
    """The command gives the trained model, and the tensors are those that the trainer's own tool gathers."""
    truth = torch.load(run / "truth.pt")
    if source is None and "tensors" in truth:
        assert_same_bits(computed(Checkpoint.open(source_of(run))), expected_tensors(run, truth["tensors"]))
    source = source or source_of(run)
    assert main(["convert", str(source), str(out), "--like", str(run / "base"), "--max-memory", "4GiB"]) == 0
    assert read_tensors(out).keys() == read_tensors(run / "base").keys()
    assert (out / "config.json").read_bytes() == (run / "base" / "config.json").read_bytes()

    options = {"experts_implementation": "eager"} if "experts" in run.name else {}  # The others need even sizes.
    model = load_model(out, dtype=torch.bfloat16 if "bf16" in run.name else torch.float32, **options)
    torch.testing.assert_close(logits(model), truth["logits"], atol=2e-5, rtol=0)
    assert (logits(load_model(run / "base", **options)) - truth["logits"]).abs().max() > 0.1


def expected_tensors(run, gathered):
    if run.name.startswith("fsdp") and "tied" in run.name:  # Its folder has a config, so the head is stored once.
        del gathered["lm_head.weight"]
    if run.name.startswith("zero1") and "frozen" in run.name:  # zero_to_fp32 loses these at stage 1.
        name = f"model.{FROZEN}.weight"
        assert name not in gathered
        gathered[name] = read_tensors(run / "base")[name].to(torch.bfloat16 if "bf16" in run.name else torch.float32)
    return gathered

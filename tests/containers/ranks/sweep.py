"""Every trainer, number of ranks and option, of which the tests run a sample.

python -m tests.containers.ranks.sweep
"""

import tempfile
from pathlib import Path

from tests.containers.ranks.judging import assert_converts
from tests.containers.ranks.trainers import train

OPTIONS = {
    "zero1": ["", "-tied-frozen-bf16"],
    "zero2": ["", "-tied-frozen", "-tied-frozen-bf16"],
    "zero3": ["", "-tied-frozen", "-tied-frozen-bf16"],
    "fsdp": ["", "-tied", "-experts"],
    "megatron": ["", "-qwen2-tied", "-qwen3"],
}
RUNS = [f"{trainer}-{ranks}{option}" for trainer, options in OPTIONS.items() for option in options for ranks in (2, 3)]
RUNS += ["zero3-1-frozen", "fsdp-1", "fsdp-4-hybrid", "fsdp-2-classic", "fsdp-3-classic"]


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train(folder, RUNS)
        for run in RUNS:
            assert_converts(folder / run, folder / run / "out")
    print(f"All {len(RUNS)} runs give the trained model's logits.")


if __name__ == "__main__":
    main()

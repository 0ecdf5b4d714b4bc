"""Measures what each format costs SmolLM2: the error of its linear weights, and perplexity on a short text.

python -m benchmarks.quality [--model FOLDER_OR_REPO] [--text FILE]
"""

import argparse
import math
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from lazyckpt import Checkpoint, LazyCkptWarning

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("quality.txt")
# SmolLM2 is 576 wide, which blocks and groups of 128 do not divide.
FORMATS: list[tuple[str, dict[str, Any]]] = [
    ("fp8", {}),
    ("fp8-block", {"block_size": 64}),
    ("fp8-grok", {}),
    ("int8", {"group_size": 64}),
    ("int4", {"group_size": 64}),
    ("int4", {"group_size": 64, "asymmetric": True}),
    ("mxfp4", {}),
    ("nvfp4", {}),
    ("nf4", {}),
    ("nf4", {"double_quant": True}),
    ("nf4-nemo", {}),
]


def perplexity(checkpoint: Checkpoint, tokens: torch.Tensor) -> float:
    """In float32, so that only the weights differ."""
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        checkpoint.save(Path(scratch, "model"))
        model = AutoModelForCausalLM.from_pretrained(Path(scratch, "model"), dtype=torch.float32)
        return math.exp(model(tokens, labels=tokens).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--text", type=Path, default=TEXT)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", LazyCkptWarning)
    folder = arguments.model
    if not Path(folder).exists():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    source = Checkpoint.open(folder)
    tokens = AutoTokenizer.from_pretrained(folder)(arguments.text.read_text(), return_tensors="pt").input_ids
    print(f"dense: perplexity {perplexity(source, tokens):.2f} over {tokens.numel()} tokens", flush=True)
    for format, options in FORMATS:
        rounded = source.fake_quantize(format, **options)
        linear = source.select(*(name for name in source if name.endswith("_proj.weight")))
        error = rounded.select(*linear).verify(linear).overall.relative_error
        print(f"{format} {options or ''}: error {error:.2%}, perplexity {perplexity(rounded, tokens):.2f}", flush=True)


if __name__ == "__main__":
    main()

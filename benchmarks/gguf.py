"""The standard model to GGUF, beside llama.cpp's converter with llama-quantize, and beside `cp -r`.

Each figure is a whole process followed by `sync`, on all of this machine's cores.
"""

import argparse
import io
import os
import random
import shutil
import string
import sys
import tempfile
from pathlib import Path

from benchmarks import models
from benchmarks.measure import LAZYCKPT, LLAMA_CPP, verdict
from benchmarks.standard import Timings

_LEAST_SPEED_UP = {"q4_k_m": 5}
_MOST_TIMES_COPY = {"q8_0": 1.25}


def add_tokenizer(folder: Path) -> None:
    """SentencePiece, which the converter takes without knowing it, with as many tokens as the model has rows."""
    import sentencepiece

    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=7)) for _ in range(20_000)]
    lines = (" ".join(generator.choices(words, k=20)) for _ in range(5_000))
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines,
        model_writer=file,
        model_type="bpe",
        vocab_size=models.VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())


def peer_commands(source: Path, outputs: Path, mix: str) -> list[list[object]]:
    dense = outputs / "dense.gguf"
    converter = LLAMA_CPP / "source" / "convert_hf_to_gguf.py"
    return [
        [sys.executable, converter, source, "--outtype", "bf16", "--outfile", dense],
        [LLAMA_CPP / "prefix/bin/llama-quantize", dense, outputs / "m.gguf", mix, len(os.sched_getaffinity(0))],
    ]


def row(source: Path, outputs: Path, mix: str, rounds: int, peer_rounds: int) -> str:
    command = [*LAZYCKPT, "convert", source, outputs / "m.gguf", "--quantize", mix, "--max-memory", "256MiB"]
    first, ours, copy, peer = Timings(), Timings(), Timings(), Timings()
    shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
    first.take([command], outputs)
    for _ in range(rounds):
        copy.take([["cp", "-r", "--reflink=never", source, outputs / "copy"]], outputs)
        ours.take([command], outputs)
    for _ in range(peer_rounds):
        peer.take(peer_commands(source, outputs, mix), outputs)
    cells = [mix, f"{ours.median:.2f} ({first.median:.1f})", f"{ours.peak_mib:.0f} ({first.peak_mib:.0f})"]
    cells += [f"{copy.median:.2f}", f"{ours.median / copy.median:.2f}"]
    cells += [f"{peer.median:.1f}", f"{peer.peak_mib:.0f}", f"{peer.median / ours.median:.1f}"]
    cells.append(outcome(mix, ours.median / copy.median, peer.median / ours.median))
    return f"| {' | '.join(cells)} |"


def outcome(mix: str, times_copy: float, speed_up: float) -> str:
    if least := _LEAST_SPEED_UP.get(mix):
        return f"a speed-up of {least}: {verdict(is_met=speed_up >= least)}"
    if most := _MOST_TIMES_COPY.get(mix):
        return f"{most} times `cp`: {verdict(is_met=times_copy <= most)}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mixes", nargs="*", default=["q4_k_m", "q8_0"])
    parser.add_argument("--folder", help="on the disk to measure, with 7 GB free (default: the temporary folder)")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-rounds", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        os.environ["LAZYCKPT_KERNEL_CACHE"] = str(folder / "kernels")
        config = models.standard_config(arguments.layers) | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
        shapes = models.standard_shapes(arguments.layers)
        source = models.write_model(folder / "model", shapes, config, shard_bytes=1_200_000_000)
        add_tokenizer(source)
        print("| Mix | Seconds (first run) | MiB (first run) | `cp` seconds | Times `cp` ", end="")
        print("| llama.cpp | MiB | Speed-up | Target |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
        for mix in arguments.mixes:
            print(row(source, folder / "outputs", mix, arguments.rounds, arguments.peer_rounds), flush=True)


if __name__ == "__main__":
    main()

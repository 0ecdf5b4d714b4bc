"""The standard model to GGUF, beside llama.cpp's converter with llama-quantize, and beside `cp -r`.

Each figure is a whole process followed by `sync`, on all of this machine's cores.
"""

import argparse
import io
import os
import random
import shutil
import string
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.measure import LAZYCKPT, LLAMA_CPP, verdict
from benchmarks.standard import Timings

_LEAST_SPEED_UP = {"q4_k_m": 5, "iq3_m": 4, "iq2_xs": 4}
_FAMILY = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "q5_k_m", "q6_k", "q8_0")
_MOST_TIMES_COPY = {"q8_0": 1.25}


def add_tokenizer(folder: Path, tokens: int = models.VOCABULARY) -> None:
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
        vocab_size=tokens,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(file.getvalue())


def write_imatrix(path: Path, layers: int) -> Path:
    """Random importance for each matrix, in llama.cpp's older flat form. Measuring it would take far longer."""
    generator = np.random.default_rng(0)
    inputs = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up"), models.HIDDEN)
    inputs["ffn_down"] = models.MLP
    pieces = [struct.pack("<i", layers * len(inputs))]
    for layer in range(layers):
        for matrix, count in inputs.items():
            name = f"blk.{layer}.{matrix}.weight".encode()
            pieces.append(struct.pack(f"<i{len(name)}sii", len(name), name, 1, count))
            pieces.append(generator.lognormal(size=count).astype("<f4").tobytes())
    path.write_bytes(b"".join(pieces))
    return path


def peer_commands(source: Path, outputs: Path, mix: str, imatrix: Path | None) -> list[list[object]]:
    quantize = [LLAMA_CPP / "prefix/bin/llama-quantize", *(["--imatrix", imatrix] if imatrix else [])]
    dense = outputs / "dense.gguf"
    converter = LLAMA_CPP / "source" / "convert_hf_to_gguf.py"
    return [
        [sys.executable, converter, source, "--outtype", "bf16", "--outfile", dense],
        [*quantize, dense, outputs / f"{mix}.gguf", mix, len(os.sched_getaffinity(0))],
    ]


def row(source: Path, outputs: Path, mix: str, imatrix: Path | None, rounds: int, peer_rounds: int) -> str:
    command = [*LAZYCKPT, "convert", source, outputs / "m.gguf", "--quantize", mix, "--max-memory", "256MiB"]
    command += ["--calibration", imatrix] if imatrix else []
    first, ours, copy, peer = Timings(), Timings(), Timings(), Timings()
    shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
    first.take([command], outputs)
    for _ in range(rounds):
        copy.take([["cp", "-r", "--reflink=never", source, outputs / "copy"]], outputs)
        ours.take([command], outputs)
    for _ in range(peer_rounds):
        peer.take(peer_commands(source, outputs, mix, imatrix), outputs)
    cells = [mix, f"{ours.median:.2f} ({first.median:.1f})", f"{ours.peak_mib:.0f} ({first.peak_mib:.0f})"]
    cells += [f"{copy.median:.2f}", f"{ours.median / copy.median:.2f}"]
    cells += [f"{peer.median:.1f}", f"{peer.peak_mib:.0f}", f"{peer.median / ours.median:.1f}"]
    cells.append(outcome(mix, ours.median / copy.median, peer.median / ours.median))
    return f"| {' | '.join(cells)} |"


def family_row(source: Path, outputs: Path, rounds: int, peer_rounds: int) -> str:
    """Eight mixes by one `release`, beside the converter and a run of llama-quantize for each."""
    command = [*LAZYCKPT, "release", source, outputs / "m", "--variants", ",".join(_FAMILY), "--max-memory", "512MiB"]
    converter, _ = peer_commands(source, outputs, "", None)
    quantizers = [peer_commands(source, outputs, mix, None)[1] for mix in _FAMILY]
    first, ours, peer = Timings(), Timings(), Timings()
    shutil.rmtree(os.environ["LAZYCKPT_KERNEL_CACHE"], ignore_errors=True)
    first.take([command], outputs)
    for _ in range(rounds):
        ours.take([command], outputs)
    for _ in range(peer_rounds):
        peer.take([converter, *quantizers], outputs)
    speed_up = peer.median / ours.median
    cells = ["family", f"{ours.median:.2f} ({first.median:.1f})", f"{ours.peak_mib:.0f} ({first.peak_mib:.0f})", "", ""]
    cells += [f"{peer.median:.1f}", f"{peer.peak_mib:.0f}", f"{speed_up:.1f}"]
    cells.append(f"a speed-up of 10: {verdict(is_met=speed_up >= 10 and ours.peak_mib < 512)}")
    return f"| {' | '.join(cells)} |"


def outcome(mix: str, times_copy: float, speed_up: float) -> str:
    if least := _LEAST_SPEED_UP.get(mix):
        return f"a speed-up of {least}: {verdict(is_met=speed_up >= least)}"
    if most := _MOST_TIMES_COPY.get(mix):
        return f"{most} times `cp`: {verdict(is_met=times_copy <= most)}"
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "mixes", nargs="*", default=["q4_k_m", "q8_0", "iq3_m", "iq2_xs", "family"], help="name one to measure it alone"
    )
    parser.add_argument("--folder", help="on the disk to measure, with 12 GB free (default: the temporary folder)")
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
        imatrix = write_imatrix(folder / "imatrix.dat", arguments.layers)
        print("| Mix | Seconds (first run) | MiB (first run) | `cp` seconds | Times `cp` ", end="")
        print("| llama.cpp | MiB | Speed-up | Target |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
        for mix in arguments.mixes:
            if mix == "family":
                print(family_row(source, folder / "outputs", arguments.rounds, arguments.peer_rounds), flush=True)
                continue
            own = imatrix if mix.lower().startswith(("iq1", "iq2", "iq3", "q2_k_s")) else None
            print(row(source, folder / "outputs", mix, own, arguments.rounds, arguments.peer_rounds), flush=True)


if __name__ == "__main__":
    main()

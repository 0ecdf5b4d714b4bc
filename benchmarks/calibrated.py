"""Calibrates, quantizes by GPTQ and evaluates models three times the size of a memory cgroup, inside it.

GPTQ is killed half way, and run again. It needs the right to make a cgroup, and 10 GB of disk.

python -m benchmarks.calibrated [dense] [experts] [--folder FOLDER]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import models
from benchmarks.cgroup import memory_cgroup
from benchmarks.measure import LAZYCKPT, checkout_environment, measure
from benchmarks.standard import size_of

LIMIT = 1 << 30
_HIDDEN = 1024
_EXPERT_WIDTH = 512


def write_dense(folder: Path) -> int:
    """Returns the number of layers."""
    layers = 168
    matrices = _mlp("mlp", 2 * _HIDDEN)
    _write(folder, layers, matrices, {"intermediate_size": 2 * _HIDDEN})
    return layers


def write_experts(folder: Path) -> int:
    """One layer alone is larger than the limit."""
    layers = 3
    experts = 352
    matrices = {"mlp.gate": (experts, _HIDDEN), "self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
    for expert in range(experts):
        matrices |= _mlp(f"mlp.experts.{expert}", _EXPERT_WIDTH)
    config = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts_per_tok": 8}
    _write(folder, layers, matrices, config | {"num_experts": experts, "moe_intermediate_size": _EXPERT_WIDTH})
    return layers


def _mlp(module: str, width: int) -> dict[str, tuple[int, ...]]:
    widening = dict.fromkeys((f"{module}.gate_proj", f"{module}.up_proj"), (width, _HIDDEN))
    return widening | {f"{module}.down_proj": (_HIDDEN, width)}


def _write(folder: Path, layers: int, own: models.Shapes, config: dict[str, object]) -> None:
    modules = {f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qkvo"}
    modules |= {"input_layernorm": (_HIDDEN,), "post_attention_layernorm": (_HIDDEN,), **own}
    shapes = {
        f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in modules.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (models.VOCABULARY, _HIDDEN))
    shapes["model.norm.weight"] = (_HIDDEN,)
    sizes = {"hidden_size": _HIDDEN, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    models.write_model(folder, shapes, models.standard_config(layers) | sizes | config, shard_bytes=1_200_000_000)


def kill_after(command: Sequence[object], layers: int, scratch: Path) -> None:
    with subprocess.Popen(list(map(str, command)), env=checkout_environment(), stderr=subprocess.DEVNULL) as job:
        while not any(json.loads(file.read_text())["stages"] >= layers for file in scratch.rglob("record.json")):
            if job.poll() is not None:
                raise RuntimeError(f"{command} ended early, with status {job.returncode}")
            time.sleep(0.5)
        job.kill()


def run(name: str, folder: Path) -> None:
    source = folder / "source"
    output = folder / "output"
    layers = (write_dense if name == "dense" else write_experts)(source)
    data = folder / "ids.json"
    data.write_text(json.dumps([random.Random(row).choices(range(models.VOCABULARY), k=128) for row in range(2)]))
    os.environ["HF_ASSETS_CACHE"] = str(folder / "scratch")
    gptq = ["convert", source, output, "--quantize", "int4", "--method", "gptq", "--calibration", data]
    jobs = {
        "calibrate": ["calibrate", source, folder / "importance.safetensors", "--data", data],
        "gptq, after a kill": gptq,
        "evaluate": ["evaluate", output, source, "--data", data],
    }
    print(f"{name}: {size_of(source) / 1e9:.2f} GB in {layers} layers, inside {LIMIT >> 20} MiB", flush=True)
    with memory_cgroup(LIMIT) as inside:
        for label, arguments in jobs.items():
            if arguments is gptq:
                kill_after([*inside, *LAZYCKPT, *gptq], layers // 2, folder / "scratch")
            result = measure([*inside, *LAZYCKPT, *arguments])
            said = [line for line in (result.stderr + result.stdout).splitlines() if "Resuming" in line or "KL" in line]
            print(f"  {label}: {result.seconds:.0f} s, peak {result.peak_mib:.0f} MiB.", *said, flush=True)
    measure([*LAZYCKPT, "verify", output, source])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["dense", "experts"])
    parser.add_argument("--folder", help="on a disk (default: the temporary folder)")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            run(name, Path(folder))


if __name__ == "__main__":
    main()

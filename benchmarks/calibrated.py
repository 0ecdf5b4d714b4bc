"""Calibrates, quantizes by GPTQ, evaluates and fits models three times the size of a memory cgroup, inside it.

GPTQ and the fit are killed half way, and run again. It needs the right to make a cgroup, and 10 GB of disk.

python -m benchmarks.calibrated [dense] [experts] [--jobs JOB ...] [--folder FOLDER]
python -m benchmarks.calibrated busy

The second times a small GPTQ job alone and beside busy processes, in under a minute, and needs no cgroup.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import models
from benchmarks.cgroup import memory_cgroup
from benchmarks.gguf import add_tokenizer
from benchmarks.measure import LAZYCKPT, checkout_environment, measure, verdict
from benchmarks.standard import size_of
from lazyckpt import Checkpoint
from lazyckpt.storage.system import core_count

LIMIT = 1 << 30
JOBS = ("calibrate", "gptq", "fit")
_BITS = 4.5
_HIDDEN = 1024
_EXPERT_WIDTH = 512
_BUSY_FOR_EACH_CORE = 2.5
_MARGIN = 1.25  # On the fair share: a thread that wakes has to wait for the rest of another's time slice.
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10000))"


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
    config["norm_topk_prob"] = True  # llama.cpp has no other way.
    _write(folder, layers, matrices, config | {"num_experts": experts, "moe_intermediate_size": _EXPERT_WIDTH})
    return layers


def _mlp(module: str, width: int) -> dict[str, tuple[int, ...]]:
    widening = dict.fromkeys((f"{module}.gate_proj", f"{module}.up_proj"), (width, _HIDDEN))
    return widening | {f"{module}.down_proj": (_HIDDEN, width)}


def _write(
    folder: Path, layers: int, own: models.Shapes, config: dict[str, object], vocabulary: int = models.VOCABULARY
) -> None:
    modules = {f"self_attn.{name}_proj": (_HIDDEN, _HIDDEN) for name in "qkvo"}
    modules |= {"input_layernorm": (_HIDDEN,), "post_attention_layernorm": (_HIDDEN,), **own}
    shapes = {
        f"model.layers.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in modules.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (vocabulary, _HIDDEN))
    shapes["model.norm.weight"] = (_HIDDEN,)
    sizes = {"hidden_size": _HIDDEN, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    sizes["vocab_size"] = vocabulary
    models.write_model(folder, shapes, models.standard_config(layers) | sizes | config, shard_bytes=1_200_000_000)


def kill_after(command: Sequence[object], layers: int, scratch: Path) -> float:
    """Kills a command once its GPTQ has finished so many layers. Returns its peak memory until then, in MiB."""
    with subprocess.Popen(list(map(str, command)), env=checkout_environment(), stderr=subprocess.DEVNULL) as job:
        while not any(json.loads(file.read_text())["stages"] >= layers for file in scratch.rglob("record.json")):
            if job.poll() is not None:
                raise RuntimeError(f"{command} ended early, with status {job.returncode}")
            time.sleep(0.5)
        peak = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{job.pid}/status").read_text())
        job.kill()
    return int(peak[0]) / 1024


def run(name: str, jobs: Sequence[str], folder: Path) -> None:
    source, data, scratch = folder / "source", folder / "ids.json", folder / "scratch"
    layers = (write_dense if name == "dense" else write_experts)(source)
    add_tokenizer(source)
    data.write_text(json.dumps([random.Random(row).choices(range(models.VOCABULARY), k=128) for row in range(2)]))
    os.environ["HF_ASSETS_CACHE"] = str(scratch)
    print(f"{name}: {size_of(source) / 1e9:.2f} GB in {layers} layers, inside {LIMIT >> 20} MiB", flush=True)

    def report(label: str, *arguments: object) -> None:
        result = measure([*inside, *LAZYCKPT, *arguments])
        said = [line for line in (result.stderr + result.stdout).splitlines() if "Resuming" in line or "KL" in line]
        print(f"  {label}: {result.seconds:.0f} s, peak {result.peak_mib:.0f} MiB.", *said, flush=True)

    def through_a_kill(label: str, output: Path, flags: str) -> None:
        arguments = ["convert", source, output, *flags.split(), "--calibration", data]
        start = time.perf_counter()
        peak = kill_after([*inside, *LAZYCKPT, *arguments], layers // 2, scratch)
        print(f"  {label}, until a kill: {time.perf_counter() - start:.0f} s, peak {peak:.0f} MiB.", flush=True)
        report(f"{label}, after it", *arguments)
        measure([*LAZYCKPT, "verify", output, source])

    with memory_cgroup(LIMIT) as inside:
        if "calibrate" in jobs:
            report("calibrate", "calibrate", source, folder / "calibration.safetensors", "--data", data)
        if "gptq" in jobs:
            through_a_kill("gptq", folder / "int4", "--quantize int4 --method gptq")
            report("evaluate", "evaluate", folder / "int4", source, "--data", data)
        if "fit" in jobs:
            through_a_kill("fit", folder / "fitted.gguf", f"--quantize gguf --fit {_BITS}bpw")
            dense_bytes = sum(file.stat().st_size for file in source.glob("*.safetensors"))
            bits = 16 * (folder / "fitted.gguf").stat().st_size / dense_bytes
            print(f"  The fitted file has {bits:.3f} bits for each weight, of {_BITS}.")


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", _BUSY_LOOP]))
            stack.callback(process.kill)
        yield


def beside_busy_processes(folder: Path) -> None:
    """Prints how much busy processes slow GPTQ, beside what an equal share of the cores for each thread would."""
    _write(folder / "source", 1, _mlp("mlp", _HIDDEN), {"intermediate_size": _HIDDEN}, vocabulary=1024)
    ids = [random.Random(row).choices(range(1024), k=256) for row in range(8)]
    cores = core_count()

    def seconds() -> tuple[float, float]:
        start, used = time.perf_counter(), time.process_time()
        job = Checkpoint.open(folder / "source").quantize("int4", method="gptq", calibration=ids)
        job.save(folder / "int4", overwrite=True, device="cpu", threads=cores)
        return time.perf_counter() - start, time.process_time() - used

    with warnings.catch_warnings(action="ignore"):
        seconds()  # It imports torch and compiles the kernels.
        alone, used_alone = min(seconds(), seconds())
        count = round(_BUSY_FOR_EACH_CORE * cores)
        with busy_processes(count):
            beside, used_beside = seconds()
    slowdown, fair = beside / alone, (count + cores) / cores
    print(
        f"GPTQ on {cores} cores: {alone:.1f} s alone ({used_alone:.1f} s of CPU), and {beside:.1f} s beside {count} "
        f"busy processes ({used_beside:.1f} s of CPU). That is {slowdown:.1f} times as long, against {fair:.1f} for a "
        f"fair share and a target of {_MARGIN * fair:.1f}: {verdict(is_met=slowdown <= _MARGIN * fair)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["dense", "experts"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--folder", help="on a disk (default: the temporary folder)")
    arguments = parser.parse_args()
    for name in arguments.models:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            if name == "busy":
                beside_busy_processes(Path(folder))
            else:
                run(name, arguments.jobs, Path(folder))


if __name__ == "__main__":
    main()

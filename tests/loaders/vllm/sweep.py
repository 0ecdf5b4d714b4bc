"""Quantizes tiny models, loads each output in vLLM, and holds `check` and the warnings to what vLLM did.

`python -m tests.loaders.vllm.sweep [--json FILE] [MODEL ...]` runs all of it, and exits 1 on any fault. With
`--wide` it runs two jobs on every class whose loading the table describes.
"""

import argparse
import hashlib
import json
import shutil
import sys
import tempfile
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lazyckpt import Checkpoint, RefusedError
from lazyckpt.architectures.served import served_as
from tests.inference.support import random_ids
from tests.loaders.vllm.models import MODELS, write_model
from tests.loaders.vllm.process import VllmProcess
from tests.loaders.vllm.shrunk import write_shrunk
from tests.support import read_files
from tools.transformers_loading import decoded_as_stored, save_despite_hazards

FORMATS = ("fp8", "fp8-block", "int4", "int8", "mxfp4", "nvfp4")
TARGETS = (None, "vllm")
_QUIETLY = {"overwrite": True, "threads": 1, "progress": False}


def _step(format, **options):
    return {"format": format, **options}


# A job is a list of steps, each the arguments of one call of `quantize`.
JOBS = {format: [_step(format)] for format in (*FORMATS, "nf4", "fp8-grok")}
JOBS["fp8-block of 32"] = [_step("fp8-block", block_size=32)]
JOBS["int4 asymmetric"] = [_step("int4", asymmetric=True)]
JOBS["fp8 and nvfp4"] = [_step("fp8", include="self_attn"), _step("nvfp4", include="mlp")]
JOBS["fp8 and nvfp4 experts"] = [_step("fp8", include="self_attn"), _step("nvfp4", include="experts")]
JOBS["fp8 and int4 experts"] = [_step("fp8", include="self_attn"), _step("int4", include="experts")]
_DATA = {"calibration": random_ids()}
JOBS["nvfp4 search"] = [_step("nvfp4", method="search")]
JOBS["int8 search"] = [_step("int8", **_DATA)]
JOBS["W4A4"] = [_step("nvfp4", activations=True, **_DATA)]
JOBS["W4A4 gptq"] = [_step("nvfp4", activations=True, method="gptq", **_DATA)]
JOBS |= {f"{format} gptq": [_step(format, method="gptq", **_DATA)] for format in ("int4", "mxfp4")}
_CHOICES = {
    "but layer 0": {"exclude": "*.layers.0.*"},
    "but v_proj": {"exclude": "v_proj"},
    "but down_proj": {"exclude": "down_proj"},
    "but one expert": {"exclude": "*.experts.1.*"},
    "but experts": {"exclude": "experts"},
    "of experts": {"include": "experts"},
    "with lm_head": {"include": ["*_proj*", "lm_head"]},
}
JOBS |= {f"{format} {label}": [_step(format, **choice)] for format in FORMATS for label, choice in _CHOICES.items()}


def _partial(*choices):
    return [f"{format} {choice}" for choice in choices for format in ("fp8", "fp8-block", "nvfp4")]


# Besides the six formats.
_FURTHER_JOBS = {
    "llama": [
        *_partial("but layer 0", "but v_proj", "with lm_head"),
        *("fp8 and nvfp4", "int4 asymmetric", "nf4", "fp8-grok"),
        *("nvfp4 search", "int8 search", "W4A4", "W4A4 gptq", "int4 gptq", "mxfp4 gptq"),
    ],
    "qwen3_moe": [
        *_partial("but layer 0", "but down_proj", "but one expert", "but experts", "of experts"),
        *("fp8 and nvfp4 experts", "W4A4", "W4A4 gptq", "int4 gptq"),
    ],
    "qwen3_5_moe": ["W4A4"],
    "qwen3_vl_moe": ["W4A4"],
    "mixtral": [*_partial("but layer 0"), "fp8 and int4 experts"],
    "deepseek_v3": [*_partial("but layer 0", "but one expert", "with lm_head"), "W4A4"],
    "qwen3_vl": _partial("but layer 0"),
    "gemma3": ["fp8 and nvfp4"],
    "gemma4_moe": [*_partial("but layer 0"), "fp8 and int4 experts"],
    "llama4": _partial("but layer 0"),
    "gpt_oss": [*_partial("but experts"), "mxfp4 but layer 0"],
}


def jobs_of(model):
    if model not in MODELS:
        return ["nvfp4", "fp8-block of 32"]
    return [*FORMATS, *_FURTHER_JOBS.get(model, ())]


def _shrunk_classes(vllm):
    """Those whose loading the table describes."""
    names = vllm.call("tools.vllm_study", "class_names")
    return [name for name in names if served_as({"architectures": [name]}).layers]


@dataclass
class Result:
    model: str
    model_type: str
    format: str
    """The name of the job."""
    target: str | None
    outcome: str = "refused"
    """What vLLM did, in the words of `check`."""
    cause: str = ""
    said: str | None = None
    """What `check` said of the saved output."""
    warnings: list[str] = field(default_factory=list)
    hazards: tuple[str, ...] = ()
    """Those that had to be allowed."""
    quantized: list[str] = field(default_factory=list)
    """The weights that vLLM holds quantized."""
    has_experts: bool = False

    @property
    def fault(self):
        """What is wrong with lazyckpt here, if anything."""
        if self.outcome == "refused":
            is_explained = "vLLM" in self.cause or "Conv1D" in self.cause
            return None if is_explained else "it was refused without naming vLLM"
        if self.said == "unknown" and self.model not in MODELS:
            return None
        if self.said != self.outcome:
            return f"check says that it {self.said}"
        if self.target and (self.outcome != "loads" or self.hazards):
            return "the target does not read it"
        if self.outcome == "loads wrongly" and not self.hazards:
            return "it was not refused"
        # Naming nf4 names transformers.
        if self.outcome != "loads" and self.format != "nf4" and not any("vLLM" in text for text in self.warnings):
            return "no warning names vLLM"
        wants_experts = self.has_experts and self.target and self.format in FORMATS
        if wants_experts and not any(name.endswith("w13_weight") for name in self.quantized):
            return "its experts are dense"
        return None


class Sweep:
    def __init__(self, vllm, scratch):
        self._vllm = vllm
        self._scratch = Path(scratch)
        self._seen = {}

    def source(self, model):
        folder = self._scratch / model
        write = write_model if model in MODELS else write_shrunk
        return folder if folder.exists() else write(model, folder)

    def loads_dense(self, model):
        try:
            return self.load(self.source(model), model)["outcome"] == "loads"
        except Exception:  # The default model does not shrink.
            return False

    def run(self, model, job, target=None):
        """What lazyckpt said and what vLLM did, for one job on one model."""
        checkpoint = Checkpoint.open(self.source(model))
        has_experts = any("experts" in name or "sparse_moe" in name for name in checkpoint)
        result = Result(model, checkpoint.config["model_type"], job, target, has_experts=has_experts)
        output = self._scratch / "output"
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                for step in JOBS[job]:
                    checkpoint = checkpoint.quantize(**step, target=target)
                result.hazards = save_despite_hazards(checkpoint, output, **_QUIETLY)
            except RefusedError as error:
                result.cause = str(error)
                return result
        result.warnings = [str(warning.message) for warning in caught]
        result.said = Checkpoint.open(output).check(target="vllm").loaders["vllm"]
        loaded = self.load(output, model)
        result.outcome = loaded["outcome"]
        result.cause = loaded["cause"]
        result.quantized = loaded["quantized"]
        return result

    def load(self, folder, model):
        """What vLLM does with a folder that was made from that model. Equal folders are loaded once."""
        digest = hashlib.sha256()
        for name, content in sorted(read_files(folder).items()):
            if name != "lazyckpt.json":
                digest.update(content)
        key = digest.digest()
        if key not in self._seen:
            decoded = self._scratch / "decoded"
            with warnings.catch_warnings(action="ignore"):
                save_despite_hazards(decoded_as_stored(folder, "bfloat16"), decoded, **_QUIETLY)
            self._seen[key] = self._vllm.call(
                "tests.loaders.vllm.oracle", "outcome", folder, decoded, self.source(model)
            )
            shutil.rmtree(decoded)
        return self._seen[key]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of: {', '.join(MODELS)}")
    parser.add_argument("--json", type=Path, help="where to write the outcomes")
    parser.add_argument("--wide", action="store_true", help="shrunk default models in place of those")
    arguments = parser.parse_args()
    results = []
    with VllmProcess() as vllm, tempfile.TemporaryDirectory() as scratch:
        sweep = Sweep(vllm, scratch)
        for model in arguments.models or (_shrunk_classes(vllm) if arguments.wide else MODELS):
            if arguments.wide and not sweep.loads_dense(model):
                print(f"{model}: not run, as vLLM does not load the shrunk dense model.")
                continue
            for job in jobs_of(model):
                for target in TARGETS:
                    result = sweep.run(model, job, target)
                    results.append(result)
                    fault = f" FAULT: {result.fault}." if result.fault else ""
                    print(f"{model}, {job}, target {target}: {result.outcome}.{fault} {result.cause}", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(result) for result in results], indent=1))
    faults = sum(result.fault is not None for result in results)
    print(f"{len(results)} jobs, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

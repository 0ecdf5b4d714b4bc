"""Writes what an emulated machine is compared with: inputs, this machine's outputs, and calls of every kernel."""

import json
import pickle
import re
import warnings
from unittest import mock

import numpy as np
from safetensors.torch import save_file

from benchmarks.measure import ROOT
from lazyckpt import Checkpoint
from lazyckpt_kernels.cpu import loader
from tests.containers.gguf.models import write_llama
from tests.kernels import cases
from tests.platforms import jobs
from tests.support import computed, read_tensors, weights
from tools.transformers_loading import save_tiny

_TOKENS = [list(range(64))] * 2
_CARD = "---\r\nlicense: mit\r\n---\r\n# Modèle 雪\r\n\r\nA card with Windows' line ends.\r\n"


def write(folder):
    """Fills a folder, and returns the name and signature of each kernel that ran."""
    _write_inputs(folder / "inputs")
    signatures = set()
    calls = {name: list(arguments) for name, arguments in cases.CASES.items()}
    calls["ggml_codebook.decode_ternary"] = [[cases.codes(9, 54), cases.Out((9, 256), cases.F32)]]  # No job encodes it.
    seen = set()
    run = loader.Kernel.__call__

    def recording(kernel, *arguments):
        """Keeps the first call with each kind of arguments, for the kernels that have no cases."""
        signature = kernel._name, tuple(loader._signature(loader._kinds(arguments)))
        signatures.add(signature)
        kind = signature, tuple(item.shape[1:] for item in arguments if isinstance(item, np.ndarray))
        if kernel._name not in cases.CASES and kind not in seen:
            seen.add(kind)
            copies = [item.copy() if isinstance(item, np.ndarray) else item for item in arguments]
            calls.setdefault(kernel._name, []).append(copies)
        run(kernel, *arguments)

    with mock.patch.object(loader.Kernel, "__call__", recording), warnings.catch_warnings(action="ignore"):
        for name in jobs.JOBS:
            jobs.run(name, folder / "inputs", folder / "outputs" / name)
        _run_other_kernels(folder)
    missing = _named_kernels() - calls.keys()
    assert not missing, f"No case and no job calls {sorted(missing)}."

    (folder / "calls").mkdir()
    for name, each in calls.items():
        results = [(arguments, cases.call(_noting(name, signatures), arguments)) for arguments in each]
        (folder / "calls" / name).write_bytes(pickle.dumps(results))
    return sorted(signatures)


def _noting(name, signatures):
    def kernel(*arguments):
        signatures.add((name, tuple(loader._signature(loader._kinds(arguments)))))
        loader.kernel(name)(*arguments)

    return kernel


def _named_kernels():
    """The kernels that the package names."""
    families = "|".join(path.stem for path in (ROOT / "kernels/lazyckpt_kernels/cpu").glob("*.py"))
    source = "".join(path.read_text() for path in (ROOT / "lazyckpt").rglob("*.py"))
    return set(re.findall(rf'"((?:{families})\.(?!\w*(?:weight|bias|json))\w+)"', source)) - {"dense.find_nan"}


def _write_inputs(folder):
    for seed, name in enumerate(("base", "tuned", "other")):
        write_llama(folder / name, mlp=256, layers=1, max_position_embeddings=512)
        if seed:
            tensors = read_tensors(folder / name)
            moved = {key: value + weights(*value.shape, seed=99 + seed, scale=0.005) for key, value in tensors.items()}
            save_file(moved, folder / name / "model.safetensors", {"format": "pt"})
    (folder / "base" / "README.md").write_bytes(_CARD.encode())
    calibration = Checkpoint.open(folder / "base").calibrate(_TOKENS)
    for name in ("imatrix.gguf", "calibration.safetensors"):
        calibration.save(folder / name)

    (folder / "adapter").mkdir()
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": weights(8, 256, scale=0.1), f"{module}.lora_B.weight": weights(256, 8)}
    save_file(factors, folder / "adapter" / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"]}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))


def _run_other_kernels(folder):
    """Calls the kernels that only GPTQ and mixtures of experts reach."""
    experts = Checkpoint.open(save_tiny("gpt_oss", folder / "experts"))
    experts = experts.with_config({"layer_types": ["sliding_attention", "full_attention"] * 2})
    for job in (
        experts.quantize("mxfp4").quantize("mxfp4_moe"),
        experts.quantize("mxfp4_moe"),
        Checkpoint.open(folder / "inputs" / "base").quantize("q4_0", method="gptq", calibration=_TOKENS),
    ):
        computed(job)

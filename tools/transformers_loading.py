"""Really loads a quantized folder in transformers, and compares what it computes with the decoded weights' outputs."""

import contextlib
import io
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from lazyckpt import Checkpoint, HazardError
from lazyckpt.loaders import Outcome
from lazyckpt.steps.dequantize import dequantize
from tools.transformers_models import call_as_users_do, outputs_of, tiny_model

# Every width of a tiny model is a multiple of 32.
JOBS: dict[str, dict[str, Any]] = {
    "fp8": {},
    "int4": {"group_size": 32},
    "nf4": {"block_size": 32},
    "fp8-block": {"block_size": 32},
    "int8": {"group_size": 32},
    "mxfp4": {},
    "nvfp4": {},
    "fp8-grok": {},
}
"""The options for each format."""

_LARGEST_ERROR = 0.03
"""Both models compute in bfloat16, but not always in the same order."""


class Observed(NamedTuple):
    """What happened when transformers loaded a folder."""

    outcome: Outcome
    cause: str = ""


def save_tiny(model_type: str, folder: Path, dtype: torch.dtype = torch.bfloat16) -> Path:
    tiny_model(model_type, dtype).save_pretrained(folder)
    return folder


def save_despite_hazards(checkpoint: Checkpoint, folder: Path, **options: Any) -> tuple[str, ...]:
    """Saves a checkpoint, allowing whichever hazards it has, and returns their names."""
    try:
        checkpoint.save(folder, **options)
    except HazardError as error:
        checkpoint.save(folder, allow=error.hazards, **options)
        return tuple(error.hazards)
    return ()


def load(folder: Path, **options: Any) -> tuple[Any, dict[str, list[str]]]:
    """The model, as the class that its config names, and whichever lists of misfits are not empty."""
    config = transformers.AutoConfig.from_pretrained(folder)
    (class_name,) = config.architectures
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":
        # To run packed stacks as they are, it would fetch GPU kernels from the Hub.
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors insists on its progress bars.
        model, found = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True, **options)
    for module in model.modules():
        # Only weights are judged. This fast path rounds their scales, and fp8 would round activations.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "quantization_scheme"):
            module.quantization_scheme.input_activations = None
    return model.eval(), {label: sorted(map(str, names)) for label, names in found.items() if names}


def observe(folder: Path, **options: Any) -> Observed:
    """What transformers does with the folder. The `options` go to `from_pretrained`."""
    try:
        model, misfits = load(folder, **options)
        with contextlib.redirect_stderr(io.StringIO()):
            call_as_users_do(model)
            outputs = outputs_of(model)
    except Exception as error:  # A model's own code may raise anything.
        return Observed(Outcome.FAILS, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    if misfits:
        return Observed(Outcome.WRONG, str(misfits)[:200])
    reference = _decoded_model(folder, **options)
    error = _median_error(outputs, outputs_of(reference))
    if not error < _LARGEST_ERROR:
        return Observed(Outcome.WRONG, f"The outputs are off by {error:.1%}.")
    # Running has decoded all but bitsandbytes' weights. These include the towers, which no input reached.
    expected = dict(reference.named_parameters())
    for name, parameter in model.named_parameters():
        is_comparable = name in expected and parameter.is_floating_point() and parameter.shape == expected[name].shape
        if is_comparable and not _relative_error(parameter, expected[name]) < _LARGEST_ERROR / 2:
            return Observed(Outcome.WRONG, f"{name} differs.")
    return Observed(Outcome.LOADS)


def decoded_as_stored(folder: Path, dtype: str | None = None) -> Checkpoint:
    """A saved model dequantized, with any scaled channels left so, as they are in a loader."""
    return Checkpoint(dequantize(Checkpoint.open(folder)._model, dtype, None, None, unscales=False))


def _decoded_model(folder: Path, **options: Any) -> Any:
    dense = folder.with_name(f"{folder.name}-decoded")
    save_despite_hazards(decoded_as_stored(folder), dense, threads=1, progress=False)
    model, misfits = load(dense, disable_mmap=True, **options)
    shutil.rmtree(dense)
    if misfits:
        raise AssertionError(f"The decoded {folder} does not load: {misfits}")
    return model


def _median_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The median error over tokens, since rounding alone can send a few of them to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return float(errors.median())


def _relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found = found.detach().float()
    expected = expected.detach().float()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))

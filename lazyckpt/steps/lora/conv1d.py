"""Tells which adapted weights belong to transformers' `Conv1D`, which stores its inputs first.

PEFT's `fan_in_fan_out` flag does not settle that, since PEFT corrects the flag layer by layer:
https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/layer.py
"""

from collections.abc import Iterable

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError
from lazyckpt.steps.lora.adapter import Factors
from lazyckpt.steps.lora.linear import fits
from lazyckpt.steps.lora.working_copy import WorkingCopy


def shown_by_shapes(working: WorkingCopy, placed: Iterable[tuple[str, Factors]]) -> bool | None:
    """Whether a model stores weights as `[in, out]` (GPT-2's `Conv1D`), judged by how LoRA factors fit them.

    None if all the adapted weights are square, or if they disagree.
    """
    orientations = set()
    for name, factors in placed:
        if factors.embedding or working.role(name) is Role.HEAD:
            continue
        shape = working.shape(name)
        fits_transposed = fits(factors, shape, transposed=True)
        if fits_transposed != fits(factors, shape, transposed=False):
            orientations.add(fits_transposed)
    if len(orientations) == 1:
        return orientations.pop()
    return None


def is_conv1d(working: WorkingCopy, name: str, factors: Factors, *, has_conv1d: bool | None) -> bool:
    """Whether a weight that LoRA adapts is a `Conv1D`, stored as `[in, out]`. Refuses a square one that may be either.

    `has_conv1d` says whether the model has such layers at all, and is None if that is unknown.
    """
    shape = working.shape(name)
    role = working.role(name)
    if role is Role.CONV1D:
        return True
    if has_conv1d is False or role is Role.HEAD or not fits(factors, shape, transposed=True):
        return False
    if has_conv1d is None and fits(factors, shape, transposed=False):
        raise RefusedError(
            f"The adapter's config sets fan_in_fan_out, but nothing shows whether the square {name} is stored "
            "transposed. If it belongs to a plain linear layer, set that flag to false."
        )
    return True

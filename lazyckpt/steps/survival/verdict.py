"""Judges what `lora_merge`'s own rounding and encoding have left of the delta."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from lazyckpt.graph.device import Findings
from lazyckpt.graph.dtypes import BFLOAT16, FLOAT16, DType
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Conclusion, Model
from lazyckpt.steps.survival.nodes import changes_key

LEAST_SHARE = 0.5
"""With less of the delta than this, the result is nearer to the base than to the merged model."""
_GOOD_SHARE = 0.9
_MOST_NOISE = 1.0
_WIDER = {BFLOAT16: "float16 or float32", FLOAT16: "float32"}
_ZERO = Hazard(
    Risk.LOST_DELTA,
    "The adapter's delta is zero, so its factors change no weight.",
    "Was it saved before training, or is its lora_alpha, scaling or strength zero?",
)
_ZERO_BESIDE_TENSORS = "The product of the adapter's factors is zero, so only its saved tensors change the model."


def encoding_key(key: str) -> str:
    """The name under which a LoRA merge records the error of requantizing, given that of its float rounding error."""
    return f"{key} encoded"


class _Survival(NamedTuple):
    """How much of a LoRA update survived one rounding, and the rounding's error, over all weights."""

    delta_survived: float
    error_relative_to_delta: float

    def remarks(self, subject: str, remedy: str, *, minds_noise: bool) -> list[str | Hazard]:
        """A hazard if rounding lost most of the LoRA update, or a warning if it lost much."""
        cause = (
            f"{subject} kept {self.delta_survived:.0%} of the adapter's delta, with a rounding error "
            f"{self.error_relative_to_delta:.2g} times the delta's size."
        )
        if self.delta_survived < LEAST_SHARE:
            return [Hazard(Risk.LOST_DELTA, cause, remedy)]
        is_poor = self.delta_survived < _GOOD_SHARE or (minds_noise and self.error_relative_to_delta > _MOST_NOISE)
        return [f"{cause} {remedy}"] if is_poor else []


def survival(findings: Findings, key: str) -> _Survival | None:
    """The share of a LoRA update that rounding kept, and its error. None if unmeasured, or if the update is zero."""
    delta, kept, error = findings.sums.get(key, (0.0, 0.0, 0.0))
    if not delta:
        return None
    return _Survival(kept / delta, math.sqrt(error / delta))


def conclude(
    key: str, dtypes: Collection[DType], findings: Findings, *, stochastic: bool, replaces: bool
) -> Conclusion:
    """Reports how much of a LoRA update survived rounding to `dtypes` or requantizing, and objects if too little did.

    `replaces` says that the adapter also replaces whole tensors, so that factors of zero are only a warning.
    """
    rounding = survival(findings, key)
    encoding = survival(findings, encoding_key(key))
    remarks: list[str | Hazard] = []
    if findings.sums.get(changes_key(key)) == [0]:
        remarks.append(_ZERO_BESIDE_TENSORS if replaces else _ZERO)
    elif rounding:
        narrowest = next((dtype for dtype in _WIDER if dtype in dtypes), BFLOAT16)
        subject = (
            f"Rounding the merged weights to {narrowest}" if narrowest in dtypes else "Rounding the merged weights"
        )
        first = "call dequantize (--dequantize) before the merge, and " if encoding_key(key) in findings.sums else ""
        either = "" if stochastic else "leave out rounding (--rounding), or "
        remedy = f"To keep more, {first}{either}pass dtype (--dtype) {_WIDER[narrowest]}, and load in that type."
        remarks += rounding.remarks(subject, remedy, minds_noise=not stochastic)
    if encoding:
        remedy = "To keep all of it, call dequantize (--dequantize) before the merge."
        remarks += encoding.remarks("Quantizing the merged weights again", remedy, minds_noise=True)
    reported = encoding or rounding
    return reported._asdict() if reported else {}, remarks


def hazards_in(models: Iterable[Model], findings: Findings) -> list[Hazard]:
    """The problems found while computing a merge's other input models, such as a LoRA update lost to rounding."""
    conclusions = (step.conclude(findings) for model in models for step in model.steps if step.conclude)
    return [remark for _, remarks in conclusions for remark in remarks if isinstance(remark, Hazard)]

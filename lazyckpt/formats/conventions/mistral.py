"""Mistral's own FP8 layout, which is only read. `fp8_scales` recognises the weights.

Its `params.json` says `quantization`. vLLM reads that in `transformers_utils/configs/mistral.py`.
"""

from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.model import Change, Config

SCALE = "{module}.qscale_weight"


class Mistral(BaseConvention):
    """Mistral's own FP8 checkpoint format. It refuses partial dequantization, which `params.json` cannot express."""

    def mended(self, change: Change) -> Config:
        if decoded := [name for name in change.before.quantized if name in change.after.dense]:
            raise RefusedError(
                f"params.json cannot say that {some(decoded)} is dense while other weights are FP8. "
                "Dequantize all of them."
            )
        return super().mended(change)


MISTRAL = Mistral()


def declared_block(entry: Config) -> Any:
    """The block size that `params.json` gives its FP8 scales, or None if they are not by block."""
    if entry.get("qscheme_weight") != "BLOCK":
        return None
    return entry.get("block_size_out"), entry.get("block_size_in")

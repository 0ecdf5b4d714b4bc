"""The layout of Grok-2's FP8 release: a float32 `.scale` for each row, which divides. `fp8_scales` recognises it."""

from collections.abc import Iterable, Mapping

from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.graph.dtypes import BYTE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import reshape
from lazyckpt.model import Change, Codec, Config, Dense, Format, Quantized
from lazyckpt.model.weights import Parts

SCALE = "{weight}.scale"
IGNORED_SCALES = "transformers ignores fp8-grok's scales and loads the raw codes as weights. Dequantize before loading."


class Grok(BaseConvention):
    """Stores FP8 weights as Grok-2's release does: a `.scale` vector beside each, and no quantization config."""

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        codes, scales = parts
        return codes, reshape(scales, weight.shape[:1])

    def warnings(self, weights: Iterable[Quantized]) -> list[str]:
        return [IGNORED_SCALES]

    def entry(self, change: Change) -> Config:
        return {}


def has_scales(tensors: Mapping[str, Node]) -> bool:
    """Whether any FP8 tensor has a `<name>.scale` tensor beside it, as in Grok-2's FP8 checkpoints."""
    return any(node.dtype in BYTE_FLOATS and f"{name}.scale" in tensors for name, node in tensors.items())


FP8 = Format("fp8-grok", Fp8(divides=True), Grok(), ("{weight}", SCALE))

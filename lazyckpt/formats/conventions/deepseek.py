"""DeepSeek's layouts: FP8 in blocks, which `fp8_scales` recognises, and MXFP4 beside it, which is only read."""

from collections.abc import Iterator

from lazyckpt.formats.codecs import mxfp4
from lazyckpt.formats.codecs.fp8 import Block, Fp8
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.conventions.skip_lists import skip_list
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import FLOAT4_PAIR, INT8
from lazyckpt.model import Change, Config, Format, Quantized
from lazyckpt.model.weights import spell

INVERSE_SCALE = "{weight}_scale_inv"
"""The name of a block scale. Despite that name, the codes are multiplied by it."""


class DeepSeek(BaseConvention):
    """Writes the `quantization_config` of DeepSeek's block-wise FP8, whose `quant_method` is `fp8`."""

    method = "fp8"

    def entry(self, change: Change) -> Config:
        codec = change.added[0].format.codec
        if not isinstance(codec, Fp8) or codec.block is None:
            return super().entry(change)
        return {
            "quant_method": self.method,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(codec.block),
            "modules_to_not_convert": skip_list(change.after),
        }


DEEPSEEK = DeepSeek()


def fp8_blocks(block: Block) -> Format:
    """The format of FP8 with a scale for each block of this size."""
    return Format("fp8-block", Fp8(block), DEEPSEEK, ("{weight}", INVERSE_SCALE))


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds MXFP4 weights in DeepSeek's layout."""
    templates = ("{module}.scale", INVERSE_SCALE)
    for name, codes in listing.tensors.items():
        if codes.dtype is not INT8 and codes.dtype is not FLOAT4_PAIR:
            continue
        for template, scales_name in zip(templates, spell(templates, name), strict=True):
            if mxfp4.is_exponents(listing.tensors.get(scales_name)):
                shape = listing.require_groups(name, scales_name, mxfp4.GROUP)
                format = Format("mxfp4", mxfp4.Mxfp4(), DEEPSEEK, ("{weight}", template), writable=False)
                yield listing.weight(name, shape, format)
                break

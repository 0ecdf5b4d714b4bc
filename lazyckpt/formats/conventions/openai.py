"""OpenAI's MXFP4: whole stacks of experts, as `blocks` and `scales`, under transformers' names or the original ones."""

from collections.abc import Iterator

from lazyckpt.architectures.experts import DOWN, GATE_UP, experts_module
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import mxfp4
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.graph.views import reshape
from lazyckpt.model import Change, Codec, Config, Dense, Format, Quantized
from lazyckpt.model.weights import Parts, spell

PART_ENDINGS = (".blocks", ".scales", "_blocks", "_scales")

_BLOCK_BYTES = mxfp4.GROUP // 2
_NEVER_CONVERTED = ("model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head")


class OpenAi(BaseConvention):
    """Stores experts as gpt-oss's MXFP4 `blocks` and `scales`, and writes the config with `quant_method` `mxfp4`."""

    method = "mxfp4"

    def store(self, codec: Codec, weight: Dense, parts: Parts) -> Parts:
        codes, scales = parts
        return reshape(codes, (*scales.shape, _BLOCK_BYTES)), scales

    def entry(self, change: Change) -> Config:
        quantized = change.after.quantized
        if all(weight.format == ORIGINAL for weight in quantized.values()):
            return {}
        dense = [name for name in change.after.dense if format_for(name) == TRANSFORMERS]
        packed_layers = set(map(experts_module, quantized))
        if halves := [name for name in dense if experts_module(name) in packed_layers]:
            raise RefusedError(
                f"{some(halves)} would stay dense beside packed experts of the same layer, which the config "
                "cannot express. Quantize a layer's gate_up_proj and down_proj together."
            )
        dense_layers = filter(None, map(experts_module, dense))
        skipped = dict.fromkeys([*_NEVER_CONVERTED, *dense_layers])
        return {"quant_method": self.method, "modules_to_not_convert": list(skipped)}


TRANSFORMERS = Format(
    "mxfp4",
    mxfp4.Mxfp4Stacks(transposed=True),
    OpenAi(),
    ("{weight}_blocks", "{weight}_scales"),
    endings=(f".{GATE_UP}", f".{DOWN}"),
)
ORIGINAL = Format(
    "mxfp4",
    mxfp4.Mxfp4Stacks(transposed=False),
    OpenAi(),
    ("{weight}.blocks", "{weight}.scales"),
    endings=(".mlp1_weight", ".mlp2_weight"),
)


def format_for(name: str) -> Format | None:
    """The MXFP4 format for a stack of experts of this name, or None if the name is no stack's."""
    return next((format for format in (TRANSFORMERS, ORIGINAL) if f".{name}".endswith(format.endings)), None)


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds stacks of experts in OpenAI's MXFP4."""
    for blocks_name, blocks in listing.tensors.items():
        if blocks.dtype is not UINT8 or not blocks_name.endswith(("_blocks", ".blocks")):
            continue
        name = blocks_name[: -len("_blocks")]
        format = format_for(name)
        if format and all(key in listing.tensors for key in spell(format.names, name)):
            yield _recognise(listing, name, format)


def _recognise(listing: Listing, name: str, format: Format) -> Quantized:
    blocks, scales = (listing.tensors[key] for key in spell(format.names, name))
    if not mxfp4.is_exponents(scales) or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK_BYTES):
        raise RefusedError(
            f"{name}: expected blocks [experts, out, groups, 16] and byte scales [experts, out, groups], found "
            f"{list(blocks.shape)} and {scales.dtype} {list(scales.shape)}. The file is damaged, or of another layout."
        )
    experts, outputs, groups = scales.shape
    inputs = groups * mxfp4.GROUP
    codes = reshape(blocks, (experts, outputs, groups * _BLOCK_BYTES))
    shape = (experts, inputs, outputs) if format is TRANSFORMERS else (experts, outputs, inputs)
    return listing.weight(name, shape, format, (codes, scales))

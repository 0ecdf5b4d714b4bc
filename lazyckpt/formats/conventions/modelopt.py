"""NVIDIA's ModelOpt, which is only read. `fp8_scales` recognises its FP8."""

from collections.abc import Iterator

from lazyckpt.formats.codecs.nvfp4 import Nvfp4
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.conventions.compressed_tensors.convention import with_mended_groups
from lazyckpt.formats.conventions.compressed_tensors.floats import nvfp4_weight
from lazyckpt.formats.conventions.compressed_tensors.groups import Groups
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import UINT8
from lazyckpt.model import Change, Config, Format, Quantized


class ModelOpt(BaseConvention):
    """Updates the quantization config of an NVIDIA ModelOpt checkpoint as its weights are renamed or dequantized."""

    method = "modelopt"

    def mended(self, change: Change) -> Config:
        return with_mended_groups(super().mended(change), change)


MODELOPT = ModelOpt()
_NVFP4 = Format(
    "nvfp4",
    Nvfp4(divides=False),
    MODELOPT,
    ("{weight}", "{weight}_scale", "{weight}_scale_2"),
    writable=False,
    endings=(".weight",),
)


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds ModelOpt's NVFP4 weights."""
    groups = Groups(listing.entry)
    for name, codes in listing.tensors.items():
        if codes.dtype is not UINT8 or not name.endswith(".weight"):
            continue
        if weight := nvfp4_weight(listing, groups, name, _NVFP4):
            yield weight

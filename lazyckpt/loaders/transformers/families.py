"""Formats that transformers loads by the same route, and so fails on alike."""

from enum import StrEnum

from lazyckpt.model import Format


class Family(StrEnum):
    """A group of quantized formats that transformers loads with the same code, and that so share its limits."""

    BITSANDBYTES = "bitsandbytes"
    """A layer is swapped for one of bitsandbytes' own."""
    PACKED = "packed"
    """compressed-tensors, where a layer has `weight_packed` and no `weight` until it first runs."""
    UNPACKED = "unpacked"
    """compressed-tensors, where `weight` holds the codes."""
    FP8_BLOCKS = "fp8-block"
    """Decoded while loading, unless there is a GPU with FP8."""


def family_of(format: Format) -> Family | None:
    """The `Family` of a quantized format, which says how transformers loads it. None if that is not known."""
    match format.convention.method:
        case "compressed-tensors":
            return Family.PACKED if format.names[0] == "{weight}_packed" else Family.UNPACKED
        case "bitsandbytes":
            return Family.BITSANDBYTES
        case "fp8":
            return Family.FP8_BLOCKS
    return None

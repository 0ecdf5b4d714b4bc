"""How mlx-lm stores affine weights: `weight`, `scales` and `biases` in each module.

Its config gives the usual bits and group size, and an entry of its own for each module that has others.
"""

import functools
from collections import Counter
from collections.abc import Iterator

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.mlx_affine import BITS, GROUPS, Affine
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import KERNEL_FLOATS, UINT32
from lazyckpt.model import Change, Config, Format, Quantized
from lazyckpt.model.configs import is_mlx_entry

NAME = "mlx"
PART_ENDINGS = (".scales", ".biases")
_AFFINE = "affine"
_USUAL_GROUP = 64


class Mlx(BaseConvention):
    """Writes the `quantization` entry of an mlx-lm config: the usual bits and group size, and per-module exceptions."""

    config_follows_from_weights = True

    def can_share_config(self, change: Change) -> bool:
        return all(weight.format.convention == self for weight in change.after.quantized.values())

    def entry(self, change: Change) -> Config:
        codecs = {module_of(name): weight.format.codec for name, weight in change.after.quantized.items()}
        ((usual, _),) = Counter(codecs.values()).most_common(1)
        return _settings(usual) | {module: _settings(codec) for module, codec in codecs.items() if codec != usual}

    def describe(self, change: Change) -> Config:
        """Writes the quantization config anew from the weights, as it has no list of dense modules to keep."""
        if not self.can_share_config(change):
            return super().describe(change)
        return self.entry(change)


def _settings(codec: object) -> dict[str, object]:
    assert isinstance(codec, Affine)
    return {"group_size": codec.group, "bits": codec.bits, "mode": _AFFINE}


@functools.cache
def affine(bits: int, group: int) -> Format:
    """MLX's affine format with these bits and this group size."""
    names = ("{weight}", "{module}.scales", "{module}.biases")
    return Format(NAME, Affine(bits, group), Mlx(), names, endings=(".weight",))


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds MLX's affine weights. Refuses its other modes."""
    if not is_mlx_entry(listing.entry):
        return
    for name, codes in listing.tensors.items():
        if codes.dtype is not UINT32 or not name.endswith(".weight") or len(codes.shape) < 2:
            continue
        module = module_of(name)
        bits, group = _settings_for(module, listing)
        *rows, words = codes.shape
        groups, rest = divmod(32 * words, bits * group)
        if rest:
            raise RefusedError(f"{name} has {words} words a row: no whole groups of {group} {bits}-bit codes.")
        scales = listing.require(f"{module}.scales", KERNEL_FLOATS, (*rows, groups))
        listing.require(f"{module}.biases", [scales.dtype], scales.shape)
        yield listing.weight(name, (*rows, groups * group), affine(bits, group), dtype=scales.dtype)


def _settings_for(module: str, listing: Listing) -> tuple[int, int]:
    own = listing.entry.get(module)
    settings = own if isinstance(own, dict) else listing.entry
    mode = settings.get("mode", _AFFINE)
    bits = settings.get("bits")
    # mlx-lm's mixed recipes record null where they left the choice to MLX.
    group = _USUAL_GROUP if settings.get("group_size", 0) is None else settings.get("group_size")
    if mode != _AFFINE or bits not in BITS or group not in GROUPS:
        raise RefusedError(
            f"{module} is in MLX's mode {mode!r}, with {bits!r} bits in groups of {group!r}. lazyckpt reads only its "
            f"{_AFFINE} mode, with 2 to 6 or 8 bits in groups of 32, 64 or 128."
        )
    return int(bits), int(group)

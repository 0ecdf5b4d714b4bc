"""How mlx-lm stores quantized weights: `weight` and `scales` in each module, and `biases` in the affine mode.

Its config gives the usual mode, bits and group size, and an entry of its own for each module that has others.
"""

import functools
from collections import Counter
from collections.abc import Iterator

from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.mlx_affine import BITS, GROUPS, Affine
from lazyckpt.formats.codecs.mlx_floats import MODES, MlxFloats
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import FLOAT32, KERNEL_FLOATS, UINT8, UINT32
from lazyckpt.model import Change, Config, Format, Quantized
from lazyckpt.model.configs import is_mlx_entry

NAME = "mlx"
PART_ENDINGS = (".scales", ".biases", ".global_scale")
AFFINE = "affine"
USUAL_SIZES = {AFFINE: (4, 64), **MODES}
"""The bits of a code and the size of a group that each mode has by default. Only the affine one has others."""
_NAMES = ("{weight}", "{module}.scales")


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
    assert isinstance(codec, Affine | MlxFloats)
    sizes = {"group_size": codec.group, "bits": codec.bits}
    if isinstance(codec, Affine):
        return {**sizes, "mode": AFFINE}
    return {**sizes, "mode": codec.mode, **({"global_scale": True} if codec.has_expert_scales else {})}


@functools.cache
def format_of(mode: str, bits: int, group: int) -> Format:
    """MLX's format of this mode, with these bits and this group size."""
    if mode == AFFINE:
        return Format(NAME, Affine(bits, group), Mlx(), (*_NAMES, "{module}.biases"), endings=(".weight",))
    return Format(NAME, MlxFloats(mode), Mlx(), _NAMES, endings=(".weight",))


_SCALED_NVFP4 = Format(
    NAME,
    MlxFloats("nvfp4", has_expert_scales=True),
    Mlx(),
    (*_NAMES, "{module}.global_scale"),
    writable=False,
    endings=(".weight",),
)


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds weights in any of MLX's modes."""
    if not is_mlx_entry(listing.entry):
        return
    for name, codes in listing.tensors.items():
        if codes.dtype is not UINT32 or not name.endswith(".weight") or len(codes.shape) < 2:
            continue
        module = module_of(name)
        mode, bits, group = _settings_for(module, listing)
        *rows, words = codes.shape
        groups, rest = divmod(32 * words, bits * group)
        if rest or 0 in codes.shape:
            raise RefusedError(f"{name} has {words} words a row: no whole groups of {group} {bits}-bit codes.")
        format = format_of(mode, bits, group)
        scales = listing.require(f"{module}.scales", KERNEL_FLOATS if mode == AFFINE else [UINT8], (*rows, groups))
        if mode == AFFINE:
            listing.require(f"{module}.biases", [scales.dtype], scales.shape)
        if f"{module}.global_scale" in listing.tensors:
            if mode != "nvfp4" or len(rows) != 2:
                raise RefusedError(f"{module}.global_scale: lazyckpt reads one only for a stack of experts in nvfp4.")
            listing.require(f"{module}.global_scale", [FLOAT32], (rows[0],))
            format = _SCALED_NVFP4
        yield listing.weight(name, (*rows, groups * group), format, dtype=scales.dtype if mode == AFFINE else None)


def _settings_for(module: str, listing: Listing) -> tuple[str, int, int]:
    """The mode, bits and group size that the config gives one module."""
    own = listing.entry.get(module)
    settings = own if isinstance(own, dict) else listing.entry
    mode = str(settings.get("mode", AFFINE))
    # mlx-lm's mixed recipes record null where they left the choice to MLX.
    usual = zip(("bits", "group_size"), USUAL_SIZES.get(mode, (0, 0)), strict=True)
    bits, group = (size if settings.get(key) is None else settings[key] for key, size in usual)
    if not (bits in BITS and group in GROUPS if mode == AFFINE else (bits, group) == MODES.get(mode)):
        raise RefusedError(
            f"{module} is in MLX's mode {mode!r:.40}, with {bits!r:.20} bits in groups of {group!r:.20}. "
            f"lazyckpt reads {', '.join(MODES)}, and {AFFINE} with 2 to 6 or 8 bits in groups of 32, 64 or 128."
        )
    return mode, int(bits), int(group)

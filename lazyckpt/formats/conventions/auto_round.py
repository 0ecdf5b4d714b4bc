"""AutoRound's format, which is only read. Its integers are packed as GPTQ's or AWQ's, with a width for each layer.

Its FP8, MXFP4 and NVFP4 weights have the names of other conventions, which find them.
"""

from collections.abc import Iterator
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs.integer import Integers, words
from lazyckpt.formats.conventions import gptq_awq
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import INT32, KERNEL_FLOATS
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.model import Config, Quantized

_METHODS = ("auto-round", "intel/auto-round")
_ZEROS_LESS_ONE = ("auto", "auto_round:auto_gptq", "auto_round:gptq")
_PLAIN_ZEROS = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds AutoRound's integer weights. Refuses the variants that lazyckpt does not read."""
    entry = listing.entry
    if entry.get("quant_method") not in _METHODS:
        return
    settings = _Settings(entry)
    for key in _ROTATIONS:
        if any(settings.stated(key)):
            raise RefusedError(
                f"lazyckpt does not read AutoRound with a {key}: its weights are right only for rotated inputs."
            )
    modules = gptq_awq.packed_modules(listing)
    if not modules:
        return
    packing = entry.get("packing_format", entry.get("backend", "auto"))
    _refuse_other_variants(packing, settings)
    gptq_awq.refuse_lone_scales(listing, modules)
    for module in modules:
        yield gptq_awq.packed_weight(listing, "auto-round", module, *_integers(listing, module, packing, settings))


class _Settings:
    """The settings of AutoRound's config: its own, and those that `extra_config` gives to some layers.

    The keys there may be patterns over a loader's names. So the shapes tell which of the stated values a weight has.
    """

    def __init__(self, entry: Config) -> None:
        self._entry = entry
        self._by_layer = entry.get("extra_config") or {}
        if not isinstance(self._by_layer, dict) or not all(isinstance(one, dict) for one in self._by_layer.values()):
            raise RefusedError("quantization_config: expected extra_config to give each layer a table of settings.")
        self._stated: dict[str, list[Any]] = {}

    def stated(self, key: str, module: str | None = None) -> list[Any]:
        """Every value that a setting has anywhere, or only the one that is given to `module` by its exact name."""
        if (own := self._by_layer.get(module, {}).get(key)) is not None:
            return [own]
        if key not in self._stated:
            values = (section.get(key) for section in (self._entry, *self._by_layer.values()))
            self._stated[key] = list({repr(value): value for value in values if value is not None}.values())
        return self._stated[key]


def _refuse_other_variants(packing: object, settings: _Settings) -> None:
    if packing not in (*_ZEROS_LESS_ONE, *_PLAIN_ZEROS, *_AWQ):
        raise RefusedError(
            f"lazyckpt does not read AutoRound's integers with packing_format {packing!r}. "
            f"It reads {_PLAIN_ZEROS[0]}, and that with :auto_gptq, :gptqmodel or :auto_awq."
        )
    for bits in settings.stated("act_bits"):
        if bits not in (16, 32):
            raise RefusedError(f"lazyckpt does not read AutoRound's integers with act_bits {bits!r}.")
    for bits in filter(None, settings.stated("super_bits")):
        raise RefusedError(f"lazyckpt does not read AutoRound's integers with super_bits {bits!r}.")


def _integers(listing: Listing, module: str, packing: object, settings: _Settings) -> tuple[Integers, Shape]:
    groups, rows = listing.require_matrix(f"{module}.scales", KERNEL_FLOATS).shape
    codes = listing.require_matrix(f"{module}.qweight", (INT32,))
    bits = listing.require_matrix(f"{module}.qzeros", (INT32,)).shape[1] * 32 // rows
    if bits not in ((4,) if packing in _AWQ else range(2, 9)) or bits not in settings.stated("bits", module):
        raise RefusedError(
            f"{module}.qzeros has {bits} bits for each output, which does not fit the bits and the packing_format "
            "in the config."
        )
    columns = codes.shape[0] if packing in _AWQ else codes.shape[0] * 32 // bits
    packed_shape = (columns, words(rows, bits)) if packing in _AWQ else (words(columns, bits), rows)
    listing.require(f"{module}.qweight", (INT32,), packed_shape)
    listing.require(f"{module}.qzeros", (INT32,), (groups, words(rows, bits)))
    group = _group_size(module, columns, groups, settings)

    indexed = f"{module}.g_idx" in listing.tensors
    if indexed:
        listing.require(f"{module}.g_idx", (INT32,), (columns,))
        if bits not in (4, 8) or packing in _AWQ:
            raise RefusedError(f"{module}.g_idx: lazyckpt reads it only with GPTQ's packing of 4 and 8 bits.")
    is_less_one = packing in _ZEROS_LESS_ONE
    if is_less_one and 32 % bits:  # Fields cross words, so the one cannot be added to a whole word at once.
        return Integers(bits, group, offset=1, has_zeros=True), (rows, columns)
    codec = Integers(
        bits,
        group,
        has_zeros=True,
        zeros_less_one=is_less_one,
        is_symmetric=settings.stated("sym") == [True],
        indexed=indexed,
        interleaved=packing in _AWQ,
    )
    return codec, (rows, columns)


def _group_size(module: str, columns: int, groups: int, settings: _Settings) -> int:
    stated = settings.stated("group_size", module)
    sizes = {columns if size == -1 else min(size, columns) for size in stated if type(size) is int}
    fitting = [size for size in sizes if size > 0 and ceil_div(columns, size) == groups]
    if len(fitting) != 1:
        raise RefusedError(
            f"{module}.scales: {groups} groups for {columns} inputs fit {'several' if fitting else 'none'} of the "
            f"config's group sizes {stated}. State this layer's group_size in extra_config."
        )
    return fitting[0]

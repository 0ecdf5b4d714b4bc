"""GPTQ and AWQ, which are only read. Both store `qweight`, `qzeros` and `scales` with the inputs along the rows."""

from collections.abc import Iterator
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.integer import Integers, words
from lazyckpt.formats.conventions.base import BaseConvention
from lazyckpt.formats.listing import Listing
from lazyckpt.graph.dtypes import INT32, KERNEL_FLOATS
from lazyckpt.graph.regions import Shape, ceil_div
from lazyckpt.graph.views import transpose
from lazyckpt.model import Config, Format, Quantized

PART_ENDINGS = (".qweight", ".qzeros", ".scales", ".g_idx")

# Any other value of these settings is refused.
_KNOWN: dict[str, dict[str, tuple[str, ...]]] = {
    "gptq": {
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "is_marlin_format": (),
        "rotation": (),
        "adapter": (),
    },
    "awq": {"version": ("gemm",), "format": ("gemm",), "checkpoint_format": ("gemm",)},
}


def detect(listing: Listing) -> Iterator[Quantized]:
    """Finds GPTQ and AWQ weights. Refuses the variants that lazyckpt does not read."""
    modules = packed_modules(listing)
    if not modules:
        return
    if not listing.entry:
        raise RefusedError(
            f"{modules[0]}.qweight is GPTQ or AWQ, but {listing.config_name} has no quantization_config to say which "
            "variant. Add it there, with quant_method and what quantize_config.json or quant_config.json holds."
        )
    method = _lowered(listing.entry.get("quant_method"))
    if method not in ("gptq", "awq"):
        return
    _refuse_other_variants(method, listing.entry)
    refuse_lone_scales(listing, modules)
    read_layout = _gptq if method == "gptq" else _awq
    for module in modules:
        yield packed_weight(listing, method, module, *read_layout(listing, module))


def packed_modules(listing: Listing) -> list[str]:
    """The modules that store a `qweight`."""
    return [name.removesuffix(".qweight") for name in listing.tensors if name.endswith(".qweight")]


def refuse_lone_scales(listing: Listing, modules: list[str]) -> None:
    """Refuses `scales` that belong to none of the modules with a `qweight`."""
    scaled = {name.removesuffix(".scales") for name in listing.tensors if name.endswith(".scales")}
    if lone := sorted(scaled.difference(modules)):
        raise RefusedError(
            f"{some(lone)} has scales but no qweight. Either a shard is missing, or they scale an activation, "
            "as AWQ does in some models: a dense model has no place for that."
        )


def packed_weight(listing: Listing, method: str, module: str, integers: Integers, linear_shape: Shape) -> Quantized:
    """Builds a module's quantized weight from its `qweight`, `qzeros`, `scales` and any `g_idx`."""
    name = f"{module}.weight"
    parts = [transpose(listing.tensors[f"{module}.{part}"]) for part in ("qweight", "scales", "qzeros")]
    names = ["{module}.qweight", "{module}.qzeros", "{module}.scales"]
    if f"{module}.g_idx" in listing.tensors:
        names.append("{module}.g_idx")
    if integers.indexed:
        parts.append(listing.tensors[f"{module}.g_idx"])
    codec, shape = listing.oriented(name, integers, linear_shape)
    format = Format(method, codec, BaseConvention(), tuple(names), writable=False, endings=(".weight",))
    return listing.weight(name, shape, format, tuple(parts))


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _refuse_other_variants(method: str, entry: Config) -> None:
    for key, known in _KNOWN[method].items():
        if entry.get(key) and _lowered(entry[key]) not in known:
            readable = f" It reads {' and '.join(known)}." if known else ""
            raise RefusedError(f"lazyckpt does not read {method.upper()} with {key} {entry[key]!r}.{readable}")
    if method == "awq" and _lowered(entry.get("backend")) in ("llm-awq", "llm_awq"):
        raise RefusedError("lazyckpt does not read AWQ with backend 'llm-awq'. It reads AutoAWQ's gemm.")


def _group_size(entry: Config, name: str, columns: int, groups: int) -> int:
    """A weight's group size: the config's, unless GPTQModel's `dynamic` setting gave the weight its own."""
    size = entry.get("group_size", entry.get("q_group_size"))
    if type(size) is int and size > 0 and ceil_div(columns, size) == groups:
        return min(size, columns)
    if columns % groups == 0 and (size is None or groups == 1 or entry.get("dynamic")):
        return columns // groups
    raise RefusedError(f"{name}: {groups} groups for {columns} inputs do not fit group_size {size!r} in the config.")


def _gptq(listing: Listing, module: str) -> tuple[Integers, Shape]:
    entry = listing.entry
    groups, rows = listing.require_matrix(f"{module}.scales", KERNEL_FLOATS).shape
    zeros = listing.require_matrix(f"{module}.qzeros", (INT32,))
    codes = listing.require_matrix(f"{module}.qweight", (INT32,))
    bits = entry.get("bits")
    if entry.get("dynamic") or "bits" not in entry:  # `dynamic` gives modules their own widths.
        bits = zeros.shape[1] * 32 // rows
    if type(bits) is not int or bits not in (4, 8):
        raise RefusedError(f"{module}.qweight: lazyckpt reads GPTQ of 4 and 8 bits, but not of {bits!r}.")

    columns = codes.shape[0] * 32 // bits
    is_reordered = entry.get("desc_act") and not entry.get("static_groups") and groups > 1
    indexed = bool(is_reordered) or f"{module}.g_idx" in listing.tensors
    if indexed:
        index = listing.require(f"{module}.g_idx", (INT32,))
        columns = index.shape[0] if len(index.shape) == 1 else columns
        listing.require(f"{module}.g_idx", (INT32,), (columns,))
    listing.require(f"{module}.qweight", (INT32,), (words(columns, bits), rows))
    listing.require(f"{module}.qzeros", (INT32,), (groups, words(rows, bits)))

    group = ceil_div(columns, groups) if indexed else _group_size(entry, f"{module}.scales", columns, groups)
    is_first_format = _lowered(entry.get("checkpoint_format") or entry.get("format")) != "gptq_v2"
    # `dynamic` may make single modules asymmetric.
    is_symmetric = entry.get("sym") is True and "sym" not in str(entry.get("dynamic"))
    codec = Integers(
        bits, group, has_zeros=True, zeros_less_one=is_first_format, is_symmetric=is_symmetric, indexed=indexed
    )
    return codec, (rows, columns)


def _awq(listing: Listing, module: str) -> tuple[Integers, Shape]:
    entry = listing.entry
    bits = entry.get("bits", entry.get("w_bit", 4))
    if bits != 4:
        raise RefusedError(f"{module}.qweight: lazyckpt reads AWQ of 4 bits, but not of {bits!r}.")
    groups, rows = listing.require_matrix(f"{module}.scales", KERNEL_FLOATS).shape
    columns = listing.require_matrix(f"{module}.qweight", (INT32,)).shape[0]
    listing.require(f"{module}.qweight", (INT32,), (columns, words(rows, 4)))
    if not entry.get("zero_point", True):
        raise RefusedError(f"{module}.qweight: lazyckpt does not read AWQ without zero points (zero_point false).")
    listing.require(f"{module}.qzeros", (INT32,), (groups, words(rows, 4)))
    group = _group_size(entry, f"{module}.scales", columns, groups)
    return Integers(4, group, has_zeros=True, interleaved=True), (rows, columns)

"""GPTQ and AWQ, which are only read. Both store `qweight`, `qzeros` and `scales` with the inputs along the rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.architectures import Architecture
from lazyckpt.formats.base import Quantized
from lazyckpt.formats.config import quantization_config
from lazyckpt.formats.integer import Affine, UnpackRows, decode_oriented, words
from lazyckpt.formats.parts import is_conv1d, require, require_matrix
from lazyckpt.graph.dtypes import INT32, KERNEL_FLOATS
from lazyckpt.graph.regions import ceil_div
from lazyckpt.graph.views import transpose
from lazyckpt.model import Component, Config

_WRAPPED = (
    "Some GPTQ zero points are 0, which the first checkpoint format cannot store plainly. They were read as "
    "GPTQModel writes them; AutoGPTQ spoils their neighbours, so check the result if it wrote this checkpoint."
)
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


def detect(component: Component) -> Iterator[Quantized]:
    modules = [name.removesuffix(".qweight") for name in component.tensors if name.endswith(".qweight")]
    if not modules:
        return
    config, architecture = quantization_config(component), Architecture(component)
    if not config:
        raise RefusedError(
            f"{modules[0]}.qweight is GPTQ or AWQ, but {component.config_name} has no quantization_config to say which "
            "variant. Add it there, with quant_method and what quantize_config.json or quant_config.json holds."
        )
    method = _lowered(config.get("quant_method"))
    if method not in ("gptq", "awq"):
        return
    _refuse_other_variants(method, config)
    scaled = {name.removesuffix(".scales") for name in component.tensors if name.endswith(".scales")}
    if lone := sorted(scaled.difference(modules)):
        raise RefusedError(
            f"{some(lone)} has scales but no qweight. Either a shard is missing, or they scale an activation, "
            "as AWQ does in some models: a dense model has no place for that."
        )
    for module in modules:
        weight = (_gptq if method == "gptq" else _awq)(component, config, module)
        names = (f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx"))
        parts = {name: component.tensors[name] for name in names if name in component.tensors}
        transposed = is_conv1d(architecture, weight.name, weight.shape)
        shape = weight.shape[::-1] if transposed else weight.shape
        yield Quantized(weight.name, shape, method, parts, partial(decode_oriented, weight, transposed))


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _refuse_other_variants(method: str, config: Config) -> None:
    for key, known in _KNOWN[method].items():
        if config.get(key) and _lowered(config[key]) not in known:
            readable = f" It reads {' and '.join(known)}." if known else ""
            raise RefusedError(f"lazyckpt does not read {method.upper()} with {key} {config[key]!r}.{readable}")
    if method == "awq" and _lowered(config.get("backend")) in ("llm-awq", "llm_awq"):
        raise RefusedError("lazyckpt does not read AWQ with backend 'llm-awq'. It reads AutoAWQ's gemm.")


def _group_size(config: Config, name: str, columns: int, groups: int) -> int:
    """The config's, unless this weight was given its own, as `dynamic` allows."""
    size = config.get("group_size", config.get("q_group_size"))
    if type(size) is int and size > 0 and ceil_div(columns, size) == groups:
        return min(size, columns)
    if columns % groups == 0 and (size is None or groups == 1 or config.get("dynamic")):
        return columns // groups
    raise RefusedError(f"{name}: {groups} groups for {columns} inputs do not fit group_size {size!r} in the config.")


def _gptq(component: Component, config: Config, module: str) -> Affine:
    name, tensors = f"{module}.weight", component.tensors
    scales = require_matrix(component, f"{module}.scales", KERNEL_FLOATS)
    zeros, codes = (require_matrix(component, f"{module}.{part}", (INT32,)) for part in ("qzeros", "qweight"))
    groups, rows = scales.shape
    # `dynamic` gives modules their own widths, which the zero points' shape reveals.
    bits = zeros.shape[1] * 32 // rows if config.get("dynamic") or "bits" not in config else config["bits"]
    if type(bits) is not int or bits not in (4, 8):
        raise RefusedError(f"{module}.qweight: lazyckpt reads GPTQ of 4 and 8 bits, but not of {bits!r}.")
    order = require(component, f"{module}.g_idx", (INT32,)) if f"{module}.g_idx" in tensors else None
    if order is None and config.get("desc_act") and not config.get("static_groups") and groups > 1:
        require(component, f"{module}.g_idx", (INT32,))
    columns = order.shape[0] if order and len(order.shape) == 1 else codes.shape[0] * 32 // bits
    if order:
        require(component, f"{module}.g_idx", (INT32,), (columns,))
    require(component, f"{module}.qweight", (INT32,), (words(columns, bits), rows))
    require(component, f"{module}.qzeros", (INT32,), (groups, words(rows, bits)))
    width = ceil_div(columns, groups) if order else _group_size(config, f"{module}.scales", columns, groups)
    is_second = _lowered(config.get("checkpoint_format") or config.get("format")) == "gptq_v2"
    points = UnpackRows(transpose(zeros), rows, bits, if_wrapped="" if is_second else _WRAPPED)
    return Affine(name, (rows, columns), transpose(codes), bits, transpose(scales), points, (1, width), groups=order)


def _awq(component: Component, config: Config, module: str) -> Affine:
    if (bits := config.get("bits", config.get("w_bit", 4))) != 4:
        raise RefusedError(f"{module}.qweight: lazyckpt reads AWQ of 4 bits, but not of {bits!r}.")
    scales = require_matrix(component, f"{module}.scales", KERNEL_FLOATS)
    (groups, rows), columns = scales.shape, require_matrix(component, f"{module}.qweight", (INT32,)).shape[0]
    codes = transpose(require(component, f"{module}.qweight", (INT32,), (columns, words(rows, 4))))
    if not config.get("zero_point", True):
        raise RefusedError(f"{module}.qweight: lazyckpt does not read AWQ without zero points (zero_point false).")
    packed = require(component, f"{module}.qzeros", (INT32,), (groups, words(rows, 4)))
    zeros = UnpackRows(transpose(packed), rows, 4, interleaved=True)
    block = 1, _group_size(config, f"{module}.scales", columns, groups)
    return Affine(f"{module}.weight", (rows, columns), codes, 4, transpose(scales), zeros, block, interleaved=True)

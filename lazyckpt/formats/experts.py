"""Mixtures of experts, which are stored either as one matrix for each expert or fused into 3-D stacks."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from lazyckpt.errors import some
from lazyckpt.formats import compressed_tensors
from lazyckpt.formats.architectures import Architecture, Role, experts_module, is_expert
from lazyckpt.formats.base import Weight
from lazyckpt.formats.config import quantization_config
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, reshape, sliced, transpose
from lazyckpt.model import Component

_STACK = re.compile(r"((?:.*\.)?experts)\.(gate_up|down)_proj")


class Layout(NamedTuple):
    """How a model's stacks relate to the matrices of single experts."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: bool = False
    """Whether a stack is `[experts, in, out]`."""
    methods: tuple[str, ...] | None = None
    """The only values of `quant_method` under which transformers reads single experts; None if it always does."""


_LLAMA4 = Layout(transposed=True, methods=("compressed-tensors", "bitsandbytes"))
_MODEL_TYPES = {
    Layout(): "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo glm4_moe "
    "glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba longcat_flash olmoe qwen2_moe qwen3_5_moe "
    "qwen3_5_moe_text qwen3_moe qwen3_next qwen3_omni_moe solar_open",
    Layout("w1", "w3", "w2"): "minimax minimax_m2 mixtral phimoe",
    _LLAMA4: "llama4 llama4_text",
    Layout(transposed=True, methods=()): "gpt_oss",
}
LAYOUTS = {model_type: layout for layout, model_types in _MODEL_TYPES.items() for model_type in model_types.split()}


class Stack(NamedTuple):
    """A fused tensor, and its experts' matrices as `[out, in]`."""

    name: str
    layout: Layout
    experts: int
    matrices: Sequence[Weight]

    def join(self, nodes: Sequence[Node]) -> Node:
        """The stack again, from a new value for each of `matrices`."""
        return _join(nodes, self.experts, self.layout)


def split(component: Component, name: str, node: Node) -> Stack | None:
    """None unless the tensor is a stack whose orientation is known."""
    found = _STACK.fullmatch(name)
    layout = _layout(component, found[1]) if found and len(node.shape) == 3 else None
    if found is None or layout is None:
        return None
    count, *matrix = node.shape
    leaves = (layout.down,) if found[2] == "down" else (layout.gate, layout.up)
    height, rest = divmod(matrix[layout.transposed], len(leaves))
    if rest or not node.nbytes:
        return None
    matrices = []
    for expert in range(count):
        for half, leaf in enumerate(leaves):
            ranges = [range(extent) for extent in matrix]
            ranges[layout.transposed] = range(half * height, (half + 1) * height)
            piece = reshape(sliced(node, [range(expert, expert + 1), *ranges]), list(map(len, ranges)))
            matrices.append(
                Weight(f"{found[1]}.{expert}.{leaf}.weight", transpose(piece) if layout.transposed else piece)
            )
    return Stack(name, layout, count, matrices)


def _layout(component: Component, module: str) -> Layout | None:
    """A layer's two stacks fit each other in only one orientation, which must not contradict the model's."""
    known = LAYOUTS.get(str(component.setting("model_type")))
    first, second = (component.tensors.get(f"{module}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    if first is None or second is None or len(second.shape) != 3:
        return known
    count, rows, columns = second.shape
    transposed = first.shape == (count, columns, 2 * rows)
    if not transposed and first.shape != (count, 2 * columns, rows):
        return None
    return known if known and known.transposed == transposed else Layout(transposed=transposed, methods=())


def _join(nodes: Sequence[Node], count: int, layout: Layout) -> Node:
    each = len(nodes) // count
    pieces = [reshape(node, (1, *node.shape)) for node in (map(transpose, nodes) if layout.transposed else nodes)]
    experts = [concatenate(pieces[start : start + each], 1 + layout.transposed) for start in range(0, len(nodes), each)]
    return concatenate(experts, 0)


def fused_again(component: Component) -> Mapping[str, Node]:
    """The tensors of a dense model. Llama 4's single experts load only while quantized, so they become stacks."""
    if LAYOUTS.get(str(component.setting("model_type"))) != _LLAMA4:
        return component.tensors
    tensors = dict(component.tensors)
    for module in dict.fromkeys(filter(None, map(experts_module, component.tensors))):
        for stack, leaves in (("gate_up_proj", (_LLAMA4.gate, _LLAMA4.up)), ("down_proj", (_LLAMA4.down,))):
            count = sum(name.startswith(f"{module}.") and name.endswith(f".{leaves[0]}.weight") for name in tensors)
            names = [f"{module}.{expert}.{leaf}.weight" for expert in range(count) for leaf in leaves]
            kinds = {(node.shape, node.dtype) if (node := tensors.get(name)) else None for name in names}
            if len(kinds) == 1 and None not in kinds and f"{module}.{stack}" not in tensors:
                tensors[f"{module}.{stack}"] = _join([tensors.pop(name) for name in names], count, _LLAMA4)
    return tensors


def _misses_dense_experts(component: Component, quantized: Collection[str]) -> bool:
    role = Architecture(component).role
    example = next(filter(is_expert, quantized), None) or next(iter(quantized))
    return f"{example}_packed" in component.tensors and any(
        name.endswith(".weight") and node.dtype in DENSE_FLOATS and is_expert(name) and role(name, node) is Role.LINEAR
        for name, node in component.tensors.items()
    )


def loader_warnings(component: Component, quantized: Collection[str]) -> list[str]:
    """transformers treats a layer's experts as one thing, so they must be alike."""
    dense = {
        module
        for name, node in component.tensors.items()
        if node.dtype in DENSE_FLOATS and name.endswith((".weight", "_proj"))
        if (module := experts_module(name)) and (name.endswith(".weight") or _STACK.fullmatch(name))
    }
    warnings, method = [], quantization_config(component).get("quant_method")
    packed = dict.fromkeys(map(experts_module, quantized)) if dense else {}
    if partly := [module for module in packed if module and module in dense]:
        warnings.append(
            f"Only some of the experts' weights in {some(partly)} are quantized, which transformers cannot load "
            "correctly. Give all of a layer's experts the same format."
        )
    if method == compressed_tensors.METHOD and _misses_dense_experts(component, quantized):
        warnings.append(
            "transformers cannot load single experts that stay dense when the experts' group, or the only group, is "
            "a packed format. For transformers, quantize all experts."
        )
    stacks = [name for name in component.tensors if name.endswith("_proj") and _STACK.fullmatch(name)]
    if stacks and LAYOUTS.get(str(component.setting("model_type"))) == _LLAMA4 and method in (_LLAMA4.methods or ()):
        warnings.append(
            f"In a quantized Llama 4, transformers expects single experts, and cannot load {some(stacks)}. "
            "Quantize all experts."
        )
    return warnings

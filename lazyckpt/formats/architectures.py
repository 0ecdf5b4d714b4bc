"""What is known of model architectures, as data. Tensors are told apart by name, since no model code is run."""

import re
from collections.abc import Iterable
from enum import Enum

from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.model import Component
from lazyckpt.graph.node import Node


class Role(Enum):
    """A value completes "it is ..." in a plan."""

    LINEAR = "a linear weight"
    CONV1D = "a Conv1D weight, stored transposed"
    FUSED_EXPERTS = "a stack of fused experts"
    EMBEDDING = "an embedding"
    HEAD = "an output head"
    ROUTER = "a router"
    TOWER = "part of a vision or audio tower"
    DRAFT = "part of a draft or multi-token head"
    OUTSIDE = "outside the repeated layers"
    OTHER = "not a linear weight"


def _parts(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.|$)")


def _last_part(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.\d+)?$")


# Matched against a module's name. The first match decides.
_ROLES = (
    (Role.DRAFT, _parts(r"mtp\w*", "eagle_module", "medusa_heads?", r"nextn\w*", "eh_proj", "shared_head")),
    (
        Role.TOWER,
        _parts(r"vision\w*", "visual", "vit", "vpm", r"audio_\w+", r"\w*_projector", "connector", "merger"),
    ),
    (
        Role.HEAD,
        _parts(r"\w*lm_head", "embed_out", "output_layer", "classifier", "score", "cls", "pooler", "head"),
    ),
    (Role.HEAD, re.compile(r"^(?:\w+\.)?(?:output|proj_out|qa_outputs)$")),
    (
        Role.EMBEDDING,
        _last_part(r"\w*embed(?:dings?|der|_\w+|s)?", r"\w*emb", "wte", "wpe", "shared", r"\w*_bias"),
    ),
    (Role.ROUTER, _parts("router")),
    (Role.ROUTER, _last_part("gate", r"shared_experts?_gate", r"gate\.wg", "moe_gate", "e_score")),
    (Role.OTHER, _last_part(r"\w*norm\w*", r"ln(?:_?\w)?", r"\w*conv\w*")),
)
_FUSED_EXPERTS = re.compile(r"(?:^|\.)(?:experts|moe|block_sparse_moe)\.")
_NUMBERED = re.compile(r"(?:^|\.)\d+\.")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "gpt-sw3"}
_CONV1D = _last_part("c_attn", "q_attn", "c_fc", "c_proj")

# Linear modules that share the embedding's weight, and so are in the model without being in its files.
_TIED_HEADS = {
    "whisper": ("proj_out",),
    "gpt_neox": ("embed_out",),
    "biogpt": ("output_projection",),
    "bert": ("cls.predictions.decoder",),
    "roberta": ("lm_head.decoder",),
    "xlm-roberta": ("lm_head.decoder",),
    "distilbert": ("vocab_projector",),
}


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def tied_heads(component: Component) -> tuple[str, ...]:
    return ("lm_head", *_TIED_HEADS.get(str(component.setting("model_type")), ()))


class Architecture:
    """Tells the role of each tensor of one component."""

    def __init__(self, component: Component) -> None:
        tensors, model_type = component.tensors, component.setting("model_type")
        self._layered = component.config is not None and any(_NUMBERED.search(name) for name in tensors)
        self._vocabulary = component.setting("vocab_size")
        layers, extra = component.setting("num_hidden_layers"), component.setting("num_nextn_predict_layers")
        self._first_draft_layer = layers if extra and isinstance(layers, int) else None
        self._conv1d = str(model_type) in _CONV1D_MODELS if model_type else _has_conv1d(tensors.items())

    def role(self, name: str, node: Node) -> Role:
        return self.role_by_shape(name, node.shape) if node.dtype in DENSE_FLOATS else Role.OTHER

    def role_by_shape(self, name: str, shape: tuple[int, ...]) -> Role:
        module = module_of(name)
        stacked = len(shape) == 3 and _FUSED_EXPERTS.search(name) and not name.endswith("bias")
        if not stacked and (len(shape) != 2 or (module == name and "." in name)):
            return Role.OTHER
        if (
            self._first_draft_layer
            and (layer := _LAYER_NUMBER.search(name))
            and int(layer[1]) >= self._first_draft_layer
        ):
            return Role.DRAFT
        for role, pattern in _ROLES:
            if pattern.search(module):
                return role
        if stacked:
            return Role.FUSED_EXPERTS
        if not _NUMBERED.search(name):
            if shape[0] == self._vocabulary:
                return Role.EMBEDDING
            if self._layered:
                return Role.OUTSIDE
        return Role.CONV1D if self._conv1d and _CONV1D.search(module) else Role.LINEAR


def _has_conv1d(tensors: Iterable[tuple[str, Node]]) -> bool:
    """Without a config: GPT-2's fused query, key and value are three times as wide as they are tall."""
    return any(
        name.endswith("c_attn.weight") and len(node.shape) == 2 and node.shape[1] == 3 * node.shape[0]
        for name, node in tensors
    )

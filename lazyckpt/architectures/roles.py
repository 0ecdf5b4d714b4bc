"""Tells what part a tensor plays in its model."""

import re
from collections.abc import Collection
from enum import Enum

from lazyckpt.architectures.configs import Config, setting
from lazyckpt.architectures.modules import ModuleClass, Modules
from lazyckpt.architectures.names import SHARED_BLOCK, TOWER_NAMES, is_matrix_stack, is_numbered, module_of
from lazyckpt.architectures.record import Architecture
from lazyckpt.graph.regions import Shape


class Role(Enum):
    """What a tensor is in its model, such as a linear weight, an embedding or a router. Values are text for users."""

    LINEAR = "a linear weight"
    CONV1D = "a Conv1D weight, stored transposed"
    FUSED_EXPERTS = "a stack of fused experts"
    STACKED = "a stack of linear layers"
    DELICATE = "a layer that its loader needs dense"
    SHARED = "shared between layers"
    EMBEDDING = "an embedding"
    HEAD = "an output head"
    ROUTER = "a router"
    TOWER = "part of a vision or audio tower"
    DRAFT = "part of a draft or multi-token head"
    OUTSIDE = "outside the repeated layers"
    OTHER = "not a linear weight"


def _any_part(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.|$)")


def _last_part(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.\d+)?$")


_TOWER = _any_part(*TOWER_NAMES)
_DRAFT = _any_part(r"mtp\w*", "eagle_module", "medusa_heads?", r"nextn\w*", "eh_proj", "shared_head")
_HEAD_NAMES = (r"\w*lm_head", "embed_out", "output_layer", "classifier", "score", "cls", "pooler", "head")
_EMBEDDING_NAMES = (r"\w*embed(?:dings?|der|_\w+|s)?", r"\w*emb", "wte", "wpe", "shared", r"\w*_bias")
# transformers keeps the first three in float32, and Mamba's code may read the last one's weight directly.
_DELICATE_NAMES = (r"DenseReluDense\.wo", r"indexer\.weights_proj", r"compressor\.w(?:kv|gate)", "dt_proj")

# Matched against a module's name. The first match decides.
_ROLES_BY_NAME = (
    (Role.DRAFT, _DRAFT),
    (Role.TOWER, _TOWER),
    (Role.SHARED, _any_part(SHARED_BLOCK)),
    (Role.HEAD, _any_part(*_HEAD_NAMES)),
    (Role.HEAD, re.compile(r"^(?:\w+\.)?(?:output|proj_out|qa_outputs)$")),
    (Role.EMBEDDING, _last_part(*_EMBEDDING_NAMES)),
    (Role.ROUTER, _any_part("router")),
    (Role.ROUTER, _last_part("gate", r"shared_experts?_gate", r"gate\.(?:wg|proj)", "moe_gate", "e_score")),
    (Role.DELICATE, _last_part(*_DELICATE_NAMES)),
    (Role.OTHER, _last_part(r"\w*norm\w*", r"ln(?:_?\w)?", r"\w*conv\w*")),
)
_ROLES_BY_CLASS = {
    ModuleClass.CONV1D: Role.CONV1D,
    ModuleClass.EMBEDDING: Role.EMBEDDING,
    ModuleClass.CUSTOM: Role.OTHER,
}
_CONV1D = _last_part("c_attn", "q_attn", "c_fc", "c_proj")
_FUSED_EXPERTS = re.compile(r"(?:^|\.)(?:experts|moe|block_sparse_moe)\.|\.mlp[12]_weight$")
# Megatron keeps all layers in one tensor, along its first axis.
_STACKED = re.compile(r"(?:^|\.)layers\.[^\d].*\.weight$")
_INNER_NUMBER = re.compile(r"\.\d+\b")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


class Roles:
    """Classifies one model's tensors as linear layers, embeddings, routers and so on, by name, shape and config."""

    def __init__(self, architecture: Architecture, config: Config | None, names: Collection[str]) -> None:
        self._architecture = architecture
        self._modules = Modules(config)
        self._vocab_size = setting(config, "vocab_size")
        self._first_draft_layer = _first_draft_layer(config)
        self._has_layers = config is not None and any(map(is_numbered, names))
        # A model that is nothing but a tower, such as ViT, is quantized as any other.
        self._is_all_tower = self._has_layers and all(map(_TOWER.search, filter(is_numbered, names)))
        self._by_kind: dict[tuple[str, int, bool], Role] = {}

    def of(self, name: str, shape: Shape) -> Role:
        """Classifies a float tensor as a linear weight, embedding, router and so on, by its name and shape."""
        if len(shape) not in (2, 3):
            return Role.OTHER
        # Layers and experts differ only in their numbers, so few names need the patterns.
        kind = _INNER_NUMBER.sub(".0", name), len(shape), shape[0] == self._vocab_size
        role = self._by_kind.get(kind)
        if role is None:
            role = self._by_kind[kind] = self._classify(*kind[:2], spans_vocabulary=kind[2])
        if self._first_draft_layer and role is not Role.OTHER:
            layer = _LAYER_NUMBER.search(name)
            if layer and int(layer[1]) >= self._first_draft_layer:
                return Role.DRAFT
        return role

    def is_draft(self, name: str) -> bool:
        """Whether a tensor belongs to a multi-token prediction layer or a speculative decoding head."""
        layer = _LAYER_NUMBER.search(name)
        if layer and self._first_draft_layer and int(layer[1]) >= self._first_draft_layer:
            return True
        return _DRAFT.search(name) is not None

    def disguised(self, name: str) -> str:
        """Renames a tensor of a vision or audio tower or a draft head so that it looks like the main model's."""
        if root := next(filter(name.startswith, self._architecture.towers), None):
            return name.removeprefix(root)
        plain = [part for part in name.split(".") if not (_TOWER.search(part) or _DRAFT.search(part))]
        if len(plain) > name.count("."):  # A multi-token layer, which only its number gives away.
            return _LAYER_NUMBER.sub(".layers.999999.", name)
        return ".".join(plain)

    def _classify(self, name: str, rank: int, *, spans_vocabulary: bool) -> Role:
        module = module_of(name)
        by_name = self._by_name(module)
        if _STACKED.search(name) and not is_numbered(name):
            return Role.STACKED if rank == 3 and not by_name else Role.OTHER
        if rank == 3:
            if is_matrix_stack(name):
                return Role.STACKED
            if _FUSED_EXPERTS.search(name) and not name.endswith("bias"):
                return by_name or Role.FUSED_EXPERTS
            return Role.OTHER
        if module == name and "." in name:
            return Role.OTHER
        if name.startswith(self._architecture.towers):
            return Role.TOWER
        if by_name:
            return by_name
        if spans_vocabulary and not is_numbered(name):
            return Role.EMBEDDING
        if self._has_layers and not is_numbered(name):
            return Role.OUTSIDE
        # Under a name that the table lacks, as after a rename, a Conv1D weight is still stored transposed.
        if self._modules.is_known and (role := _ROLES_BY_CLASS.get(self._modules.class_of_stored(name))):
            return role
        if self._architecture.conv1d and _CONV1D.search(module):
            return Role.CONV1D
        return Role.LINEAR

    def _by_name(self, module: str) -> Role | None:
        for role, pattern in _ROLES_BY_NAME:
            if role is Role.TOWER and self._is_all_tower:
                continue
            if pattern.search(module):
                return role
        return None


def _first_draft_layer(config: Config | None) -> int | None:
    """The index of the first multi-token prediction layer, which follows the decoder layers. None if there is none."""
    layers = setting(config, "num_hidden_layers")
    if setting(config, "num_nextn_predict_layers") and isinstance(layers, int):
        return layers
    return None

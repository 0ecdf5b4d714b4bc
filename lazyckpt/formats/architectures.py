"""What is known of model architectures, as data. Tensors are told apart by name, since no model code is run."""

import re
from collections.abc import Iterable
from enum import Enum

from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.node import Node
from lazyckpt.model import Component


class Role(Enum):
    """A value completes "it is ..." in a plan."""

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


def _parts(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.|$)")


def _last_part(*names: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|\.)(?:{'|'.join(names)})(?:\.\d+)?$")


_TOWER_NAMES = (
    r"vision\w*",
    "visual",
    "vit",
    "vpm",
    r"audio_\w+",
    r"\w*projector",
    "connector",
    "merger",
    "qformer",
    "mlp1",
    "sam_model",
    "resampler",
)
_SHARED_BLOCK = r"shared_transf\w*"
SUBTREES = tuple(rf"(.*\.)?({names})(\..*)?$" for names in ("|".join(_TOWER_NAMES), _SHARED_BLOCK))
"""Each matches all modules of a part that loaders rename, or repeat under names that no file has."""
_TOWER = _parts(*_TOWER_NAMES)
_UNNAMED_TOWERS = {"cosmos3_omni": ("blocks.", "deepstack_merger_list.")}

# Matched against a module's name. The first match decides.
_ROLES = (
    (Role.DRAFT, _parts(r"mtp\w*", "eagle_module", "medusa_heads?", r"nextn\w*", "eh_proj", "shared_head")),
    (Role.TOWER, _TOWER),
    (Role.SHARED, _parts(_SHARED_BLOCK)),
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
    # transformers keeps the first three in float32, and Mamba's code may read the last one's weight directly.
    (
        Role.DELICATE,
        _last_part(r"DenseReluDense\.wo", r"indexer\.weights_proj", r"compressor\.w(?:kv|gate)", "dt_proj"),
    ),
    (Role.OTHER, _last_part(r"\w*norm\w*", r"ln(?:_?\w)?", r"\w*conv\w*")),
)
_FUSED_EXPERTS = re.compile(r"(?:^|\.)(?:experts|moe|block_sparse_moe)\.|\.mlp[12]_weight$")
_ONE_EXPERT = re.compile(r"(?:^|\.)experts\.\d+\.")
# Megatron keeps all layers in one tensor, along its first axis.
_STACKED = re.compile(r"(?:^|\.)layers\.[^\d].*\.weight$")
_INNER_NUMBER = re.compile(r"\.\d+\b")
_NUMBERED = re.compile(r"(?:^|\.)\d+\.")
_LAYER_NUMBER = re.compile(r"(?:^|\.)layers\.(\d+)\.")

_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "gpt-sw3"}
_CONV1D = _last_part("c_attn", "q_attn", "c_fc", "c_proj")

# Linear modules that share the embedding's weight, and so are in the model without being in its files.
_TIED_HEADS = {
    "proj_out": "whisper",
    "embed_out": "gpt_neox gpt_neox_japanese",
    "output_projection": "biogpt trocr",
    "cls.predictions.decoder": "bert big_bird deberta-v2 ernie megatron-bert roc_bert roformer",
    "text_decoder.cls.predictions.decoder": "blip",
    "lm_head.decoder": "bert-generation camembert data2vec-text roberta roberta-prelayernorm xlm-roberta "
    "xlm-roberta-xl xmod",
    "lm_head.out_proj": "t5gemma t5gemma2",
    "predictions.decoder": "albert",
    "decoder": "modernbert modernbert-decoder",
    "generator_lm_head": "electra",
    "pred_layer.proj": "xlm",
    "lm_loss": "xlnet",
    "vocab_projector": "distilbert",
}
# Dense linear modules that transformers renames on loading, by model type.
_LOADED_AS = {
    "phimoe": {".block_sparse_moe.gate": ".mlp.router"},
    "deepseek_v4": {
        ".attn.compressor.wkv": ".self_attn.compressor.kv_proj",
        ".attn.compressor.wgate": ".self_attn.compressor.gate_proj",
        ".attn.indexer.compressor.wkv": ".self_attn.compressor.indexer.kv_proj",
        ".attn.indexer.compressor.wgate": ".self_attn.compressor.indexer.gate_proj",
        ".attn.indexer.weights_proj": ".self_attn.compressor.indexer.scorer.weights_proj",
    },
    "mistral_large4": {".attention.indexer.weights_proj": ".self_attn.indexer.weights_proj"},
}

PACKING_BREAKS = ("falcon", "gpt_bigcode", "mamba", "mamba2", "mt5", "t5")
"""Model types whose code in transformers touches a layer's `weight` while loading, and fails if that is packed."""

# Siblings that serving engines join into one matrix: those that must be present, and those that may be.
# A longer set comes before any that it overlaps. These are the sets that llmcompressor uses.
_JOINED = (
    (("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"), ("g_proj",)),
    (("q_proj", "k_proj", "v_proj", "b_proj", "forget_gate.f_a_proj"), ("g_proj",)),
    (("q_proj", "k_proj"), ("v_proj",)),
    (("q_a_proj", "kv_a_proj_with_mqa"), ("g_proj",)),
    (("gate_proj", "up_proj"), ()),
    (("w1", "w3"), ()),
    (("wq_a", "wkv_a_with_mqa"), ()),
    (("q_a_proj", "kv_proj"), ()),
    (("wq_a", "wkv"), ()),
    (("kv_proj", "gate_proj"), ()),
    (("wkv", "wgate"), ()),
    (("wk", "weights_proj"), ()),
)


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def tied_heads(component: Component) -> tuple[str, ...]:
    model_type = component.setting("model_type")
    return ("lm_head", *(head for head, model_types in _TIED_HEADS.items() if model_type in model_types.split()))


def loaded_names(component: Component, modules: Iterable[str]) -> list[str]:
    """The other names that transformers gives to some of these modules."""
    endings = _LOADED_AS.get(str(component.setting("model_type")), {}).items()
    return [module.removesuffix(old) + new for module in modules for old, new in endings if module.endswith(old)]


def is_expert(name: str) -> bool:
    """Whether a weight or module belongs to one numbered expert."""
    return bool(_ONE_EXPERT.search(name))


def experts_module(name: str) -> str | None:
    """The module that holds all of a layer's routed experts, if the name lies beneath one."""
    parent, found, _ = f".{name}".rpartition(".experts.")
    return f"{parent}.experts"[1:] if found else None


def is_gpt_oss(component: Component) -> bool:
    """Without a model type: no other model has biases on fused experts under these names."""
    if model_type := component.setting("model_type"):
        return bool(model_type == "gpt_oss")
    return any(name.endswith(("experts.gate_up_proj_bias", "mlp.mlp1_bias")) for name in component.tensors)


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """Partitions the names of weights into those that a serving engine joins."""
    free = dict.fromkeys(names)
    groups = []
    for required, optional in _JOINED:
        first = f"{required[0]}.weight"
        for parent in [name.removesuffix(first) for name in free if name.endswith(first)]:
            if parent[-1:] in ("", ".") and all(f"{parent}{leaf}.weight" in free for leaf in required):
                groups.append([name for leaf in required + optional if (name := f"{parent}{leaf}.weight") in free])
                for name in groups[-1]:
                    del free[name]
    return [*groups, *([name] for name in free)]


class Architecture:
    """Tells the role of each tensor of one component."""

    def __init__(self, component: Component) -> None:
        tensors, model_type = component.tensors, component.setting("model_type")
        self._layered = component.config is not None and any(_NUMBERED.search(name) for name in tensors)
        self._vocabulary = component.setting("vocab_size")
        layers, extra = component.setting("num_hidden_layers"), component.setting("num_nextn_predict_layers")
        self._first_draft_layer = layers if extra and isinstance(layers, int) else None
        # A model that is nothing but a tower, such as ViT, is quantized as any other.
        self._has_body = (
            any(_NUMBERED.search(name) and not _TOWER.search(name) for name in tensors) or not self._layered
        )
        self._tower_roots = _UNNAMED_TOWERS.get(str(model_type), ())
        self._roles: dict[tuple[str, int, bool], Role] = {}
        self._conv1d = str(model_type) in _CONV1D_MODELS if model_type else _has_conv1d(tensors.items())

    def role(self, name: str, node: Node) -> Role:
        return self.role_by_shape(name, node.shape) if node.dtype in DENSE_FLOATS else Role.OTHER

    def role_by_shape(self, name: str, shape: tuple[int, ...]) -> Role:
        if len(shape) not in (2, 3):
            return Role.OTHER
        # Layers and experts differ only in their numbers, so few names need the patterns.
        key = _INNER_NUMBER.sub(".0", name), len(shape), shape[0] == self._vocabulary
        role = self._roles.get(key) or self._roles.setdefault(key, self._classify(*key))
        layer = self._first_draft_layer and role is not Role.OTHER and _LAYER_NUMBER.search(name)
        return Role.DRAFT if layer and int(layer[1]) >= (self._first_draft_layer or 0) else role

    def _classify(self, name: str, rank: int, spans_vocabulary: bool) -> Role:
        module, numbered = module_of(name), _NUMBERED.search(name)
        named = (role for role, pattern in _ROLES if pattern.search(module))
        by_name = next((role for role in named if self._has_body or role is not Role.TOWER), None)
        if _STACKED.search(name) and not numbered:
            return Role.STACKED if rank == 3 and not by_name else Role.OTHER
        if rank == 3:
            fused = _FUSED_EXPERTS.search(name) and not name.endswith("bias")
            return (by_name or Role.FUSED_EXPERTS) if fused else Role.OTHER
        if module == name and "." in name:
            return Role.OTHER
        if name.startswith(self._tower_roots):
            return Role.TOWER
        if by_name:
            return by_name
        if not numbered and (spans_vocabulary or self._layered):
            return Role.EMBEDDING if spans_vocabulary else Role.OUTSIDE
        return Role.CONV1D if self._conv1d and _CONV1D.search(module) else Role.LINEAR


def draft_matrices(component: Component) -> list[str]:
    """Those of built-in multi-token layers, or of a head that lies among the model's tensors."""
    role = Architecture(component).role_by_shape
    return [name for name, node in component.tensors.items() if role(name, node.shape) is Role.DRAFT]


def _has_conv1d(tensors: Iterable[tuple[str, Node]]) -> bool:
    """Without a config: GPT-2's fused query, key and value are three times as wide as they are tall."""
    return any(
        name.endswith("c_attn.weight") and len(node.shape) == 2 and node.shape[1] == 3 * node.shape[0]
        for name, node in tensors
    )

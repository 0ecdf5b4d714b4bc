"""An EAGLE-3 head: its tensors, its config, and how a new one is sized and filled.

EAGLE-3: https://arxiv.org/abs/2503.01840
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lazyckpt.architectures.drafts import (
    EAGLE3,
    HEAD_CLASS,
    HEAD_EMBEDDING,
    HEAD_OUTPUT,
    LAYER_MODEL_TYPE,
    ROPE_SCALINGS,
    eagle3_shapes,
)
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.hazards import Hazard
from lazyckpt.model import Config
from lazyckpt.steps.draft.base_model import BaseModel
from lazyckpt.steps.draft.nodes import initial_value, pick_rows
from lazyckpt.steps.draft.options import DraftOptions
from lazyckpt.steps.draft.vocabulary import choose_tokens, token_maps

AUX_KEY = "eagle_aux_hidden_state_layer_ids"

_MOST_LAYERS = 64


@dataclass(frozen=True)
class DraftHead:
    """An EAGLE-3 draft head's tensors and settings, checked against its base model and not yet added to it."""

    tensors: Mapping[str, Node]
    """By the names that they have in a folder of their own."""
    layer: Config
    """The Llama config of its decoder layers."""
    aux_layers: list[int]
    """The base layers whose outputs it reads, counted from 0."""
    borrowed: Mapping[str, str]
    """For each tensor that comes from the base, its name there."""
    own_config: Config | None = None
    """The config of a trained head that a plain Llama config cannot describe."""
    verifier: str | None = None
    """Where speculators can find the base."""
    notes: list[str] = field(default_factory=list)
    hazards: list[Hazard] = field(default_factory=list)

    @property
    def draft_vocab_size(self) -> int:
        return self.tensors[HEAD_OUTPUT].shape[0]


def new_head(base: BaseModel, options: DraftOptions) -> DraftHead:
    """Builds an untrained draft head: random matrices, and the base model's embedding and output head."""
    notes: list[str] = []
    dtype = options.dtype or base.dtype
    vocabulary = base.settings["vocab_size"]
    layer = layer_config(fitted_settings(base, options.settings, notes), dtype)
    aux_layers = check_aux_layers(options.aux_layers or default_aux_layers(base), base)
    choice = vocabulary if options.draft_vocab is None else options.draft_vocab
    ids = choose_tokens(choice, vocabulary)

    shapes = eagle3_shapes(layer, len(aux_layers))
    seed = options.seed or 0
    tensors = {name: initial_value(name, shape, dtype, seed) for name, shape in shapes.items()}
    tensors[HEAD_EMBEDDING] = base.table(base.embedding, dtype)
    tensors[HEAD_OUTPUT] = pick_rows(base.table(base.output_head, dtype), ids)
    tensors |= token_maps(ids, vocabulary)
    borrowed = {HEAD_EMBEDDING: base.embedding, HEAD_OUTPUT: base.output_head}
    return DraftHead(tensors, layer, aux_layers, borrowed, notes=notes)


def fitted_settings(base: BaseModel, overrides: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """The settings of a draft head's layer: the base's, with the user's overrides, adjusted to suit a Llama layer.

    A setting of the base that such a layer cannot take is adjusted, with a line added to `notes`.
    An override that it cannot take is refused.
    """
    settings = {**base.settings, "num_hidden_layers": 1, **overrides}
    for name in ("hidden_size", "vocab_size"):
        if settings[name] != base.settings[name]:
            advice = " To reduce the vocabulary, use draft_vocab." if name == "vocab_size" else ""
            raise RefusedError(
                f"{name}: a head must have its base's, {base.settings[name]}, not {settings[name]}.{advice}"
            )
    if "num_attention_heads" not in settings:
        raise RefusedError(f"{base.component.config_name} gives no attention heads. Pass num_attention_heads.")
    base_heads = base.settings.get("num_attention_heads", settings["num_attention_heads"])
    settings.setdefault("head_dim", settings["hidden_size"] // base_heads)
    _fit_attention(settings, overrides, notes)
    _fit_rope(settings, overrides, notes)
    return settings


def _fit_attention(settings: dict[str, Any], overrides: Mapping[str, Any], notes: list[str]) -> None:
    """Adjusts a draft head's counts of attention and key-value heads until a Llama layer accepts them."""
    hidden = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    if hidden % heads:
        if "num_attention_heads" in overrides:
            raise RefusedError(f"num_attention_heads: a Llama config needs a divisor of {hidden}, found {heads}.")
        fewer = next(count for count in range(min(heads, hidden), 0, -1) if hidden % count == 0)
        notes.append(f"The head has {fewer} attention heads, not {heads}: a Llama config needs a divisor of {hidden}.")
        heads = fewer
        settings["num_attention_heads"] = heads
    key_heads = settings.setdefault("num_key_value_heads", heads)
    if heads % key_heads:
        if "num_key_value_heads" in overrides:
            raise RefusedError(f"num_key_value_heads: expected a divisor of the {heads} heads, found {key_heads}.")
        settings["num_key_value_heads"] = math.gcd(heads, key_heads)
        notes.append(f"The head has {settings['num_key_value_heads']} key-value heads, which divide its {heads} heads.")


def _fit_rope(settings: dict[str, Any], overrides: Mapping[str, Any], notes: list[str]) -> None:
    """Checks that the attention heads' size suits RoPE, and drops a RoPE scaling that a Llama layer lacks."""
    if settings["head_dim"] % 2 or not settings["head_dim"]:
        raise RefusedError(f"RoPE needs an even head size, found {settings['head_dim']}. Pass head_dim.")

    scaling = settings.get("rope_scaling")
    if scaling and not _layer_can_scale(scaling, settings["head_dim"]):
        if "rope_scaling" in overrides:
            kinds = "; ".join(f"{kind} with {', '.join(keys)}" for kind, keys in ROPE_SCALINGS.items() if keys)
            raise RefusedError(f"rope_scaling: a Llama layer cannot use {scaling}. It takes: {kinds}.")
        notes.append(f"The head has plain RoPE: its Llama layer cannot use the base's {scaling['rope_type']} scaling.")
        settings["rope_scaling"] = None


def _layer_can_scale(scaling: Config, head_dim: int) -> bool:
    kind = scaling.get("rope_type", scaling.get("type"))
    if str(kind) not in ROPE_SCALINGS or not all(key in scaling for key in ROPE_SCALINGS[kind]):
        return False
    if kind != "longrope":
        return True
    # LongRoPE has a factor for each pair of a head's dimensions.
    factors = scaling.get("short_factor")
    return isinstance(factors, list) and 2 * len(factors) == head_dim


def layer_config(settings: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """The Llama config of a draft head's decoder layers. What `settings` omits takes Llama's default.

    Every value is spelled out, since loaders disagree on defaults.
    """
    hidden = settings["hidden_size"]
    heads = settings["num_attention_heads"]
    count = settings.get("num_hidden_layers", 1)
    if count > _MOST_LAYERS:
        raise RefusedError(f"num_hidden_layers: expected a draft head of at most {_MOST_LAYERS} layers, found {count}.")
    return {
        "model_type": LAYER_MODEL_TYPE,
        "hidden_size": hidden,
        "intermediate_size": settings["intermediate_size"],
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("num_key_value_heads", heads),
        "head_dim": settings.get("head_dim", hidden // heads),
        "vocab_size": settings["vocab_size"],
        "max_position_embeddings": settings.get("max_position_embeddings", 2048),
        "rope_theta": settings.get("rope_theta", 10000.0),
        "rope_scaling": settings.get("rope_scaling"),
        "rms_norm_eps": settings.get("rms_norm_eps", 1e-6),
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "tie_word_embeddings": False,
        "torch_dtype": dtype.name,
    }


def default_aux_layers(base: BaseModel) -> list[int]:
    """The base's layers whose outputs a draft head reads by default: an early, a middle and a late one."""
    count: int = base.settings["num_hidden_layers"]
    if count >= 7:
        return [1, count // 2 - 1, count - 4]
    if count >= 4:
        return [0, count // 2 - 1, count - 2]
    return list(range(count))


def check_aux_layers(layers: list[int], base: BaseModel) -> list[int]:
    """Refuses a choice of layers for a draft head to read unless they are the base's, in increasing order."""
    count = base.settings["num_hidden_layers"]
    # Trainers gather the outputs in the order that the layers run, whatever the order of the list.
    if layers[0] < 0 or layers[-1] >= count or any(left >= right for left, right in pairwise(layers)):
        raise RefusedError(f"aux_layers: expected increasing layers of the base, 0 to {count - 1}, found {layers}.")
    return layers


def config_of(head: DraftHead, base: BaseModel) -> Config:
    """A draft head's config, with flat keys for transformers, vLLM and SGLang, and nested ones for speculators.

    The nested part is speculators' `Eagle3SpeculatorConfig`: https://github.com/vllm-project/speculators
    """
    if head.own_config is not None:
        return head.own_config
    classes = base.config.get("architectures")
    if not isinstance(classes, list):
        classes = []
    return {
        "architectures": [HEAD_CLASS],
        **head.layer,
        "draft_vocab_size": head.draft_vocab_size,
        "norm_before_residual": False,
        # At the top, an id counts hidden states, of which the first is the embedding. Nested, it counts layers.
        AUX_KEY: [number + 1 for number in head.aux_layers],
        "eagle_config": {AUX_KEY: head.aux_layers, "use_aux_hidden_state": True},
        "speculators_model_type": EAGLE3,
        "transformer_layer_config": dict(head.layer),
        "speculators_config": {
            "algorithm": EAGLE3,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": head.verifier, "architectures": classes},
        },
    }

"""An EAGLE-3 head: its tensors, its config, and how a new one is sized and filled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from lazyckpt.architectures.drafts import HEAD_CLASS, LAYER_MODEL_TYPE, ROPE_SCALINGS
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Config
from lazyckpt.transforms.draft.base_model import Base
from lazyckpt.transforms.draft.nodes import initial_value, pick_rows
from lazyckpt.transforms.draft.options import Options
from lazyckpt.transforms.draft.vocabulary import choose_tokens, token_maps

NAME = "eagle3"
EMBEDDING, OUTPUT_HEAD = "embed_tokens.weight", "lm_head.weight"
AUX_KEY = "eagle_aux_hidden_state_layer_ids"

_MOST_LAYERS = 64


@dataclass(frozen=True)
class Head:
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
    warnings: list[str] = field(default_factory=list)

    @property
    def draft_vocab_size(self) -> int:
        return self.tensors[OUTPUT_HEAD].shape[0]


def new_head(base: Base, options: Options) -> Head:
    notes: list[str] = []
    dtype, vocabulary = options.dtype or base.dtype, base.settings["vocab_size"]
    layer = layer_config(fitted_settings(base, options.settings, notes), dtype)
    aux_layers = check_aux_layers(options.aux_layers or default_aux_layers(base), base)
    ids = choose_tokens(vocabulary if options.draft_vocab is None else options.draft_vocab, vocabulary)
    tensors = {
        name: initial_value(name, shape, dtype, options.seed or 0)
        for name, shape in own_shapes(layer, len(aux_layers)).items()
    }
    tensors[EMBEDDING] = base.table(base.embedding, dtype)
    tensors[OUTPUT_HEAD] = pick_rows(base.table(base.output_head, dtype), ids)
    borrowed = {EMBEDDING: base.embedding, OUTPUT_HEAD: base.output_head}
    return Head(tensors | token_maps(ids, vocabulary), layer, aux_layers, borrowed, notes=notes)


def fitted_settings(base: Base, overrides: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """The base's settings with the overrides, adjusted where a Llama layer cannot take them."""
    settings = {**base.settings, "num_hidden_layers": 1, **overrides}
    for name in ("hidden_size", "vocab_size"):
        if settings[name] != base.settings[name]:
            advice = " To reduce the vocabulary, use draft_vocab." if name == "vocab_size" else ""
            raise RefusedError(
                f"{name}: a head must have its base's, {base.settings[name]}, not {settings[name]}.{advice}"
            )
    if "num_attention_heads" not in settings:
        raise RefusedError(f"{base.component.config_name} gives no attention heads. Pass num_attention_heads.")

    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    settings.setdefault("head_dim", hidden // base.settings.get("num_attention_heads", heads))
    if hidden % heads:
        if "num_attention_heads" in overrides:
            raise RefusedError(f"num_attention_heads: a Llama config needs a divisor of {hidden}, found {heads}.")
        fewer = next(count for count in range(min(heads, hidden), 0, -1) if hidden % count == 0)
        notes.append(f"The head has {fewer} attention heads, not {heads}: a Llama config needs a divisor of {hidden}.")
        heads = settings["num_attention_heads"] = fewer
    key_heads = settings.setdefault("num_key_value_heads", heads)
    if heads % key_heads:
        if "num_key_value_heads" in overrides:
            raise RefusedError(f"num_key_value_heads: expected a divisor of the {heads} heads, found {key_heads}.")
        settings["num_key_value_heads"] = math.gcd(heads, key_heads)
        notes.append(f"The head has {settings['num_key_value_heads']} key-value heads, which divide its {heads} heads.")
    if settings["head_dim"] % 2 or not settings["head_dim"]:
        raise RefusedError(f"RoPE needs an even head size, found {settings['head_dim']}. Pass head_dim.")

    if (scaling := settings.get("rope_scaling")) and not _layer_can_scale(scaling, settings["head_dim"]):
        if "rope_scaling" in overrides:
            kinds = "; ".join(f"{kind} with {', '.join(keys)}" for kind, keys in ROPE_SCALINGS.items() if keys)
            raise RefusedError(f"rope_scaling: a Llama layer cannot use {scaling}. It takes: {kinds}.")
        notes.append(f"The head has plain RoPE: its Llama layer cannot use the base's {scaling['rope_type']} scaling.")
        settings["rope_scaling"] = None
    return settings


def _layer_can_scale(scaling: Config, head_dim: int) -> bool:
    kind, factors = scaling.get("rope_type", scaling.get("type")), scaling.get("short_factor")
    if str(kind) not in ROPE_SCALINGS or not all(key in scaling for key in ROPE_SCALINGS[kind]):
        return False
    return kind != "longrope" or (isinstance(factors, list) and 2 * len(factors) == head_dim)


def layer_config(settings: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Spells everything out, since loaders disagree on defaults. What `settings` omits takes Llama's."""
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    if (count := settings.get("num_hidden_layers", 1)) > _MOST_LAYERS:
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


def default_aux_layers(base: Base) -> list[int]:
    """An early, a middle and a late layer: the usual three, where the base is deep enough for them to differ."""
    count: int = base.settings["num_hidden_layers"]
    if count >= 7:
        return [1, count // 2 - 1, count - 4]
    return [0, count // 2 - 1, count - 2] if count >= 4 else list(range(count))


def check_aux_layers(layers: list[int], base: Base) -> list[int]:
    count = base.settings["num_hidden_layers"]
    # Trainers gather the outputs in the order that the layers run, whatever the order of the list.
    if layers[0] < 0 or layers[-1] >= count or any(left >= right for left, right in pairwise(layers)):
        raise RefusedError(f"aux_layers: expected increasing layers of the base, 0 to {count - 1}, found {layers}.")
    return layers


def own_shapes(layer: Config, aux_count: int) -> dict[str, Shape]:
    """The tensors that every head has, apart from its embedding, output head and token maps."""
    hidden, width = layer["hidden_size"], layer["intermediate_size"]
    queries, keys = (layer[name] * layer["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    shapes: dict[str, Shape] = {"fc": (hidden, aux_count * hidden), "layers.0.hidden_norm": (hidden,)}
    for number in range(layer["num_hidden_layers"]):
        inputs = hidden if number else 2 * hidden  # The first layer sees the embedding beside the hidden state.
        block = {
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (width, hidden),
            "mlp.up_proj": (width, hidden),
            "mlp.down_proj": (hidden, width),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        }
        shapes |= {f"layers.{number}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in (shapes | {"norm": (hidden,)}).items()}


def config_of(head: Head, base: Base) -> Config:
    """One config for every reader: flat for transformers, vLLM and SGLang, and nested for speculators."""
    if head.own_config is not None:
        return head.own_config
    classes = base.config.get("architectures")
    return {
        "architectures": [HEAD_CLASS],
        **head.layer,
        "draft_vocab_size": head.draft_vocab_size,
        "norm_before_residual": False,
        # At the top, an id counts hidden states, of which the first is the embedding. Nested, it counts layers.
        AUX_KEY: [number + 1 for number in head.aux_layers],
        "eagle_config": {AUX_KEY: head.aux_layers, "use_aux_hidden_state": True},
        "speculators_model_type": NAME,
        "transformer_layer_config": dict(head.layer),
        "speculators_config": {
            "algorithm": NAME,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": head.verifier, "architectures": classes if isinstance(classes, list) else []},
        },
    }

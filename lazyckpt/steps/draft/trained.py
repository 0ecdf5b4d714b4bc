"""Takes a head that ModelOpt, speculators or SpecForge trained, and checks that it fits the base."""

import re
from collections.abc import Mapping
from typing import Any

from lazyckpt.architectures.drafts import (
    HEAD_EMBEDDING,
    HEAD_FUSION,
    HEAD_OUTPUT,
    LAYER_MODEL_TYPE,
    eagle3_shapes,
    is_projection_bias,
    standard_name,
)
from lazyckpt.architectures.sizes import is_size, read_sizes
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Config
from lazyckpt.steps.draft import eagle3
from lazyckpt.steps.draft.base_model import BaseModel
from lazyckpt.steps.draft.eagle3 import AUX_KEY, DraftHead
from lazyckpt.steps.draft.nodes import pick_rows
from lazyckpt.steps.draft.options import DraftOptions, whole_numbers
from lazyckpt.steps.draft.vocabulary import is_increasing, read_tokens, token_maps

_MAPS = ("d2t", "t2d")
_TRAINING_ONLY = re.compile(r"verifier_(lm_head|norm)\.weight|.*rotary_emb\.inv_freq")
# Switches that change what a head computes, and that not every loader knows.
_VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "use_mtp_layernorm")
# Factors that do the same, unless they are 1.
_FACTORS = ("partial_rotary_factor", "logit_scale")
# Settings of its layers that a head keeps when its config is rewritten.
_KEPT = ("hidden_act", "attention_bias", "mlp_bias", "bos_token_id", "eos_token_id", "pad_token_id")
_ANOTHER_MODEL = "Was it trained for another model?"


def trained_head(component: Component, base: BaseModel, options: DraftOptions) -> DraftHead:
    """Reads a trained draft head and checks it against the base model, which fills in a missing embedding or head."""
    for name in ("seed", "draft_vocab"):
        if getattr(options, name) is not None:
            raise RefusedError(f"{name} shapes a new head, so it cannot be used with one that exists. Leave it out.")
    notes: list[str] = []
    hazards: list[Hazard] = []
    config = component.config or {}
    vocabulary = base.settings["vocab_size"]
    section = config.get("transformer_layer_config", config)
    if not isinstance(section, dict):
        raise RefusedError(f"The head's config: expected transformer_layer_config to be an object, found {section!r}.")
    tensors, dtype = _dense_tensors(component, options.dtype)

    if config:
        settings = _stated_settings(section, base, options)
    else:
        settings = eagle3.fitted_settings(base, options.settings, notes)
        cause = "The trained head has no config, so it would be taken to have its base's RoPE and attention heads."
        hazards.append(Hazard(Risk.DRAFT_MISMATCH, cause, "If a config lies beside its file, name the folder instead."))
    layer = eagle3.layer_config(settings, dtype)
    layer |= {key: section[key] for key in _KEPT if key in section}
    aux_layers = _aux_layers(config, base, options, notes)
    count = _draft_vocab_size(config, tensors, vocabulary)
    shapes = eagle3_shapes(layer, len(aux_layers))
    tables = {HEAD_EMBEDDING: (vocabulary, layer["hidden_size"]), HEAD_OUTPUT: (count, layer["hidden_size"])}
    _check_shapes(tensors, shapes | {name: shape for name, shape in tables.items() if name in tensors})

    ids = read_tokens(tensors, count, vocabulary)
    if not is_increasing(ids):
        if HEAD_OUTPUT not in tensors:
            raise RefusedError(f"The head has a d2t of its own order, but no {HEAD_OUTPUT} to go with it.")
        cause = "The head's d2t is not in increasing order. Servers accept that, but speculators misreads it."
        hazards.append(Hazard(Risk.MISREAD, cause))
    borrowed = _borrow_tables(tensors, base, ids, dtype)
    tensors = {name: node for name, node in tensors.items() if name not in _MAPS}
    tensors |= token_maps(ids, vocabulary)

    extras = [name for name in tensors if name not in (*shapes, *tables, *_MAPS)]
    own_config = None
    if special := _special_feature(config, section, extras, aux_layers):
        if not config or options.settings:
            raise RefusedError(f"The head has {special}, so it can be attached only with its own config, unchanged.")
        own_config = _carried_config(component, aux_layers, options)
        notes.append(f"The head has {special}, so it keeps its own config, and loads wherever it did before.")
    verifier = _part(_part(config, "speculators_config"), "verifier").get("name_or_path")
    return DraftHead(tensors, layer, aux_layers, borrowed, own_config, verifier, notes, hazards)


def _borrow_tables(tensors: dict[str, Node], base: BaseModel, ids: HostArray, dtype: DType) -> dict[str, str]:
    """Gives a draft head the base model's embedding and output head if it lacks them. Returns their names."""
    borrowed = {}
    if HEAD_EMBEDDING not in tensors:
        borrowed[HEAD_EMBEDDING] = base.embedding
        tensors[HEAD_EMBEDDING] = base.table(base.embedding, dtype)
    if HEAD_OUTPUT not in tensors:
        borrowed[HEAD_OUTPUT] = base.output_head
        tensors[HEAD_OUTPUT] = pick_rows(base.table(base.output_head, dtype), ids)
    return borrowed


def _dense_tensors(component: Component, wanted: DType | None) -> tuple[dict[str, Node], DType]:
    """A trained draft head's tensors for inference, dequantized and under standard names, and their dtype."""
    main_dtype = None if component.quantized else component.main_dtype(least_rank=0)
    dtype = wanted or main_dtype or component.own_dtype()
    named = {name: weight.decode(dtype) for name, weight in component.quantized.items()}
    for name, weight in component.dense.items():
        if _TRAINING_ONLY.fullmatch(name):
            continue
        if wanted and weight.dtype in DENSE_FLOATS:
            named[name] = weight.decode(wanted)
        else:
            named[name] = weight.node
    tensors = {standard_name(name): node for name, node in named.items()}
    if len(tensors) < len(named):
        raise RefusedError("The head has both midlayer.* and layers.0.*, two names for one layer. Drop the stale one.")
    return tensors, dtype


def _stated_settings(section: Config, base: BaseModel, options: DraftOptions) -> dict[str, Any]:
    """The layer sizes that a trained draft head's config states, with the user's overrides.

    What it omits will take Llama's default, as it did in training, and not the base's value.
    """
    shared = {name: base.settings[name] for name in ("hidden_size", "vocab_size")}
    settings = {**shared, **read_sizes(section), **options.settings}
    for name, value in shared.items():
        if settings[name] != value:
            raise RefusedError(f"The head has {name} {settings[name]}, and the base {value}. {_ANOTHER_MODEL}")
    if missing := [name for name in ("intermediate_size", "num_attention_heads") if name not in settings]:
        raise RefusedError(f"The head's config gives no {some(missing)}. Pass that as an option.")
    return settings


def _aux_layers(config: Config, base: BaseModel, options: DraftOptions, notes: list[str]) -> list[int]:
    """The base model's layers whose hidden states a trained draft head reads. Layer -1 is the embedding."""
    if options.aux_layers:
        return eagle3.check_aux_layers(options.aux_layers, base)
    # At the top, an id counts hidden states, of which the first is the embedding.
    at_top = [number - 1 for number in _stated_ids(config)]
    nested = _stated_ids(_part(config, "eagle_config"))
    if at_top and nested and at_top != nested:
        raise RefusedError(
            f"The head's config names the outputs of layers {at_top} at its top, and of {nested} in "
            "eagle_config. Say which it was trained on, with aux_layers."
        )
    count = base.settings["num_hidden_layers"]
    layers = at_top or nested
    if not layers:
        # As in ModelOpt's `default_eagle_aux_layer_ids`: https://github.com/NVIDIA/Model-Optimizer
        layers = sorted({1, max(0, count // 2 - 1), max(0, count - 4)})
        notes.append(f"The head's config names no auxiliary layers, so it gets the trainers' default, {layers}.")
    if not all(-1 <= number < count for number in layers):
        raise RefusedError(f"The head reads layers {layers}, but the base has only {count}. {_ANOTHER_MODEL}")
    return layers


def _stated_ids(section: Config) -> list[int]:
    if not section.get(AUX_KEY):
        return []
    return whole_numbers(section[AUX_KEY], f"The head's {AUX_KEY}")


def _part(config: Config, key: str) -> Config:
    """The object under a key of a config, or an empty one if something else is there."""
    nested = config.get(key)
    return nested if isinstance(nested, dict) else {}


def _draft_vocab_size(config: Config, tensors: Mapping[str, Node], vocabulary: int) -> int:
    """The size of a draft head's vocabulary: from its config, or its tensors, or else the base model's."""
    per_token = [tensors[name] for name in (HEAD_OUTPUT, "d2t") if name in tensors]
    lengths = (node.shape[0] for node in per_token if node.shape)
    count = config.get("draft_vocab_size") or next(lengths, vocabulary)
    if not is_size(count) or count > vocabulary:
        raise RefusedError(f"The head has {count!r} draft tokens, and the base {vocabulary}. {_ANOTHER_MODEL}")
    return int(count)


def _check_shapes(tensors: Mapping[str, Node], expected: Mapping[str, Shape]) -> None:
    if missing := [name for name in expected if name not in tensors]:
        raise RefusedError(f"The head lacks {some(missing)}. Expected an EAGLE-3 head with Llama layers.")
    for name, shape in expected.items():
        node = tensors[name]
        if node.shape != shape or node.dtype not in DENSE_FLOATS:
            cause = "one hidden state for each of its aux_layers" if name == HEAD_FUSION else "its config and this base"
            raise RefusedError(
                f"The head's {name} is {node.dtype}{list(node.shape)}; expected floats of shape {list(shape)}, "
                f"going by {cause}. {_ANOTHER_MODEL}"
            )


def _special_feature(config: Config, section: Config, extras: list[str], aux_layers: list[int]) -> str | None:
    """Names a feature of a trained draft head that a plain Llama config cannot express, or gives None."""
    for name in _VARIANTS:
        if config.get(name) or _part(config, "eagle_config").get(name):
            return f"{name} set"
    if section is not config and "norm_before_residual" not in config:  # Loaders differ on what that means.
        return "norm_before_residual left open"
    if section.get("model_type", LAYER_MODEL_TYPE) != LAYER_MODEL_TYPE:
        return f"{section['model_type']} layers"
    if "sliding_attention" in str(section.get("layer_types")) or section.get("use_sliding_window"):
        return "a sliding window"
    parts = section, _part(section, "rope_scaling"), _part(section, "rope_parameters")
    if any(part.get("mrope_section") for part in parts):
        return "RoPE along several axes"
    for name in _FACTORS:
        if any(part.get(name) not in (None, 1) for part in parts):
            return f"{name} set"
    if aux_layers[0] < 0 or aux_layers != sorted(set(aux_layers)):
        return "an unusual choice of auxiliary layers"
    biased = section.get("attention_bias") or section.get("mlp_bias")
    if unknown := [name for name in extras if not (biased and is_projection_bias(name))]:
        return f"more tensors ({some(unknown)})"
    return None


def _carried_config(component: Component, aux_layers: list[int], options: DraftOptions) -> Config:
    """A trained draft head's own config, updated where dequantizing or an option has made it untrue."""
    component = component.with_quantization_config({})
    if options.dtype:
        component = component.with_declared_dtype(options.dtype)
    # The code that `auto_map` names does not come along.
    config = {key: value for key, value in (component.config or {}).items() if key != "auto_map"}
    if options.aux_layers:
        config[AUX_KEY] = [number + 1 for number in aux_layers]
        config["eagle_config"] = {**_part(config, "eagle_config"), AUX_KEY: aux_layers}
    speculation = _part(config, "speculators_config")
    if options.verifier and speculation:
        verifier = {**_part(speculation, "verifier"), "name_or_path": options.verifier}
        config["speculators_config"] = {**speculation, "verifier": verifier}
    return config

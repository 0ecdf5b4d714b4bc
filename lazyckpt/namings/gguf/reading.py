"""Finds the transformers config that a GGUF stands for, and refuses a file with a key that no config explains."""

from collections.abc import Collection

import numpy as np

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import is_same
from lazyckpt.errors import RefusedError, some
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.keys import MOST_LAYERS, by_layer
from lazyckpt.namings.gguf.multi_token import COUNT_KEY
from lazyckpt.namings.gguf.record import GgufArchitecture
from lazyckpt.namings.gguf.rules import GGUF_HEAD
from lazyckpt.namings.gguf.settings import matches, rebuilt_config, with_implied_keys
from lazyckpt.namings.gguf.table import RECORDS
from lazyckpt.namings.gguf.tensors import layer_of

SOURCE_TYPE = "general.source.model_type"
"""The key for the model type that a file was made from, where that is not the usual one of its architecture."""

# Keys of other writers that change nothing in what the weights compute, unless the record writes them too.
_WITHOUT_EFFECT = ("pooling_type", "rope.scaling.original_context_length", "feed_forward_length", COUNT_KEY)
_EPSILONS = ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
_GROUPS = ("expert_group_count", "expert_group_used_count")
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "rope.scaling.type": "none",
    "rope.scaling.factor": 1.0,
    "rope.scaling.finetuned": True,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
}


def records_named(architecture: object) -> list[tuple[str, GgufArchitecture]]:
    """Each model type that llama.cpp runs under this `general.architecture`, with its record, the usual one first."""
    return [(kind, record) for kind in RECORDS for record in RECORDS[kind].variants() if record.name == architecture]


def vector_names(architecture: object, names: Collection[str]) -> list[str]:
    """Those of a GGUF's tensor names that stand for settings, and not for weights."""
    own = {pattern for _, record in records_named(architecture) for pattern in record.vector_names}
    return [name for name in names if name in rope.VECTOR_NAMES or (own and matches(name, own))]


def config_from_gguf(
    architecture: object,
    stated: Config,
    names: Collection[str],
    vectors: rope.Vectors,
    source_type: object = None,
    *,
    must_run: bool = True,
) -> Config:
    """Rebuilds a transformers config from a GGUF's metadata keys, tensor names and RoPE vectors.

    Several model types may share one architecture. It takes the first that explains the keys and has these tensors,
    and tries `source_type` before the others. `must_run` is that of `Blueprint`.
    """
    named = records_named(architecture)
    if not named:
        known = ", ".join(sorted({record.name for usual in RECORDS.values() for record in usual.variants()}))
        raise RefusedError(f"lazyckpt does not know the GGUF architecture {architecture!r:.60}. It knows: {known}.")
    keys = Settings.of(stated, "the GGUF's keys")
    drafts = keys.count(COUNT_KEY, least=0) if COUNT_KEY in keys else 0
    layer_count = keys["block_count"] = keys.count("block_count", least=drafts + 1, most=MOST_LAYERS) - drafts
    keys = with_implied_keys(keys)
    weights = {name for name in names if layer_of(name) < layer_count and name not in vectors}

    explained: list[Config] = []
    errors: list[tuple[int, RefusedError]] = []
    for model_type, record in sorted(named, key=lambda pair: pair[0] != source_type):
        strangers = len(weights) + 1
        try:
            config = rebuilt_config(model_type, record, keys, names, vectors)
            blueprint = Blueprint(config, must_run=must_run)
            strangers = len((weights ^ blueprint.tensor_names) - {GGUF_HEAD, *blueprint.unused.values()})
            _refuse_unexplained(architecture, keys, vectors, blueprint)
        except RefusedError as error:
            errors.append((strangers, error))
            continue
        if not strangers:
            return config
        explained.append(config)
    if explained:  # The reader then says which tensors are wrong.
        return explained[0]
    raise min(errors, key=lambda pair: pair[0])[1]


def with_multi_token_layers(config: Config, stated: Config, names: Collection[str]) -> tuple[Config, Blueprint]:
    """Adds a GGUF's multi-token layers to its main model's config, and gives the places of all weights.

    It adds none unless the file's keys and tensor names are those of whole layers of the model type.
    """
    main = Blueprint(config, must_run=False)
    layout = main.multi_token
    if layout is None or not (count := min(stated.get(COUNT_KEY, 0), layout.most)):
        return config, main
    try:
        extended = layout.config_with(count, config, main.record, stated, names)
        whole = Blueprint(extended, count)
        blocks = Settings.of({**stated, "block_count": main.layer_count + count}, "the GGUF's keys")
        agrees = all(is_same(whole.keys[key], by_layer(blocks, key)) for key in layout.listed_keys if key in stated)
    except RefusedError:
        return config, main
    needed = (place for place in whole.places.values() if whole.is_multi_token(place) and not whole.is_optional(place))
    is_whole = all(name in names for place in needed for name in place.tensors)
    own = (name for name in names if main.layer_count <= layer_of(name) < main.layer_count + count)
    return (extended, whole) if agrees and is_whole and whole.tensor_names.issuperset(own) else (config, main)


def _refuse_unexplained(architecture: object, keys: Settings, vectors: rope.Vectors, blueprint: Blueprint) -> None:
    """Refuses a GGUF with metadata that the rebuilt config does not reproduce, as it may change the model."""
    expected = _NEUTRAL_VALUES | with_implied_keys(blueprint.keys)
    expected.setdefault(rope.ROTATED, expected["attention.key_length"])
    kinds = blueprint.settings.get("layer_types") or ()
    expected.setdefault("attention.recurrent_layers", [kind == "linear_attention" for kind in kinds])
    expected.setdefault("attention.sliding_window_pattern", [kind == "sliding_attention" for kind in kinds])
    unexplained = sorted(vectors.keys() - blueprint.vectors.keys())
    for name, vector in blueprint.record.vectors(blueprint.settings).items():
        found = vectors.get(name)
        if found is None or found.shape != vector.shape or not np.allclose(found, vector, rtol=1e-5, atol=0):
            unexplained.append(name)
    if blueprint.record.name != architecture:
        unexplained.append(f"architecture {architecture}")
    for name, value in keys.items():
        is_foreign = name not in expected and (name in _EPSILONS or (name in _GROUPS and value in (0, 1)))
        if is_foreign or name in _WITHOUT_EFFECT or matches(name, blueprint.record.unread):
            continue
        is_by_layer = isinstance(value, list) and name != rope.SECTIONS and len(value) > blueprint.layer_count
        if name not in expected or not is_same(
            expected[name], value[: blueprint.layer_count] if is_by_layer else value
        ):
            unexplained.append(f"{name} = {value!r:.40}")
    if unexplained:
        raise RefusedError(f"A {blueprint.model_type} config cannot express this GGUF's {some(unexplained)}.")

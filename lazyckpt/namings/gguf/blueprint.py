"""What one config comes to in GGUF: its keys, and the place of each weight."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from lazyckpt.architectures.configs import Config, sections
from lazyckpt.architectures.experts import EXPERT_COUNTS
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.record import Key, is_alike
from lazyckpt.namings.gguf.rules import size_of
from lazyckpt.namings.gguf.table import LANGUAGE_MODELS, RECORDS, is_70b, model_type_of
from lazyckpt.namings.naming import EXPERT, WeightRule

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"

# llama.cpp's own limits.
MOST_LAYERS = 512
_MOST_EXPERTS = 1024
_WIDEST_HEAD = 65536

_COMMON_KEYS = (
    Key("block_count", "num_hidden_layers"),
    Key("context_length", "max_position_embeddings"),
    Key("embedding_length", "hidden_size"),
    Key("attention.head_count", "num_attention_heads"),
    Key("attention.layer_norm_rms_epsilon", "rms_norm_eps", float),
    Key("vocab_size", "vocab_size"),
)
_WRAPPER = re.compile(r"^(?:model\.language_model\.|language_model\.model\.)|^language_model\.(?=lm_head)")
_KEPT_AS_FLOAT32 = ("ffn_gate_inp.weight", "ssm_conv1d.weight")
_DRAFT_LAYERS = "nextn_predict_layers"
_BY_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
"""Keys that may list one number for each layer."""
# Keys of other writers that change nothing in what the weights compute: with any value, or with this one.
_WITHOUT_EFFECT = ("pooling_type", "rope.scaling.original_context_length", "feed_forward_length", _DRAFT_LAYERS)
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "rope.scaling.type": "none",
    "rope.scaling.finetuned": True,
    "rope.scaling.yarn_beta_fast": 32.0,
    "rope.scaling.yarn_beta_slow": 1.0,
}


class Place(NamedTuple):
    """Where one weight goes."""

    shape: Shape
    tensors: tuple[str, ...]
    arrangement: Arrangement
    expert: int | None = None
    """Its position in the tensor, if that is a stack of single experts."""

    @property
    def is_matrix(self) -> bool:
        """Whether llama.cpp can take it in any type. The others must be float32."""
        name = self.tensors[0]
        return math.prod(self.shape[:-1]) > 1 and name.endswith(".weight") and not name.endswith(_KEPT_AS_FLOAT32)


class Blueprint:
    """Refuses a config that llama.cpp cannot follow."""

    def __init__(self, config: Config | None) -> None:
        self.model_type = _model_type(config)
        self.record = RECORDS[self.model_type]
        self.settings = settings = _settings(config, self.record.defaults)
        self.layer_count = settings.count("num_hidden_layers", most=MOST_LAYERS)
        self.expert_count = 0
        if any(key.gguf == "expert_count" for key in self.record.keys):
            self.expert_count = settings.count("experts", most=_MOST_EXPERTS)
        self._refuse_unfixed()
        self.keys = self._plain_keys()
        """Without the architecture's name before them."""
        width = Settings(self.keys).count("rope.dimension_count", most=_WIDEST_HEAD)
        rope_keys, self.vectors = rope.to_gguf(settings, self.record, width)
        self.keys |= rope_keys

    @property
    def is_70b(self) -> bool:
        return is_70b(self.record, self.settings)

    @property
    def ignored_window(self) -> int | None:
        """The sliding window that llama.cpp will not apply."""
        if not self.record.ignores_window or self.settings.get("sliding_window") is None:
            return None
        window = self.settings.count("sliding_window")
        return window if window < self.keys["context_length"] else None

    @cached_property
    def places(self) -> Mapping[str, Place]:
        """By the weight's name in a model of text alone. The head is among them even if it is tied."""
        settings = self.settings
        hidden = settings.count("hidden_size")
        table = (settings.count("vocab_size"), hidden)
        places = {
            EMBEDDING: Place(table, (GGUF_EMBEDDING,), Arrangement()),
            "model.norm.weight": Place((hidden,), ("output_norm.weight",), self.record.final_norm),
            HEAD: Place(table, (GGUF_HEAD,), Arrangement()),
        }
        for layer in range(self.layer_count):
            for rule in self.record.rules:
                if rule.when(settings, layer):
                    places.update(self._places_of(rule, layer))
        return places

    def layer_parameters(self, layer: int) -> list[str]:
        """The names that `places` has for a layer, but for those of single experts."""
        rules = (rule for rule in self.record.rules if EXPERT not in rule.name and rule.when(self.settings, layer))
        return [f"model.layers.{layer}.{rule.name}" for rule in rules]

    def plain_name(self, name: str) -> str:
        """A weight's name as `places` has it."""
        name = _WRAPPER.sub(lambda match: "" if match[0] == "language_model." else "model.", name)
        if name.startswith(("embed_tokens.", "layers.", "norm.")):  # An embedding model is saved without its head.
            name = f"model.{name}"
        for alias, usual in self.record.aliases.items():
            name = name.replace(alias, usual)
        return name

    def _places_of(self, rule: WeightRule, layer: int) -> Iterator[tuple[str, Place]]:
        shape = tuple(size_of(axis, self.settings) for axis in rule.shape.split())
        tensors = tuple(f"blk.{layer}.{name}" for name in rule.stored.split())
        arrangement = rule.arrangement(self.settings)
        name = f"model.layers.{layer}.{rule.name}"
        if EXPERT not in name:
            yield name, Place(shape, tensors, arrangement)
            return
        for expert in range(self.expert_count):
            yield name.format(expert=expert), Place(shape, tensors, arrangement, expert)

    def _refuse_unfixed(self) -> None:
        settings = self.settings
        stated = {**settings, "partial_rotary_factor": rope.rope_of(settings)["partial_rotary_factor"]}
        for name, value in _fixed(self.record.fixed, settings).items():
            if stated.get(name) is not None and not is_alike(value, stated[name]):
                key, needed, found = _first_difference(name, value, stated[name])
                raise RefusedError(
                    f"llama.cpp runs {self.model_type} only with {key} = {needed!r:.80}, and this model has "
                    f"{found!r:.80}. It would load, and compute something else."
                )

    def _plain_keys(self) -> dict[str, Any]:
        settings = self.settings
        keys = {"attention.value_length": settings["head_dim"], "rope.dimension_count": rope.rotated_width(settings)}
        for key in (*_COMMON_KEYS, *self.record.keys):
            if not (key.is_nullable and settings.get(key.setting) is None):
                keys[key.gguf] = settings.checked(key.setting, key.kind)
        keys |= {name: derive(settings) for name, derive in self.record.derived.items()}
        for name, value in keys.items():
            if type(value) is int:
                Settings(keys).count(name, least=0)
        return keys


def _first_difference(name: str, needed: Any, found: Any) -> tuple[str, Any, Any]:
    """Narrows a setting that is a list to its first entry that differs, since a message cannot show all of it."""
    pairs = zip(needed, found, strict=False) if isinstance(needed, list) and isinstance(found, list) else ()
    entries = ((f"{name}[{index}]", ours, theirs) for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
    return next(entries, (name, needed, found))


def _model_type(config: Config | None) -> str:
    stated = (config or {}).get("model_type")
    if not isinstance(stated, str):
        raise RefusedError("GGUF needs a transformers config with a model_type, and this checkpoint has none.")
    model_type = LANGUAGE_MODELS.get(stated, stated)
    if model_type not in RECORDS:
        known = ", ".join(sorted({*RECORDS, *LANGUAGE_MODELS}))
        raise RefusedError(f"lazyckpt cannot write the model type {stated} as GGUF. It writes: {known}.")
    return model_type


def _settings(config: Config | None, defaults: Config) -> Settings:
    outer, *inner = sections(config)
    given = inner[-1] if inner else outer
    settings = Settings({**defaults, **given})
    if "tie_word_embeddings" in outer:
        settings["tie_word_embeddings"] = outer["tie_word_embeddings"]
    if given.get("rope_scaling") is None and given.get("rope_parameters") is None:
        settings["rope_parameters"] = defaults.get("rope_parameters")
    experts = next((given[name] for name in EXPERT_COUNTS if name in given), defaults.get("num_local_experts"))
    settings |= dict.fromkeys(("experts", *EXPERT_COUNTS), experts)
    heads = settings.count("num_attention_heads")
    settings["num_key_value_heads"] = settings.get("num_key_value_heads") or heads
    settings["head_dim"] = settings.get("head_dim") or max(1, settings.count("hidden_size") // heads)
    return settings


def _fixed(fixed: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    return {name: value(settings) if callable(value) else value for name, value in fixed.items()}


def config_from_gguf(architecture: object, stated: Config, names: Collection[str], vectors: rope.Vectors) -> Config:
    """The config of a GGUF that has these tensors, and these keys after its architecture's name."""
    model_type = model_type_of(architecture, bool(stated.get("expert_count")))
    if model_type is None:
        known = ", ".join(sorted({record.name for record in RECORDS.values()}))
        raise RefusedError(f"lazyckpt does not know the GGUF architecture {architecture!r:.60}. It knows: {known}.")
    record = RECORDS[model_type]
    keys = _with_implied_keys(Settings.of(stated, "the GGUF's keys"))
    config = Settings({"architectures": [record.model_class], "model_type": model_type})
    for key in (*_COMMON_KEYS, *record.keys):
        if key.is_nullable and not keys.get(key.gguf):
            config[key.setting] = None
        elif key.gguf not in keys and key.absent is not None:
            config[key.setting] = key.absent
        else:
            config[key.setting] = keys.checked(key.gguf, key.kind)
    config |= {name: recover(keys) for name, recover in record.recovered.items()}
    leaves = {name.split(".", 2)[-1] for name in names}
    config |= {name: tensor in leaves for name, tensor in record.flags.items()}
    config |= rope.from_gguf(keys, vectors, record, keys.count("rope.dimension_count", most=_WIDEST_HEAD))
    config["tie_word_embeddings"] = GGUF_HEAD not in names
    for name, value in _fixed(record.fixed, config).items():
        if name != "partial_rotary_factor":
            config.setdefault(name, value)
    _refuse_unexplained(keys, vectors, Blueprint(config))
    return dict(config)


def _with_implied_keys(keys: Settings) -> Settings:
    """As llama.cpp fills them in, and without the multi-token layers."""
    drafts = keys.count(_DRAFT_LAYERS, least=0) if _DRAFT_LAYERS in keys else 0
    keys["block_count"] = keys.count("block_count", least=drafts + 1, most=MOST_LAYERS) - drafts
    for name in _BY_LAYER:
        if isinstance(sizes := keys.get(name), list) and sizes and all(size == sizes[0] for size in sizes):
            keys[name] = sizes[0]
    heads = keys.count("attention.head_count")
    keys.setdefault("attention.head_count_kv", heads)
    keys.setdefault("attention.key_length", keys.count("embedding_length") // heads)
    keys.setdefault("attention.value_length", keys.count("embedding_length") // heads)
    keys.setdefault("rope.dimension_count", keys["attention.key_length"])
    return keys


def _refuse_unexplained(keys: Settings, vectors: rope.Vectors, blueprint: Blueprint) -> None:
    """The config must give the file's keys again. Any other key could be one that changes the model."""
    kinds = _fixed(blueprint.record.fixed, blueprint.settings).get("layer_types", ())
    expected = _NEUTRAL_VALUES | blueprint.keys
    expected["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    strangers = sorted(vectors.keys() - blueprint.vectors.keys())
    for name, value in keys.items():
        if name in _WITHOUT_EFFECT or (name == "rope.dimension_sections" and name in expected):
            continue
        if isinstance(value, list):
            value = value[: blueprint.layer_count]
        if name not in expected or not is_alike(expected[name], value):
            strangers.append(f"{name} = {value!r:.40}")
    if strangers:
        raise RefusedError(f"A {blueprint.model_type} config cannot express this GGUF's {some(strangers)}.")

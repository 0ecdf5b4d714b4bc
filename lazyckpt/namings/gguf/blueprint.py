"""Turns a config into a GGUF's keys and the place of each weight."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.settings import is_same
from lazyckpt.errors import RefusedError
from lazyckpt.graph.regions import Shape
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf import rope
from lazyckpt.namings.gguf.keys import MOST_LAYERS
from lazyckpt.namings.gguf.multi_token import LAYOUTS, MultiTokenLayout
from lazyckpt.namings.gguf.record import Limit
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD, size_of
from lazyckpt.namings.gguf.settings import (
    first_difference,
    fixed_settings,
    language_settings,
    language_type,
    lost_settings,
    rebuilt_config,
    schema_for,
    settings_read_by,
    with_implied_keys,
)
from lazyckpt.namings.gguf.tensors import is_quantizable, layer_of
from lazyckpt.namings.naming import EXPERT, LAYER, Location, TableNaming, WeightRule

_MOST_EXPERTS = 1024  # llama.cpp's own limit.

_WRAPPER = re.compile(r"^(?:model\.(?:language|text)_model\.|language_model\.model\.)|^language_model\.(?=lm_head)")


@dataclass(slots=True, unsafe_hash=True)
class Place(Location):
    """Where a GGUF keeps one weight, and the shape that the weight has in transformers."""

    shape: Shape
    is_matrix: bool
    """Whether llama.cpp accepts this weight quantized. Other weights, such as norms, must be float32."""
    rows: range | None = None
    """Its rows in a GGUF tensor that joins the shards of a table."""
    table_height: int = 0

    def stored_shapes(self, expert_count: int) -> list[Shape]:
        """The shapes of its GGUF tensors, which may hold other experts or shards too."""
        shapes = self.arrangement.shapes(self.shape)
        if self.rows is not None:
            return [(self.table_height, *shape[1:]) for shape in shapes]
        return [shape if self.expert is None else (expert_count, *shape) for shape in shapes]

    @property
    def expert(self) -> int | None:
        """The expert's index in its GGUF tensor, if that stacks the matrices of several experts."""
        return self.position


def _stored_names(rules: Iterable[tuple[WeightRule, int]]) -> set[str]:
    """The GGUF tensor names that name-mapping rules give, each for the layer of that number."""
    return {name for rule, layer in rules for name in rule.stored.format(layer=layer).split()}


class Blueprint(TableNaming):
    """One model's GGUF tensor names, shapes and metadata keys. Refuses a config that llama.cpp cannot follow."""

    def __init__(self, config: Config | None, multi_token_count: int = 0, *, must_run: bool = True) -> None:
        """`multi_token_count` is the number of multi-token layers, which only the weights tell for certain.

        Without `must_run`, it takes any config that the keys express, even one that llama.cpp gets wrong.
        """
        self.model_type = language_type(config)
        record, settings = language_settings(config, self.model_type)
        self.record = record
        self._layer_rules = [rule.under(f"{record.layers}.{LAYER}.", f"blk.{LAYER}.") for rule in record.rules]
        super().__init__("llama.cpp", [*record.outer, *self._layer_rules], settings)
        outer = {rule.stored: rule.name for rule in record.outer}
        self.embedding, self.head = outer[GGUF_EMBEDDING], outer.get(GGUF_HEAD, "")
        """The names of those two weights in `places`. That of the head is empty for an encoder."""
        self.layer_count = settings.count("num_hidden_layers", most=MOST_LAYERS)
        layout = LAYOUTS.get(self.model_type)
        self.multi_token = layout if layout and layout.applies(settings) else None
        """Where the model keeps any multi-token layers. None if llama.cpp cannot draft with them."""
        counts = (settings.count(key.setting, most=_MOST_EXPERTS) for key in record.keys if key.gguf == "expert_count")
        self.expert_count = settings["experts"] = next(counts, 0)
        if must_run:
            self._refuse_beyond_limits()
        self.keys = self._plain_keys()
        """Without the architecture's name before them."""
        own_vectors = record.vectors(settings)
        self.vectors: rope.Vectors = own_vectors
        if record.ropes:
            rope_keys, rope_vectors = rope.to_gguf(settings, schema_for(self.model_type), record, self.keys)
            self.vectors = {**own_vectors, **rope_vectors}
            self.keys |= rope_keys
        if self.ignored_window:  # Within the window, the two agree.
            self.keys["context_length"] = self.ignored_window
        by_layer = [(0, record.outer), *((layer, self._layer_rules) for layer in range(self.layer_count))]
        self._rules_in_force = [(rule, n) for n, rules in by_layer for rule in rules if rule.when(settings, n)]
        """Each rule whose weight this model has, with the number of its layer."""
        self.tensor_names = _stored_names(self._rules_in_force) | {rule.stored for rule, _ in record.shards(settings)}
        """The GGUF's name for each tensor that holds weights. A tied output head is included."""
        rebuilt = rebuilt_config(self.model_type, record, with_implied_keys(self.keys), self.tensor_names, own_vectors)
        for name, value in lost_settings(record, settings, rebuilt):
            raise self._difference(name, value)

        self._block_count = self.layer_count + multi_token_count
        self._block_settings = settings
        if self.multi_token and multi_token_count:
            self._add_multi_token_layers(self.multi_token, config or {}, multi_token_count)

    def _add_multi_token_layers(self, layout: MultiTokenLayout, config: Config, count: int) -> None:
        self._block_settings = extended = layout.extended(self.settings, config, count)
        self.keys |= layout.keys_of(self.record, extended, count)
        for index, layer in enumerate(range(self.layer_count, self._block_count)):
            rules = [(rule, layer) for rule in layout.rules(self.record, index) if rule.when(extended, layer)]
            self._rules_in_force += rules
            self.tensor_names |= _stored_names(rules)

    def multi_token_count_in(self, names: Iterable[str]) -> int:
        """How many multi-token layers a GGUF takes from a checkpoint's weights of these names."""
        return self.multi_token.count_in(map(self.plain_name, names), self.layer_count) if self.multi_token else 0

    def is_multi_token(self, place: Place) -> bool:
        """Whether a weight belongs to a multi-token layer."""
        return self._block_count > self.layer_count and layer_of(place.tensors[0]) >= self.layer_count

    def is_optional(self, place: Place) -> bool:
        """Whether a multi-token layer may lack a weight, such as an embedding of its own."""
        optional = self.multi_token.optional if self.multi_token and self.is_multi_token(place) else ()
        return place.tensors[0].split(".", 2)[-1].startswith(optional)

    @property
    def ignored_window(self) -> int | None:
        """The config's `sliding_window`, if it is below the context length and llama.cpp will ignore it. Else None."""
        if not self.record.ignores_window or self.settings.get("sliding_window") is None:
            return None
        window = self.settings.count("sliding_window")
        return window if window < self.settings["max_position_embeddings"] else None

    @cached_property
    def places(self) -> Mapping[str, Place]:
        """Maps each weight's name in a text-only model to its GGUF tensors. A tied output head is included."""
        places = {name: place for rule, layer in self._rules_in_force for name, place in self._places_of(rule, layer)}
        for rule, rows in self.record.shards(self.settings):
            ((name, whole),) = self._places_of(rule, 0)
            places[name] = replace(whole, shape=(len(rows), *whole.shape[1:]), rows=rows, table_height=whole.shape[0])
        return places

    @cached_property
    def in_keys(self) -> Mapping[str, tuple[str, int]]:
        """Maps each vector of integers that a GGUF holds as a key to that key, and to the vector's length."""
        found = ((rule, layer) for layer in range(self.layer_count) for rule in self.record.in_keys)
        return {
            f"{self.record.layers}.{layer}.{rule.name}": (rule.stored, size_of(rule.shape, self.settings))
            for rule, layer in found
            if rule.when(self.settings, layer)
        }

    @cached_property
    def unused(self) -> Mapping[str, str]:
        """Maps each weight that a published file may hold, though the model never uses it, to its GGUF name."""
        rules = [rule.under(f"{self.record.layers}.{LAYER}.", f"blk.{LAYER}.") for rule in self.record.unused]
        found = ((rule, layer) for layer in range(self.layer_count) for rule in rules)
        return {
            rule.name.format(layer=layer): rule.stored.format(layer=layer)
            for rule, layer in found
            if rule.when(self.settings, layer)
        }

    @cached_property
    def _layer_settings(self) -> list[Settings]:
        """The settings with each layer's own sizes."""
        sizes = {name: of_layers(self._block_settings) for name, of_layers in self.record.by_layer.items()}
        layers = ({name: values[layer] for name, values in sizes.items()} for layer in range(self._block_count))
        return [Settings(self.settings | own) if own else self.settings for own in layers]

    def layer_parameters(self, layer: int) -> list[str]:
        """The transformers names of one layer's weights, leaving out those of single experts."""
        rules = (rule for rule in self._layer_rules if EXPERT not in rule.name and rule.when(self.settings, layer))
        return [rule.name.format(layer=layer) for rule in rules]

    def plain_name(self, name: str) -> str:
        """Normalizes a weight's name to that in a text-only causal model, such as `model.layers.0...`."""
        name = _WRAPPER.sub(lambda match: "" if match[0] == "language_model." else "model.", name)
        name = self._missing_prefixes.get(name.partition(".")[0], "") + name
        for alias, usual in self._aliases:
            name = name.replace(alias, usual)
        return name

    def name_read_back(self, name: str) -> str:
        """The name that a weight of `places` gets when a GGUF is opened."""
        prefixes = self.record.comes_back_in.prefixes if self.record.comes_back_in else {}
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    @cached_property
    def _aliases(self) -> list[tuple[str, str]]:
        return [*self.record.aliases.items(), *(self.multi_token.aliases.items() if self.multi_token else ())]

    @cached_property
    def _missing_prefixes(self) -> dict[str, str]:
        """Maps top-level modules such as `layers` to the prefix, such as `model.`, that headless checkpoints omit."""
        base = self.record.layers.rpartition(".")[0] + "."
        within = (rule.name.removeprefix(base) for rule in self.rules if rule.name.startswith(base))
        return {name.partition(".")[0]: base for name in within}

    def _places_of(self, rule: WeightRule, layer: int) -> Iterator[tuple[str, Place]]:
        shape = tuple(size_of(axis, self._layer_settings[layer]) for axis in rule.shape.split())
        tensors = tuple(rule.stored.format(layer=layer).split())
        arrangement = rule.arrangement(self.settings)
        is_matrix = is_quantizable(self.record.name, tensors[0], shape)
        start, has_experts, end = rule.name.replace(LAYER, str(layer)).partition(EXPERT)
        if not has_experts:
            yield start, Place(tensors, arrangement, None, shape, is_matrix)
        for expert in range(self.expert_count if has_experts else 0):
            yield f"{start}{expert}{end}", Place(tensors, arrangement, expert, shape, is_matrix)

    def _refuse_beyond_limits(self) -> None:
        """Refuses a setting that differs from the value that llama.cpp has built in, or that it cannot run."""
        settings = self.settings
        for name, value in fixed_settings(self.record, settings).items():
            if settings.get(name) is not None and not is_same(value, settings[name]):
                raise self._difference(name, value)
        for limit in (*self.record.limits, *self._routing_limits()):
            if not limit.holds(settings):
                raise self._refusal(limit.setting, limit.needed, settings.get(limit.setting))

    def _routing_limits(self) -> Iterator[Limit]:
        """The conditions under which llama.cpp picks the same experts for a token as transformers does."""
        names = {key.gguf: key.setting for key in self.record.keys}
        available = total = self.expert_count
        if "expert_group_count" in names:
            count, used = names["expert_group_count"], names["expert_group_used_count"]
            groups = self.settings.count(count)
            fits = total % groups == 0 and groups < total
            yield Limit(
                count, f"that splits {names['expert_count']} into equal groups of two or more", lambda settings: fits
            )
            yield Limit(used, f"below {count}", lambda settings: settings.count(used) < max(groups, 2))
            available = total // groups * self.settings.count(used)
        if chosen := names.get("expert_used_count"):
            deciding = ", ".join(names[key] for key in names if key.endswith(("expert_count", "group_count")))
            needed = f"of at most {available}, the experts that {deciding} leave to a token"
            yield Limit(chosen, needed, lambda settings: settings.count(chosen) <= available)

    def _difference(self, name: str, needed: Any) -> RefusedError:
        key, needed, found = first_difference(name, needed, self.settings.get(name))
        derive = self.record.fixed.get(name)
        inputs = [other for other in settings_read_by(derive, self.settings) if other != name]
        return self._refusal(key, f"= {needed!r:.80}" + (f" (by its {', '.join(inputs)})" if inputs else ""), found)

    def _refusal(self, setting: str, needed: str, found: Any) -> RefusedError:
        return RefusedError(
            f"llama.cpp runs {self.model_type} only with {setting} {needed}, and this model has {found!r:.80}. "
            "It would fail, or compute something else."
        )

    def _plain_keys(self) -> dict[str, Any]:
        settings = self.settings
        keys = {"attention.value_length": settings["head_dim"]}
        if self.record.ropes:
            keys[rope.ROTATED] = rope.rotated_width(settings, self.record)
        for key in (*self.record.common_keys, *self.record.keys):
            if not (key.is_nullable and settings.get(key.setting) is None):
                keys[key.gguf] = settings.checked(key.setting, key.kind)
        keys |= {name: derive(settings) for name, derive in self.record.derived.items()}
        keys.setdefault("attention.head_count_kv", settings["num_key_value_heads"])
        keys.setdefault("attention.key_length", settings["head_dim"])
        for name, value in keys.items():
            for entry in value if isinstance(value, list) else [value]:
                if type(entry) is int:
                    Settings({name: entry}).count(name, least=0)
        return {name: value for name, value in keys.items() if value is not None}

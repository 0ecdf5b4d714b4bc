"""The layers that vLLM builds for a component's weights, and what it reads of each in the quantization config.

It follows `CompressedTensorsConfig.get_scheme_dict` and `is_layer_skipped`, in vllm/model_executor/layers/quantization.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lazyckpt.architectures.experts import holder_of
from lazyckpt.architectures.names import ending_of, kind_of, module_of, numbered_as
from lazyckpt.architectures.served import EXPERTS, LayerKind, Rename, Served
from lazyckpt.formats.conventions.skip_lists import PATTERN_MARK, compiled, list_key, names_in
from lazyckpt.model import Component, Config, Dense, Weight

_GROUPED = "compressed-tensors"
_BLOCKS = "fp8"
FOLLOWED_METHODS = (_GROUPED, _BLOCKS)
"""The values of `quant_method` whose configs `VllmConfigReader` understands."""

_ANY_START_AND_END = re.compile(r"(\^?)(.*?)(\\Z|\$)?", re.DOTALL)


@dataclass
class Layer:
    """One of vLLM's layers, which may fuse several stored weights, such as q, k and v."""

    kind: LayerKind
    name: str
    weights: list[Weight]
    """The stored weights that fill the layer. A fused matrix has them in the order of its rows."""

    @property
    def is_experts(self) -> bool:
        return self.kind.layer_class == EXPERTS


def layers_of(component: Component, weights: Iterable[Weight]) -> tuple[list[Layer], list[Weight]]:
    """Groups weight matrices into vLLM's layers. Returns those, and the weights whose layer in vLLM is not known."""
    served = component.served
    layers: dict[tuple[int, str], Layer] = {}
    rows: dict[str, int] = {}
    unknown = []
    for module, members in _by_module(component, weights).items():
        renamed = served.renamed(module)
        source = kind_of(renamed)
        kind = served.layers_by_source.get(source)
        if kind is not None:
            key = id(kind), numbered_as(kind.sources[0], renamed)
            layers.setdefault(key, Layer(kind, numbered_as(kind.name, renamed), [])).weights.extend(members)
            rows[members[0].name] = kind.sources.index(source)
        elif source not in served.dropped:
            unknown += members
    for layer in layers.values():
        if not layer.is_experts:
            layer.weights.sort(key=lambda weight: rows[weight.name])
    return list(layers.values()), unknown


def _by_module(component: Component, weights: Iterable[Weight]) -> dict[str, list[Weight]]:
    """Groups weights by their module. All of a layer's experts count as one module."""
    stacks = component.served.expert_stacks
    modules: dict[str, list[Weight]] = {}
    for weight in weights:
        if module := source_module(weight.name, len(weight.shape), stacks):
            modules.setdefault(module, []).append(weight)
    return modules


def source_module(name: str, rank: int, stacks: Sequence[str]) -> str | None:
    """The module name of a 2-D weight, or the `experts` module of an expert's weight. None for other tensors."""
    if rank == 3:
        return holder_of(name, stacks)
    if rank == 2 and name.endswith(".weight"):
        return holder_of(name, ()) or module_of(name)
    return None


class _Names:
    """A compressed-tensors `targets` or `ignore` list, in which a module is looked up by name or pattern."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._positions = {entry: position for position, entry in enumerate(dict.fromkeys(entries))}
        self._patterns = {entry: compiled(entry) for entry in self._positions if entry.startswith(PATTERN_MARK)}

    def __contains__(self, name: str) -> bool:
        return name in self._positions or self.first(name) is not None

    def first(self, name: str) -> str | None:
        hits = [name] if name in self._positions else []
        if hit := next((entry for entry, pattern in self._patterns.items() if pattern.match(name)), None):
            hits.append(hit)
        return min(hits, key=self._positions.__getitem__, default=None)


class VllmConfigReader:
    """Reads a quantization config as vLLM does for one model class."""

    def __init__(self, served: Served, entry: Config) -> None:
        self._served = served
        self._has_groups = entry.get("quant_method") == _GROUPED
        self._skipped = [self._renamed(name) for name in names_in(entry, list_key(entry))]
        self._ignored = _Names(self._skipped if self._has_groups else ())
        self._group_by_target: dict[str, str] = {}
        groups = entry.get("config_groups")
        for name, group in groups.items() if self._has_groups and isinstance(groups, dict) else ():
            if isinstance(group, dict) and group.get("weights"):
                self._group_by_target |= {self._renamed(target): name for target in names_in(group, "targets")}
        self._targets = _Names(self._group_by_target)

    def groups_of(self, layer: Layer) -> set[str | None]:
        """The `config_groups` entries that vLLM assigns to the matrices it fuses into a layer. None means dense.

        vLLM fails if there are several. For an `fp8` config, which has no groups, the one entry is `fp8`.
        """
        if not layer.kind.quantizable:
            return {None}
        if not self._has_groups:
            return self._groups_by_skip_list(layer)
        parts = self._sought(layer)
        if layer.is_experts:
            return {None if part in self._ignored else self._targeted(part, [part], layer) for part in parts}
        if layer.name in self._ignored:
            return {None}
        ignored = {part in self._ignored for part in parts}
        if len(ignored) > 1:
            return {None, _GROUPED}
        return {None if True in ignored else self._targeted(layer.name, parts, layer)}

    def entries_to_skip(self, layer: Layer) -> list[str]:
        """The names to add to a quantization config's ignore list so that vLLM leaves this layer unquantized."""
        if layer.is_experts and self._has_groups:  # vLLM may rename an expert's own name before it compares.
            return [rf"{PATTERN_MARK}{re.escape(layer.name)}\..*"]
        return self._sought(layer)

    def _sought(self, layer: Layer) -> list[str]:
        """The module names under which vLLM looks up a possibly fused layer in the quantization config."""
        if layer.is_experts and self._served.experts:
            return [f"{layer.name}.0.{leaf}" for leaf in self._served.experts.looked_up_as]
        leaf = layer.name.rpartition(".")[2]
        parts = layer.kind.parts or self._served.joins.get(leaf, [leaf])
        return [layer.name.replace(leaf, part) for part in parts]

    def _groups_by_skip_list(self, layer: Layer) -> set[str | None]:
        if not layer.is_experts and not layer.kind.layer_class.endswith("Linear"):
            return {None}
        is_joined = not layer.is_experts and self._sought(layer) != [layer.name]
        if "experts" in layer.name and not is_joined:
            is_skipped = any(layer.name in name for name in self._skipped)
        else:
            is_skipped = layer.name in self._skipped
        if is_skipped or not is_joined:
            return {None if is_skipped else _BLOCKS}
        return {None if part in self._skipped else _BLOCKS for part in self._sought(layer)}

    def _targeted(self, name: str, parts: Sequence[str], layer: Layer) -> str | None:
        """The config group that vLLM picks for a layer: by its name, else its fused matrices' names, else its class."""
        target = self._targets.first(name)
        if target is None:
            targets = [self._targets.first(part) for part in parts]
            target = targets[0] if all(targets) else self._class_target(layer)
        return None if target is None else self._group_by_target[target]

    def _class_target(self, layer: Layer) -> str | None:
        classes = f"{layer.kind.layer_class} {'Linear' if layer.is_experts else ''}".lower()
        return next((target for target in self._group_by_target if target.lower() in classes), None)

    def _renamed(self, entry: str) -> str:
        if not self._has_groups:
            return self._served.renamed(entry)
        if not entry.startswith(PATTERN_MARK):
            return self._served.renamed(entry) if "." in entry else entry
        pattern = entry.removeprefix(PATTERN_MARK)
        for rename in self._served.renames:
            pattern = _renamed_pattern(pattern, rename)
        return PATTERN_MARK + pattern


def _renamed_pattern(pattern: str, rename: Rename) -> str:
    """Applies one of vLLM's renames to the plain text within a pattern, whether its dots are escaped or not."""
    if rename.where == "pattern":
        return pattern
    parts = _ANY_START_AND_END.fullmatch(pattern)
    assert parts is not None
    start, body, end = parts.groups("")
    if not rename.old:
        takes_prefix = rename.where == "prefix" and re.match(r"[^\W_]|\\", body)
        prefix = re.escape(rename.new) if "\\" in body else rename.new
        return start + prefix + body + end if takes_prefix and not body.startswith(prefix) else pattern
    old = r"\\?\.".join(map(re.escape, rename.old.split(".")))
    anchored = {"part": old, "prefix": rf"\A{old}", "suffix": rf"{old}\Z"}[rename.where]
    body = re.sub(anchored, lambda found: re.escape(rename.new) if "\\" in found[0] else rename.new, body, count=1)
    return start + body + end


def with_names_for_vllm(entry: Config, component: Component) -> Config:
    """Adds to the skip list the names that vLLM seeks for dense layers, where it would not find them otherwise."""
    if entry.get("quant_method") not in FOLLOWED_METHODS or component.served.name is None:
        return entry
    reading = VllmConfigReader(component.served, entry)
    known, unknown = layers_of(component, component.weights.values())
    missing = _patterns_for_stacks(unknown) if entry["quant_method"] == _GROUPED else []
    for layer in known:
        if all(isinstance(weight, Dense) for weight in layer.weights) and reading.groups_of(layer) != {None}:
            missing += reading.entries_to_skip(layer)
    if not missing:
        return entry
    key = list_key(entry)
    return {**entry, key: list(dict.fromkeys([*names_in(entry, key), *missing]))}


def _patterns_for_stacks(weights: Sequence[Weight]) -> list[str]:
    """Builds `ignore` patterns that keep vLLM from quantizing dense fused experts, where their layer is unknown."""
    stacks = [weight for weight in weights if isinstance(weight, Dense) and len(weight.shape) == 3]
    if not stacks:
        return []
    quantized = {holder_of(weight.name, ()) for weight in weights if not isinstance(weight, Dense)}
    holders = dict.fromkeys(holder_of(weight.name, ()) for weight in stacks)
    endings = [ending_of(holder) for holder in holders if holder and holder not in quantized]
    return [rf"{PATTERN_MARK}(.*\.)?{re.escape(ending)}\..*" for ending in endings]

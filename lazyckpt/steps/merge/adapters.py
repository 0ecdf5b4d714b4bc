"""Merges LoRA adapters into one whose delta is the weighted sum of theirs.

`c1 * B1 @ A1 + c2 * B2 @ A2` is `[c1 * B1, c2 * B2] @ [A1; A2]`, so the result is exact, and its rank is the sum of
theirs. PEFT calls this `cat`: https://huggingface.co/docs/peft/developer_guides/model_merging
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, reshape
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Component, Dense, Model
from lazyckpt.steps.lora.adapter import AdapterTensor, Address, Factors, read_adapter
from lazyckpt.steps.lora.folder import AdapterFolder
from lazyckpt.steps.lora.linear import rank_of
from lazyckpt.steps.lora.peft_config import RANK_MAJOR
from lazyckpt.steps.lora.settings import HEADER_ENTRY, PEFT_FILE, AdapterSettings
from lazyckpt.steps.lora.training_base import short_name
from lazyckpt.steps.merge.nodes import weighted_sum
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.source import ByteSource

BY_WAY_OF_MODELS = "Merge each adapter into its base with lora_merge (--lora), and merge those models."

# Settings that decide how PEFT reads the tensors, and of which a config has one for all modules.
_SHARED_SETTINGS = (
    "task_type",
    "fan_in_fan_out",
    "lora_bias",
    "ensure_weight_tying",
    "modules_to_save",
    "target_parameters",
    "trainable_token_indices",
    "token_indices",
)
# The result names each of its modules in full, and has every scale in its factors.
_RESET = {
    "exclude_modules": None,
    "layers_to_transform": None,
    "layers_pattern": None,
    "use_rslora": False,
    "init_lora_weights": True,
}

Coefficients: TypeAlias = Callable[[str], Sequence[float]]
"""From the name of a weight of the base, what each adapter's delta is multiplied by."""


class _Input:
    """One of the LoRA adapters that are being merged with each other, with its config."""

    def __init__(self, label: str, model: Model) -> None:
        self.label = label
        self.adapter = read_adapter(model.root.tensors, scoped=True)
        self.settings = AdapterSettings(model, self.adapter, None, 1.0, None)
        self.config = self.settings.config("") if PEFT_FILE in self.settings.files else None
        folder = AdapterFolder(model)
        folder.leave_out_further_weights("Only lora_merge takes a second file of weights.")
        self.hazards = folder.hazards
        if self.config is None and self.settings.files:
            raise _cannot(f"{label} is in a layout whose settings lazyckpt does not write")
        if magnitudes := some(factors.magnitudes.key for factors in self.adapter.factors if factors.magnitudes):
            raise _cannot(f"{label} has DoRA's {magnitudes}, so its delta depends on the base")

    def setting(self, key: str) -> Any:
        value = (self.config.values.get(key) if self.config else None) or None
        return set(value) if key in ("modules_to_save", "target_parameters") and value else value

    def layout(self) -> set[object]:
        """A value that is equal for two LoRA adapters only if their keys have one style, such as PEFT's or kohya's."""
        return {(self.config is None, factors.module.flat) for factors in self.adapter.factors}

    def term(self, factors: Factors, coefficient: float) -> "_Term":
        rank = rank_of(factors)
        config = self.config
        if config and config.target_parameters:  # Fused experts have the config's rank for each of them.
            if config.has_patterns or config.is_from_unsloth or self.setting("lora_B_layout") not in (None, RANK_MAJOR):
                raise _cannot(f"{self.label} adapts fused experts with ranks or in an order of its own")
            if rank % config.rank == 0:
                rank = config.rank
        return _Term(factors, rank, coefficient * self.settings.scale(factors, rank))


class _Term(NamedTuple):
    """One adapter's LoRA factors for one module, with their rank and their scale in the merged adapter."""

    factors: Factors
    rank: int
    scale: float

    @property
    def shapes(self) -> object:
        """The sizes of the LoRA factors other than the rank, which must agree among the adapters."""
        down = self.factors.down.node.shape
        return down[0] // self.rank, down[1:], self.factors.up.node.shape[0], self.factors.up.node.shape[2:]


class Adapters:
    """Merges several LoRA adapters into one, by concatenating their factors. Its config follows the first's."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._first = next(iter(models.values())).root
        self._inputs = [_Input(label, model) for label, model in models.items()]
        first, *others = self._inputs
        for other in others:
            if other.layout() != first.layout():
                raise _cannot(f"{other.label} and {first.label} name their tensors in different layouts")
            if differing := [key for key in _SHARED_SETTINGS if other.setting(key) != first.setting(key)]:
                raise _cannot(f"the configs of {other.label} and {first.label} differ in {some(differing)}")
        if first.setting("target_parameters") and len({item.setting("peft_version") for item in self._inputs}) > 1:
            raise _cannot("different releases of PEFT saved them, which lay out fused experts differently")
        self.hazards = (*(hazard for item in self._inputs for hazard in item.hazards), *self._different_bases())
        self.sources = [file for item in self._inputs for file in item.settings.files.values()]
        """The configs that were read."""

    @property
    def weight_names(self) -> list[str]:
        """The base's weights that any of the adapters changes, as the adapters name them."""
        adapters = [item.adapter for item in self._inputs]
        adapted = [factors.module.child("weight") for adapter in adapters for factors in adapter.factors]
        replaced = [address for adapter in adapters for address in (*adapter.replacements, *adapter.token_rows)]
        return list(dict.fromkeys(address.path for address in (*adapted, *replaced)))

    def merged(self, coefficients: Coefficients) -> tuple[Component, dict[str, ByteSource]]:
        """The merged adapter's tensors, and its adapter_config.json if the input adapters have one."""
        modules: dict[tuple[Address, int], list[_Term]] = defaultdict(list)
        for number, item in enumerate(self._inputs):
            for factors in item.adapter.factors:
                coefficient = coefficients(factors.module.child("weight").path)[number]
                modules[factors.module, factors.depth].append(item.term(factors, coefficient))
        tensors = self._averaged([item.adapter.replacements for item in self._inputs], coefficients)
        tensors += self._averaged([item.adapter.token_rows for item in self._inputs], coefficients)
        for terms in modules.values():
            tensors += _concatenated(terms)

        metadata = {key: value for key, value in self._first.metadata.items() if key != HEADER_ENTRY}
        component = replace(Component.of(tensors), stem=self._first.stem, metadata=metadata)
        config = self._inputs[0].config
        if config is None:
            return component, {}
        file = json_source({**config.values, **self._factor_settings(modules)}, PEFT_FILE)
        return replace(component, stem=ADAPTER_STEM), {PEFT_FILE: file}

    def _averaged(self, saved: Sequence[Mapping[Address, AdapterTensor]], coefficients: Coefficients) -> list[Dense]:
        """Averages the full weights, such as `modules_to_save`, of several adapters. Coefficients must sum to 1."""
        averaged = []
        for address, (key, node) in {address: tensor for part in saved for address, tensor in part.items()}.items():
            nodes = [part[address].node for part in saved if address in part]
            shares = coefficients(address.path)
            if len(nodes) < len(saved) or not math.isclose(math.fsum(shares), 1):
                raise _cannot(f"{key} replaces a weight, so all must hold it, and their weights must add up to 1")
            if node.dtype not in DENSE_FLOATS or any(other.shape != node.shape for other in nodes):
                raise _cannot(f"{key} holds no floats, or has another shape in each")
            averaged.append(Dense(key, weighted_sum(key, [cast(other, FLOAT32, key) for other in nodes], shares)))
        return averaged

    def _factor_settings(self, modules: Mapping[tuple[Address, int], Sequence[_Term]]) -> dict[str, Any]:
        """The part of PEFT's config that gives each module its new rank, and a scale of 1."""
        if not modules:
            return {}
        ranks = {}
        targets = []
        for (module, _), terms in modules.items():
            name = ".".join(filter(None, (module.scope, module.path)))
            ranks[name] = sum(term.rank for term in terms)
            if not self._wraps_parameters(name):
                targets.append(name)
        largest = max(ranks.values())
        pattern = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != largest}
        settings = {"r": largest, "lora_alpha": largest, "rank_pattern": pattern, "alpha_pattern": pattern}
        return settings | _RESET | {"target_modules": sorted(targets)}

    def _wraps_parameters(self, module: str) -> bool:
        config = self._inputs[0].config
        assert config is not None
        leaves = {name.rpartition(".")[2] for name in config.target_parameters}
        return any(config.targets_parameter(f"{module}.{leaf}") for leaf in leaves)

    def _different_bases(self) -> list[Hazard]:
        names = {short_name(item.settings.trained_on).lower() for item in self._inputs if item.settings.trained_on}
        if len(names) < 2:
            return []
        cause = f"The adapters were trained on bases of different names: {some(map(repr, sorted(names)))}."
        return [
            Hazard(Risk.WRONG_BASE, cause, f"Unless those are one model, no base suits them all. {BY_WAY_OF_MODELS}")
        ]


def _concatenated(terms: Sequence[_Term]) -> list[Dense]:
    """Joins the adapters' factors for one module along the rank, in float32, with each scale multiplied into B."""
    first = terms[0].factors
    if len({(term.shapes, term.factors.embedding, term.factors.bias is None) for term in terms}) > 1:
        raise RefusedError(f"merge: the adapters' factors for {first.module.path} are for weights of different shapes.")
    downs = []
    ups = []
    for factors, rank, scale in terms:
        # In A each expert's rows lie together. In B the experts alternate, so that its columns can simply follow on.
        down = _widened(factors.down)
        downs.append(reshape(down, (down.shape[0] // rank, rank, *down.shape[1:])))
        ups.append(weighted_sum(factors.up.key, [_widened(factors.up)], [scale]))
    down = reshape(concatenate(downs, 1), (sum(up.shape[1] for up in ups), *first.down.node.shape[1:]))
    tensors = [Dense(first.down.key, down), Dense(first.up.key, concatenate(ups, 1))]
    if first.bias:
        biases = [_widened(term.factors.bias) for term in terms if term.factors.bias]
        tensors.append(Dense(first.bias.key, weighted_sum(first.bias.key, biases, [term.scale for term in terms])))
    return tensors


def _widened(tensor: AdapterTensor) -> Node:
    return cast(tensor.node, FLOAT32, tensor.key)


def _cannot(reason: str) -> RefusedError:
    return RefusedError(f"merge: no one adapter has the merged delta, since {reason}. {BY_WAY_OF_MODELS}")

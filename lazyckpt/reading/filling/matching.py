"""Finds the values for each tensor of a module among a checkpoint's weights."""

from collections.abc import Mapping
from typing import Any

from lazyckpt.architectures import experts
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import LEGACY_BUFFER
from lazyckpt.architectures.renaming import Operation
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.companions import quantization_leftovers, unscaled_fp8
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import same_values
from lazyckpt.model import Component, Dense, Quantized
from lazyckpt.namings import expert_stacks
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.reading.filling.slots import ModuleSlot, is_transformers_model, uncompiled


class Matching:
    """Finds the checkpoint's values for each parameter and buffer of a torch module, renaming as transformers does."""

    def __init__(self, component: Component, module: Any, slots: Mapping[str, ModuleSlot]) -> None:
        self._component = component
        self._slots = slots
        self.values: dict[ModuleSlot, Node] = {}
        """The node for each of the module's tensors, whole and in that tensor's dtype."""
        self._used: set[str] = set()
        # Only beside quantized weights is FP8 without a scale known to be meant so.
        self._plain_fp8 = set(unscaled_fp8(component) if component.quantized else ())
        inner = uncompiled(module)
        self._modules = Modules(None)
        if is_transformers_model(inner):
            self._modules = component.modules if component.setting("model_type") else Modules(inner.config.to_dict())

        self._take_stored_parts()
        self.takes_codes = bool(self._used)
        """Whether the module holds some weights quantized, as the checkpoint does."""
        self._take_parameters()
        self._take_single_experts()
        self.missing = [name for name, slot in slots.items() if slot not in self.values]
        self._used.update(quantization_leftovers(component))
        self.unexpected = [name for name in component.weights if name not in self._used and not self._is_spare(name)]

    def _find(self, name: str) -> ModuleSlot | None:
        """Finds the module's tensor for a weight's name, with or without the base model's prefix."""
        short = self._modules.short_name(name)
        spellings = (name, short, self._modules.facts.base + short)
        return next((self._slots[spelling] for spelling in spellings if spelling in self._slots), None)

    def _take_stored_parts(self) -> None:
        """Loads a quantized weight's codes and scales undecoded, if the torch module has a tensor for each."""
        for name, weight in self._component.quantized.items():
            if self._modules.loaded(name).operation is not Operation.RENAME:
                continue
            parts = weight.tensors()
            places = {part: self._find(self._modules.loaded(part).names[0]) for part in parts}
            codes, *_ = needed = weight.stored_names()
            slot = places[codes]
            if slot is None or slot.dtype is not parts[codes].dtype or not all(places[part] for part in needed):
                continue
            self._used.add(name)
            for part, place in places.items():
                if place:
                    self._put(place, part, self._as(Dense(part, parts[part]), place.dtype))

    def _take_parameters(self) -> None:
        names = [name for name in self._component.weights if name not in self._used]
        naming = LoadedNaming(self._modules, self._component.weights)
        sources = naming.sources(names)
        places = {name: slot for name in sources if (slot := self._find(name))}
        shapes = {name: slot.shape for name, slot in places.items()}
        for name, slot in places.items():
            weights = {source: self._value(slot.dtype, source) for source in sources[name]}
            self._put(slot, name, naming.forward(name, weights, shapes))
            self._used.update(sources[name])
        # Sharding a model, or moving it off the meta device, sets its head apart from its embedding.
        for head, embedding in self._component.ties.unstored_heads.items():
            slot = self._find(self._modules.loaded(head).names[0])
            if slot and slot not in self.values:
                self._put(slot, embedding, self._value(slot.dtype, embedding))

    def _take_single_experts(self) -> None:
        """Stacks a checkpoint's separate expert matrices for a module that holds them as 3-D tensors."""
        layout = self._component.expert_layout
        empty = [slot for slot in self._slots.values() if slot not in self.values and len(slot.shape) == 3]
        if layout is None or not empty:
            return
        singles = [name for name in self._component.weights if name not in self._used and experts.is_expert(name)]
        fused = expert_stacks.fused({name: self._value(empty[0].dtype, name) for name in singles}, layout)
        for name in fused.keys() - singles:
            if (slot := self._find(self._modules.loaded(name).names[0])) in empty and slot:
                self._put(slot, name, self._as(Dense(name, fused[name]), slot.dtype))
                layer = f"{experts.experts_module(name)}."
                self._used.update(single for single in singles if single.startswith(layer) and single not in fused)

    def _value(self, dtype: DType, name: str) -> Node:
        return self._as(self._component.weights[name], dtype)

    def _as(self, weight: Dense | Quantized, dtype: DType) -> Node:
        """Casts or dequantizes a weight to a torch parameter's float dtype. Refuses other dtype mismatches."""
        if isinstance(weight, Dense) and weight.dtype is dtype:
            return weight.node
        is_float = isinstance(weight, Quantized) or weight.dtype in DENSE_FLOATS or weight.name in self._plain_fp8
        if is_float and dtype in DENSE_FLOATS:
            return weight.decode(dtype)
        found = weight.format.name if isinstance(weight, Quantized) else weight.dtype
        raise RefusedError(
            f"load_into: {weight.name} is {found}, but the module holds it as {dtype}. Cast one of them."
        )

    def _put(self, slot: ModuleSlot, name: str, node: Node) -> None:
        if node.shape != slot.shape:
            raise RefusedError(
                f"load_into: {name} has shape {list(node.shape)}, but the module's {slot.names[0]} has "
                f"{list(slot.shape)}. Was it built from another config?"
            )
        if not same_values(self.values.setdefault(slot, node), node):
            raise RefusedError(
                f"load_into: the module ties {some(slot.names)}, but the checkpoint has different values for them. "
                "Untie them, or drop one."
            )

    def _is_spare(self, name: str) -> bool:
        """Whether a weight is one that loaders pass over: an old buffer, or part of a draft head."""
        if not self._modules.is_known:
            return False
        return LEGACY_BUFFER.search(name) is not None or self._component.roles.is_draft(name)

"""Finds the weight for each of an adapter's tensors in one component, and applies it there."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence

from lazyckpt.architectures import Role
from lazyckpt.architectures.experts import EXPERT, PROJECTIONS
from lazyckpt.architectures.names import holds_experts, module_of
from lazyckpt.errors import RefusedError
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.model import key_of
from lazyckpt.steps.channel_scaling import DEQUANTIZE_FIRST, has_rearranged_folds
from lazyckpt.steps.lora import expert_factors, linear
from lazyckpt.steps.lora.adapter import Adapter, AdapterTensor, Address, Factors
from lazyckpt.steps.lora.experts import expert_number, find_experts
from lazyckpt.steps.lora.names import LoadedNames, NameResolver
from lazyckpt.steps.lora.nodes import Delta
from lazyckpt.steps.lora.settings import AdapterSettings
from lazyckpt.steps.lora.tying import Vocabulary
from lazyckpt.steps.lora.views import viewing
from lazyckpt.steps.lora.working_copy import WorkingCopy

_MERGED = "merged with the adapter"
_MIRROR = "left out, as it repeats what is tied to it in"

# Tensors of the adapter with their addresses, by the name of the weight that each is for.
_ByWeight = dict[str, tuple[Address, AdapterTensor]]
# Factors, each with the name of the weight or of the module of experts that they are for.
_PlacedFactors = Sequence[tuple[str, Factors]]


class MergeTarget:
    """One component of the base model, such as a UNet, while a LoRA adapter is being merged into it."""

    def __init__(self, folder: str, working: WorkingCopy) -> None:
        self.folder = folder
        self.working = working
        self.vocabulary = Vocabulary(working)
        self.experts = find_experts(working)
        self.loaded = LoadedNames(working, self.experts)
        self.merged: dict[str, str] = {}
        """The adapter key that each weight has been merged with."""
        self.deltas: dict[str, Delta] = {}
        """The LoRA update of each weight but the experts', as PEFT's B, A and scale."""


class Overlay:
    """Matches a LoRA adapter's tensors to the weights of one model, such as a pipeline's UNet, and merges them in."""

    def __init__(self, target: MergeTarget, scope: str, adapter: Adapter, settings: AdapterSettings) -> None:
        self.target = target
        self._adapter = adapter
        self._settings = settings
        self._working = target.working
        self._vocabulary = target.vocabulary
        self._config = settings.config(scope)
        self._keeps_tying = self._config is not None and self._config.keeps_tying
        self.fates: dict[str, str] = {}
        """By key, what `apply` did with each tensor of the adapter."""
        known = ChainMap(self._working.names, dict.fromkeys(target.experts))
        landmarks = [_landmark(factors.module) for factors in adapter.factors]
        self.names = NameResolver(known, target.loaded, scope, landmarks)

    def unmatched(self) -> list[tuple[Address, str]]:
        """The target and the key of each LoRA adapter tensor for which the base model has no weight."""
        adapter = self._adapter
        unmatched = []
        for factors in adapter.factors:
            if not self._destination(factors):
                unmatched.append((factors.module.child("weight"), factors.down.key))
        for address, tensor in (*adapter.replacements.items(), *adapter.token_rows.items()):
            name = self.names.find(address)
            is_view = address in adapter.replacements and name in self.target.loaded.views
            if name not in self._working.names and not is_view:
                unmatched.append((address, tensor.key))
        return unmatched

    def apply(self) -> None:
        """Merges the LoRA adapter's tensors into the base model's weights. Each must have a matching weight."""
        working, views, heights = self._working, self.target.loaded.views, self._heights_of_views()
        is_viewed = any(working.from_adapter.changes(stored) for name in heights for stored in views[name])
        if is_viewed or (working.from_adapter and has_rearranged_folds(working.component)):
            raise RefusedError(f"GPTQ has scaled weights that this base holds split or joined. {DEQUANTIZE_FIRST}")
        with viewing(working, views, heights):
            self._change_weights()

    def _heights_of_views(self) -> dict[str, int]:
        """The row count that the adapter implies for each weight that transformers splits or fuses on loading."""
        if not self.target.loaded.views:
            return {}
        heights = {}
        for address, tensor in self._adapter.replacements.items():
            heights[self.names.find(address)] = next(iter(tensor.node.shape), 0)
        for factors in self._adapter.factors:
            rows = factors.down.node.shape[1] if factors.embedding else factors.up.node.shape[0]
            heights[self._destination(factors)] = rows
            if factors.bias:
                heights[self.names.find(factors.module.child("bias"))] = rows
        return {name: rows for name, rows in heights.items() if name and name in self.target.loaded.views}

    def _change_weights(self) -> None:
        """Applies the adapter's replacement weights, and then its LoRA updates, in the order of PEFT's forward pass."""
        adapter = self._adapter
        replaced = self._without_mirrors(self._by_weight(adapter.replacements))
        for name, (address, tensor) in replaced.items():
            self._replace(name, address, tensor, replaced.keys())
        rows = self._without_mirrors(self._by_weight(adapter.token_rows))
        for name, (address, tensor) in rows.items():
            self._replace_rows(name, address, tensor, rows.keys())
        placed = [(str(self._destination(factors)), factors) for factors in adapter.factors]
        experts = self.target.experts
        self._merge_modules([(name, factors) for name, factors in placed if name not in experts])
        self._merge_experts([(name, factors) for name, factors in placed if name in experts])
        for name, (_, tensor) in replaced.items():
            if tensor.key in adapter.unwrapped_extras and name in self.target.merged:
                raise RefusedError(f"{tensor.key} may have the adapter's delta in it already.")

    def _destination(self, factors: Factors) -> str | None:
        """The name of the base model's weight, or module of MoE experts, that a pair of LoRA factors adapts."""
        module = factors.module
        match = EXPERT.fullmatch(module.path)
        is_stack = match is not None and match["expert"] is None
        weight = self.names.find(module.child("weight"))
        if weight and not is_stack:
            return weight
        holder = module._replace(path=match["layer"]) if match else module
        layer = self.names.find(holder)
        if layer in self.target.experts:
            return layer
        return self._targeted_matrix(module) or weight

    def _targeted_matrix(self, module: Address) -> str | None:
        """The module's only parameter that PEFT's `target_parameters` names, if that is a matrix."""
        if self._config is None:
            return None
        parameters = {name.rpartition(".")[2] for name in self._config.target_parameters}
        names = [self.names.find(module.child(parameter)) for parameter in parameters]
        found = [name for name in names if name]
        if len(found) == 1 and found[0] in self._working.names and len(self._working.shape(found[0])) == 2:
            return found[0]
        return None

    def _by_weight(self, tensors: Mapping[Address, AdapterTensor]) -> _ByWeight:
        """Maps each base weight to the adapter tensor with its new values or rows. Refuses two for one weight."""
        placed: _ByWeight = {}
        for address, tensor in tensors.items():
            name = str(self.names.find(address))
            _, first = placed.setdefault(name, (address, tensor))
            if first is not tensor:
                raise _collision(first.key, tensor.key, name)
        return placed

    def _mirrored_embedding(self, name: str) -> str | None:
        """The embedding tied to the output head `name`, if the adapter sets PEFT's `ensure_weight_tying`."""
        if self._keeps_tying:
            return self._vocabulary.tied_embedding(name)
        return None

    def _without_mirrors(self, placed: _ByWeight) -> _ByWeight:
        for name in list(placed):
            embedding = self._mirrored_embedding(name)
            if embedding and embedding in placed:
                _, mirror = placed.pop(name)
                self._record([mirror.key], _MIRROR, embedding)
        return placed

    def _record(self, keys: Sequence[str], fate: str, name: str) -> None:
        stored = key_of(self.target.folder, self._working.stored_name(name))
        self.fates.update(dict.fromkeys(keys, f"{fate} {stored}"))

    def _spread(self, name: str, *, shared: bool, with_own_change: Collection[str]) -> list[str]:
        """Lists a weight that the adapter changes, and the tied embedding or head if that changes with it.

        It does if the change is `shared`, unless it is among `with_own_change`. Otherwise the two are marked as untied.
        """
        tied = self._vocabulary.sharing(name)
        reached = [other for other in tied if shared and other not in with_own_change]
        head_matters = self._config is None or self._config.uses_output_head
        if reached != tied and head_matters:
            self._vocabulary.set_apart(name)
        return [name, *reached]

    def _replace(self, name: str, address: Address, tensor: AdapterTensor, replaced: Collection[str]) -> None:
        working = self._working
        config = self._config
        if (naming := working.component.naming) and naming.has_rule(name):
            raise RefusedError(f"{tensor.key} would replace a weight that the base holds otherwise. {naming.remedy}")
        resizable = self._vocabulary.can_resize(name)
        linear.check_replacement(tensor, name, working.shape(name), working.dtype(name), can_resize=resizable)
        # Any other replacement is loaded into the very storage that tied modules share.
        is_copy = config is not None and config.has_own_copy(module_of(address.path)) and not config.keeps_tying
        shared = not is_copy and self._vocabulary.shares_storage(name)
        for reached in self._spread(name, shared=shared, with_own_change=replaced):
            working.set(reached, working.from_adapter.weight(reached, tensor.node), "replaced by the adapter's")
        self._record([tensor.key], "replaces", name)

    def _replace_rows(self, name: str, address: Address, tensor: AdapterTensor, trained: Collection[str]) -> None:
        working = self._working
        if self._config is None:
            raise RefusedError(f"Which rows {tensor.key} replaces is unknown. Put adapter_config.json beside it.")
        if working.from_adapter.changes(name):
            raise RefusedError(f"{tensor.key} replaces rows of {name}, which GPTQ has scaled. {DEQUANTIZE_FIRST}")
        indices = self._config.token_indices(module_of(address.path))
        shared = working.role(name) is not Role.HEAD
        for reached in self._spread(name, shared=shared, with_own_change=trained):
            node = linear.replace_rows(working.value(reached), tensor, indices, working.rounding(reached))
            working.set(reached, node, "given the adapter's token rows")
        self._record([tensor.key], "replaces rows of", name)

    def _merge_modules(self, placed: _PlacedFactors) -> None:
        originals = []
        for name, factors in placed:
            if embedding := self._repeated_in(name, factors, placed):
                self._record(factors.keys, _MIRROR, embedding)
            else:
                originals.append((name, factors))
        for name, factors in originals:
            self._claim(name, factors)
        has_conv1d: bool | None = False
        if self._config and self._config.fan_in_fan_out:
            has_conv1d = linear.shapes_show_conv1d(self._working, originals)
        for name, factors in originals:
            self._merge_module(name, factors, has_conv1d=has_conv1d)

    def _merge_module(self, name: str, factors: Factors, *, has_conv1d: bool | None) -> None:
        working = self._working
        config = self._config
        parameter = name.rpartition(".")[2]
        if not (config and config.targets_parameter(f"{factors.module.path}.{parameter}")):
            parameter = ""
        if config and config.use_dora and not factors.magnitudes:
            raise RefusedError(f"{config.label} sets use_dora, but {factors.module.path} has no magnitudes.")
        scale = self._settings.scale(factors, linear.rank_of(factors), parameter)
        transposed = factors.embedding
        if not transposed and not parameter:
            transposed = linear.is_conv1d(working, name, factors, has_conv1d=has_conv1d)
        weight, rounding = working.value(name), working.rounding(name)
        if not working.from_adapter.changes(name) or not linear.fits(factors, weight.shape, transposed=transposed):
            node = linear.merge_factors(weight, factors, scale, rounding, transposed=transposed)
        elif factors.magnitudes:  # DoRA's lengths are those of the rows that training saw.
            in_training, exact = working.to_adapter.weight(name, weight), rounding._replace(dtype=FLOAT32)
            node = linear.merge_factors(in_training, factors, scale, exact, transposed=transposed)
            node = working.from_adapter.weight(name, node)
        else:
            factors = linear.rescaled(factors, name, working.from_adapter)
            node = linear.merge_factors(weight, factors, scale, rounding, transposed=transposed)
        self.target.deltas[name] = Delta(factors.up.node, factors.down.node, scale)
        for reached in self._spread(name, shared=self._keeps_tying, with_own_change=self.target.merged):
            working.set(reached, node, _MERGED)
        self._record(factors.keys, "merged into", name)
        if factors.bias:
            self._merge_bias(f"{module_of(name)}.bias", factors.bias, scale)

    def _repeated_in(self, name: str, factors: Factors, placed: _PlacedFactors) -> str | None:
        """The tied embedding's name, if an output head's LoRA factors are only PEFT's copy of the embedding's.

        They are, unless the head has DoRA magnitudes, a bias or another scale.
        """
        embedding = self._mirrored_embedding(name)
        if embedding is None or factors.magnitudes or factors.bias:
            return None
        original = next((other for destination, other in placed if destination == embedding), None)
        if original is None:
            return None
        scales = {self._settings.scale(side, linear.rank_of(side)) for side in (factors, original)}
        return embedding if len(scales) == 1 else None

    def _claim(self, name: str, factors: Factors) -> None:
        """Records which LoRA factors are merged into a weight, and refuses a second pair for the same weight."""
        first = self.target.merged.setdefault(name, factors.down.key)
        if first != factors.down.key:
            raise _collision(first, factors.down.key, name)

    def _merge_bias(self, name: str, addend: AdapterTensor, scale: float) -> None:
        working = self._working
        if name not in working.names:
            raise RefusedError(f"{addend.key} cannot be merged, as the base has no {name}. Serve the adapter unmerged.")
        if working.from_adapter.changes(name):
            vector = cast(linear.one_for_each_output(addend, working.shape(name)[0]), FLOAT32, addend.key)
            addend = addend._replace(node=working.from_adapter.rows(name, vector))
        node = linear.merge_bias(working.value(name), addend, scale, working.rounding(name))
        working.set(name, node, _MERGED)
        self._record([addend.key], "merged into", name)

    def _merge_experts(self, placed: _PlacedFactors) -> None:
        layers: dict[str, list[Factors]] = {}
        for layer, factors in placed:
            layers.setdefault(layer, []).append(factors)
            self._record(factors.keys, "merged into", layer)
        for layer, members in layers.items():
            experts = self.target.experts[layer]
            wrappers = []
            for factors in members:
                if match := EXPERT.fullmatch(factors.module.path):
                    expert = expert_number(match)
                    projection = PROJECTIONS[match["projection"]]
                    expert_factors.add_projection(experts, factors, projection, expert, self._settings)
                else:
                    wrappers.append(factors)
            if wrappers:
                expert_factors.add_parameters(experts, wrappers, self._settings)
            for name, node in experts.results():
                self._claim(name, members[0])
                self._working.set(name, node, _MERGED)


def _landmark(module: Address) -> Address:
    """The name that a base model must have for LoRA to adapt a module: `module.weight`, or its MoE experts' module."""
    if match := EXPERT.fullmatch(module.path):
        return module._replace(path=match["layer"])
    if holds_experts(module.path):
        return module
    return module.child("weight")


def _collision(first: str, second: str, name: str) -> RefusedError:
    return RefusedError(
        f"Both {first} and {second} would go into {name}. Is the adapter for a model with more parts than this base?"
    )

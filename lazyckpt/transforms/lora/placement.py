"""Finds the home of each of an adapter's tensors in one component, and applies it there."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence

from lazyckpt.architectures import Role
from lazyckpt.architectures.experts import EXPERT, PROJECTIONS
from lazyckpt.architectures.names import module_of
from lazyckpt.errors import RefusedError
from lazyckpt.model import key_of
from lazyckpt.transforms.lora import expert_factors, linear
from lazyckpt.transforms.lora.adapter import Adapter, Address, Entry, Factors
from lazyckpt.transforms.lora.experts import find_experts
from lazyckpt.transforms.lora.names import Names
from lazyckpt.transforms.lora.settings import Settings
from lazyckpt.transforms.lora.tying import Vocabulary
from lazyckpt.transforms.lora.weights import Weights

_MERGED = "merged with the adapter"
_MIRROR = "left out, as it repeats what is tied to it in"


class Target:
    """A component that adapters' tensors are applied to."""

    def __init__(self, folder: str, weights: Weights) -> None:
        self.folder, self.weights = folder, weights
        self.vocabulary, self.experts = Vocabulary(weights), find_experts(weights)
        self.merged: dict[str, str] = {}
        """The adapter key that each weight has been merged with."""


class Placement:
    """One scope of an adapter, laid over one component."""

    def __init__(self, target: Target, scope: str, adapter: Adapter, settings: Settings) -> None:
        self.target, self._adapter, self._settings = target, adapter, settings
        self._weights, self._vocabulary, self._config = target.weights, target.vocabulary, settings.config(scope)
        self.fates: dict[str, str] = {}
        known = ChainMap(self._weights.names, dict.fromkeys(target.experts))
        self.names = Names(known, scope, [_landmark(factors.module) for factors in adapter.factors])

    def orphans(self) -> list[tuple[Address, str]]:
        """With its key, each thing that has no home here."""
        factors = [item for item in self._adapter.factors if not self._home(item)]
        others = [*self._adapter.replacements.items(), *self._adapter.token_rows.items()]
        return [
            *((item.module.child("weight"), item.down.key) for item in factors),
            *((address, entry.key) for address, entry in others if self.names.find(address) not in self._weights.names),
        ]

    def apply(self) -> None:
        """In the order of PEFT's forward pass: what replaces a weight, then what is added to it."""
        adapter = self._adapter
        replaced = self._without_mirrors(self._by_home(adapter.replacements))
        for name, (address, entry) in replaced.items():
            self._replace(name, address, entry, replaced.keys())
        rows = self._without_mirrors(self._by_home(adapter.token_rows))
        for name, (address, entry) in rows.items():
            self._replace_rows(name, address, entry, rows.keys())
        homes = [(str(self._home(factors)), factors) for factors in adapter.factors]
        self._merge_modules([(name, factors) for name, factors in homes if name not in self.target.experts])
        self._merge_experts([(name, factors) for name, factors in homes if name in self.target.experts])

    def _home(self, factors: Factors) -> str | None:
        """A weight, or a module of experts."""
        module, find = factors.module, self.names.find
        match = EXPERT.fullmatch(module.path)
        weight = find(module.child("weight"))
        if weight and not (match and match["expert"] is None):
            return weight
        if (layer := find(module._replace(path=match["layer"]) if match else module)) in self.target.experts:
            return layer
        targets = {name.rpartition(".")[2] for name in self._config.target_parameters} if self._config else ()
        found = [name for parameter in targets if (name := find(module.child(parameter)))]
        return found[0] if len(found) == 1 and len(self._weights.shape(found[0])) == 2 else weight

    def _by_home(self, entries: Mapping[Address, Entry]) -> dict[str, tuple[Address, Entry]]:
        homes: dict[str, tuple[Address, Entry]] = {}
        for address, entry in entries.items():
            name = str(self.names.find(address))
            if (first := homes.setdefault(name, (address, entry))[1]) is not entry:
                raise _collision(first.key, entry.key, name)
        return homes

    def _leader(self, name: str) -> str | None:
        """With `ensure_weight_tying`, the tensors for a tied head repeat those for this embedding."""
        return self._vocabulary.leader_of(name) if self._config and self._config.keeps_tying else None

    def _without_mirrors(self, homes: dict[str, tuple[Address, Entry]]) -> dict[str, tuple[Address, Entry]]:
        for name in list(homes):
            if (leader := self._leader(name)) and leader in homes:
                self._record([homes.pop(name)[1].key], _MIRROR, leader)
        return homes

    def _record(self, keys: Sequence[str], fate: str, name: str) -> None:
        self.fates.update(dict.fromkeys(keys, f"{fate} {key_of(self.target.folder, name)}"))

    def _spread(self, name: str, shared: bool, own: Callable[[str], bool]) -> list[str]:
        """The tensors that a change of `name` reaches. One that is `shared` reaches those without their `own`."""
        others = self._vocabulary.sharing(name)
        reached = [other for other in others if shared and not own(other)]
        if reached != others and (self._config is None or self._config.uses_output_head):
            self._vocabulary.part(name)
        return [name, *reached]

    def _replace(self, name: str, address: Address, entry: Entry, replaced: Collection[str]) -> None:
        weights, config = self._weights, self._config
        resizable = self._vocabulary.can_resize(name)
        linear.check_replacement(entry, name, weights.shape(name), weights.dtype(name), resizable)
        # Any other replacement is loaded into the very storage that tied modules share.
        is_copy = config is not None and config.has_own_copy(module_of(address.path)) and not config.keeps_tying
        shared = not is_copy and self._vocabulary.shares_storage(name)
        for reached in self._spread(name, shared, replaced.__contains__):
            weights.set(reached, entry.node, "replaced by the adapter's")
        self._record([entry.key], "replaces", name)

    def _replace_rows(self, name: str, address: Address, entry: Entry, trained: Collection[str]) -> None:
        weights = self._weights
        if self._config is None:
            raise RefusedError(f"Which rows {entry.key} replaces is unknown. Put adapter_config.json beside it.")
        indices = self._config.token_indices(module_of(address.path))
        for reached in self._spread(name, weights.role(name) is not Role.HEAD, trained.__contains__):
            node = linear.replace_rows(weights.value(reached), entry, indices, weights.dtype(reached), reached)
            weights.set(reached, node, "given the adapter's token rows")
        self._record([entry.key], "replaces rows of", name)

    def _merge_modules(self, homes: Sequence[tuple[str, Factors]]) -> None:
        weights, config = self._weights, self._config
        homes = [(name, factors) for name, factors in homes if not self._skip_mirror(name, factors, homes)]
        for name, factors in homes:
            self._claim(name, factors)
        has_conv1d = self._has_conv1d(homes) if config and config.fan_in_fan_out else False
        for name, factors in homes:
            parameter = name.rpartition(".")[2]
            if not (config and config.targets_parameter(f"{factors.module.path}.{parameter}")):
                parameter = ""
            if config and config.use_dora and not factors.magnitudes:
                raise RefusedError(f"{config.label} sets use_dora, but {factors.module.path} has no magnitudes.")
            scale = self._settings.scale(factors, linear.rank_of(factors), parameter)
            transposed = factors.embedding or (not parameter and self._is_conv1d(name, factors, has_conv1d))
            node = linear.merge_factors(weights.value(name), factors, scale, transposed, weights.dtype(name), name)
            for reached in self._spread(name, bool(config and config.keeps_tying), self.target.merged.__contains__):
                weights.set(reached, node, _MERGED)
            self._record(factors.keys, "merged into", name)
            if factors.bias:
                self._merge_bias(f"{module_of(name)}.bias", factors.bias, scale)

    def _skip_mirror(self, name: str, factors: Factors, homes: Sequence[tuple[str, Factors]]) -> bool:
        """Tied factors give both sides one weight, unless their scales or magnitudes differ."""
        leader = self._leader(name)
        original = next((other for home, other in homes if home == leader), None) if leader else None
        if leader is None or original is None or factors.magnitudes or factors.bias:
            return False
        if len({self._settings.scale(side, linear.rank_of(side)) for side in (factors, original)}) > 1:
            return False
        self._record(factors.keys, _MIRROR, leader)
        return True

    def _claim(self, name: str, factors: Factors) -> None:
        if (first := self.target.merged.setdefault(name, factors.down.key)) != factors.down.key:
            raise _collision(first, factors.down.key, name)

    def _merge_bias(self, name: str, addend: Entry, scale: float) -> None:
        weights = self._weights
        if name not in weights.names:
            raise RefusedError(f"{addend.key} cannot be merged, as the base has no {name}. Serve the adapter unmerged.")
        weights.set(name, linear.merge_bias(weights.value(name), addend, scale, weights.dtype(name), name), _MERGED)
        self._record([addend.key], "merged into", name)

    def _has_conv1d(self, homes: Sequence[tuple[str, Factors]]) -> bool | None:
        """What the weights that are not square reveal. PEFT's flag alone does not, as it corrects that per layer."""
        shapes = [
            (factors, self._weights.shape(name))
            for name, factors in homes
            if not factors.embedding and self._weights.role(name) is not Role.HEAD
        ]
        orders = {(linear.fits(factors, shape, True), linear.fits(factors, shape, False)) for factors, shape in shapes}
        return ((True, False) in orders) if ((True, False) in orders) != ((False, True) in orders) else None

    def _is_conv1d(self, name: str, factors: Factors, has_conv1d: bool | None) -> bool:
        shape, role = self._weights.shape(name), self._weights.role(name)
        if role is Role.CONV1D:
            return True
        if has_conv1d is False or role is Role.HEAD or not linear.fits(factors, shape, transposed=True):
            return False
        if has_conv1d is None and linear.fits(factors, shape, transposed=False):
            raise RefusedError(
                f"The adapter's config sets fan_in_fan_out, but nothing shows whether the square {name} is stored "
                "transposed. If it belongs to a plain linear layer, set that flag to false."
            )
        return True

    def _merge_experts(self, homes: Sequence[tuple[str, Factors]]) -> None:
        layers: dict[str, list[Factors]] = {}
        for layer, factors in homes:
            layers.setdefault(layer, []).append(factors)
            self._record(factors.keys, "merged into", layer)
        for layer, members in layers.items():
            experts, wrappers = self.target.experts[layer], []
            for factors in members:
                if match := EXPERT.fullmatch(factors.module.path):
                    expert = int(match["expert"]) if match["expert"] else None
                    projection = PROJECTIONS[match["projection"]]
                    expert_factors.add_projection(experts, factors, projection, expert, self._settings)
                else:
                    wrappers.append(factors)
            if wrappers:
                expert_factors.add_parameters(experts, wrappers, self._settings)
            for name, node in experts.results():
                self._claim(name, members[0])
                self._weights.set(name, node, _MERGED)


def _landmark(module: Address) -> Address:
    """A name that the base has if it has this module, however it stores its experts."""
    if match := EXPERT.fullmatch(module.path):
        return module._replace(path=match["layer"])
    return module if module.path.endswith("experts") else module.child("weight")


def _collision(first: str, second: str, name: str) -> RefusedError:
    return RefusedError(
        f"Both {first} and {second} would go into {name}. Is the adapter for a model with more parts than this base?"
    )

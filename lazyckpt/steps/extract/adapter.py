"""Decides how each parameter goes into a PEFT adapter, and names its tensors as PEFT does.

https://huggingface.co/docs/peft/developer_guides/checkpoint
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazyckpt.architectures import Role
from lazyckpt.architectures.experts import DOWN, GATE, GATE_UP, UP
from lazyckpt.architectures.modules import ModuleClass
from lazyckpt.architectures.names import CAUSAL_CLASS, ancestors_of, is_in_shared_block, leaf_of, module_of
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import same_values
from lazyckpt.graph.views import transpose
from lazyckpt.model import Component
from lazyckpt.steps.extract.fitting import fitted

_PREFIX = "base_model.model."
_WRAPPED = ".base_layer"
_STACKS = (GATE_UP, GATE, UP, DOWN)
_STACK_ENDINGS = tuple(f"experts.{leaf}" for leaf in _STACKS)
_NOT_FITTED = (Role.EMBEDDING, Role.HEAD, Role.ROUTER, Role.SHARED, Role.OTHER)
_ORDER_OF_AXES_SINCE = "0.19.1"  # Earlier releases of PEFT took the axes of fused experts the other way round.


class Parameter(NamedTuple):
    """One parameter, named as transformers loads it, with its values in a fine-tuned model and in its base model."""

    name: str
    stored: str
    """One of the stored weights that it is made of."""
    tuned: Node
    base: Node

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def differs(self) -> bool:
        """Whether the tuned parameter differs from the base's. It reads both until it finds a difference."""
        if self.tuned.dtype is self.base.dtype or self.tuned.dtype not in DENSE_FLOATS:
            return not same_values(self.tuned, self.base)
        return not same_values(cast(self.tuned, FLOAT32, self.name), cast(self.base, FLOAT32, self.name))


class PeftAdapter:
    """The tensors and config of an extracted adapter: LoRA factors for linear weights, and copies of the rest."""

    def __init__(self, component: Component, parameters: Mapping[str, Parameter], rank: int) -> None:
        self._component = component
        self._rank = rank
        self.tensors: dict[str, Node] = {}
        self.fitted: list[str] = []
        self.whole: list[str] = []
        self._target_modules: list[str] = []
        self._target_parameters: list[str] = []
        self._modules_to_save: list[str] = []
        self._wrappers: dict[str, int] = defaultdict(int)
        """How many of PEFT's wrappers lie around each module."""
        self._has_conv1d = False
        self._has_biases = False

        others = defaultdict(list)
        for parameter in parameters.values():
            if self._is_linear(parameter):
                self._fit_linear(parameter)
            elif parameter.name.endswith(_STACK_ENDINGS) and len(parameter.tuned.shape) == 3:
                self._fit_stack(parameter, parameters)
            else:
                others[parameter.module].append(parameter)
        parents = {parent for name in parameters for parent in ancestors_of(name)[:-2]}
        tied = self._tied_modules(parameters)
        for module, members in others.items():
            is_alone = module not in parents and module not in tied and not is_in_shared_block(module)
            self._carry(module, members, can_be_copied=bool(module) and is_alone)

    def _tied_modules(self, parameters: Mapping[str, Parameter]) -> set[str]:
        """The modules with tied weights, to keep out of `modules_to_save`. Without an LM head, all embeddings."""
        ties = self._component.ties.unstored_heads
        tied = {module_of(self._component.modules.loaded(name).names[0]) for name in (*ties, *ties.values())}
        roles = [(self._role(parameter), parameter.module) for parameter in parameters.values()]
        if all(role is not Role.HEAD for role, _ in roles):
            tied.update(module for role, module in roles if role is Role.EMBEDDING)
        return tied

    def _is_linear(self, parameter: Parameter) -> bool:
        modules = self._component.modules
        if len(parameter.tuned.shape) != 2 or not parameter.name.endswith(".weight") or not parameter.tuned.nbytes:
            return False
        if self._role(parameter) in _NOT_FITTED or modules.is_among(parameter.module, modules.facts.read):
            return False
        if leaf_of(parameter.name) in self._component.architecture.refused_by_peft:
            return False
        if not modules.is_known:
            return "emb" not in leaf_of(parameter.name)  # Within a tower, no role tells.
        return modules.class_of(parameter.module) in (ModuleClass.LINEAR, ModuleClass.SUBCLASS, ModuleClass.CONV1D)

    def _role(self, parameter: Parameter) -> Role:
        return self._component.role(self._component.weights[parameter.stored])

    def _fit_linear(self, parameter: Parameter) -> None:
        modules = self._component.modules
        is_conv1d = self._role(parameter) is Role.CONV1D or modules.class_of(parameter.module) is ModuleClass.CONV1D
        self._has_conv1d |= is_conv1d
        self._target_modules.append(parameter.module)
        self._add_factors(parameter, parameter.module, transposed=is_conv1d)

    def _fit_stack(self, parameter: Parameter, parameters: Mapping[str, Parameter]) -> None:
        """Fits LoRA factors to a 3-D tensor of fused experts, and names them as PEFT's `target_parameters` does."""
        place = _STACKS.index(parameter.name.rpartition(".")[2])
        outer = sum(f"{parameter.module}.{leaf}" in parameters for leaf in _STACKS[place + 1 :])
        self._target_parameters.append(parameter.name)
        path = parameter.module + _WRAPPED * outer
        self._add_factors(parameter, path, transposed=self._component.architecture.tells_peft_inputs_first)

    def _add_factors(self, parameter: Parameter, path: str, *, transposed: bool) -> None:
        versions = [parameter.tuned, parameter.base]
        tuned, base = map(transpose, versions) if transposed else versions
        down, up = fitted(parameter.name, tuned, base, self._rank)
        self.tensors[f"{_PREFIX}{path}.lora_A.weight"] = down
        self.tensors[f"{_PREFIX}{path}.lora_B.weight"] = up
        self.fitted.append(parameter.name)
        self._wrappers[parameter.module] += 1

    def _carry(self, module: str, members: list[Parameter], *, can_be_copied: bool) -> None:
        """Stores a module's changed tensors in the adapter in full, under `modules_to_save` where PEFT allows."""
        changed = [parameter for parameter in members if parameter.differs()]
        if changed and can_be_copied and not self._wrappers[module]:
            self._modules_to_save.append(module)
            changed = members
        elif changed and module in self._target_modules:
            self._has_biases = True
        for parameter in changed:
            path = module + _WRAPPED * self._wrappers[module]
            self.tensors[f"{_PREFIX}{path}{parameter.name.removeprefix(module)}"] = parameter.tuned
            self.whole.append(parameter.name)

    def config(self, base_repo: str | None) -> dict[str, Any]:
        """The adapter's PEFT config, whose scale, `lora_alpha / r`, is 1."""
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if CAUSAL_CLASS.fullmatch(self._component.modules.model_class) else None,
            "base_model_name_or_path": base_repo,
            "inference_mode": True,
            "r": self._rank,
            "lora_alpha": self._rank,
            "lora_dropout": 0.0,
            "fan_in_fan_out": self._has_conv1d,
            "bias": "lora_only" if self._has_biases else "none",
            "target_modules": sorted(self._target_modules),
            "modules_to_save": sorted(self._modules_to_save) or None,
        }
        if self._target_parameters:
            config |= {"target_parameters": sorted(self._target_parameters), "peft_version": _ORDER_OF_AXES_SINCE}
        return config

"""The interface of the formats that users can ask `quantize` for."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from lazyckpt.architectures import Role
from lazyckpt.formats.codecs.transposed import Transposed
from lazyckpt.model import Component, Dense, Format

LINEAR_ROLES = (Role.LINEAR, Role.CONV1D, Role.FUSED_EXPERTS, Role.STACKED)
GENERAL_ADVICE = "Choose other weights with include, or another format."


@dataclass(slots=True)
class Candidate(Dense):
    """A dense weight that was chosen for quantization, with its role, such as linear layer or embedding."""

    role: Role = Role.LINEAR


@dataclass(frozen=True)
class Scheme(ABC):
    """A quantization format as the user requests it, such as int4, with options such as `group_size` as fields.

    A keyword-only field is not a user's option: lazyckpt derives it from the model or the target engine.
    """

    name: ClassVar[str]
    default_roles: ClassVar[tuple[Role, ...]] = LINEAR_ROLES
    """The roles of the weights that are quantized when there is no `include`."""
    loadable_roles: ClassVar[tuple[Role, ...]] = (Role.LINEAR,)
    """The roles of the weights that the format's loaders can read quantized."""
    transposes_conv1d: ClassVar[bool] = True
    """Whether a Conv1D weight is encoded as the linear layer that it stands for."""
    own_loader: ClassVar[str | None] = None
    """The loader that the format was made for, and in whose layout the model is written."""

    @classmethod
    def option_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if not field.kw_only]

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names()}

    @abstractmethod
    def make_format(self) -> Format:
        """Builds the `Format` (arithmetic and tensor names) for the requested quantization and its options."""

    @cached_property
    def format(self) -> Format:
        return self.make_format()

    @cached_property
    def _transposed_format(self) -> Format:
        return replace(self.format, codec=Transposed(self.format.codec))

    def format_for(self, weight: Candidate) -> Format:
        if weight.role is Role.CONV1D and self.transposes_conv1d:
            return self._transposed_format
        return self.format

    def alternatives(self) -> Sequence["Scheme"]:
        """The schemes to try, best first, when an option such as the group size was left unset."""
        return [self]

    def for_component(self, component: Component) -> "Scheme":
        """Adapts the scheme to a model's architecture, as mxfp4 has another layout for gpt-oss."""
        return self

    def with_partial_blocks(self) -> "Scheme":
        """A copy of this quantization request that accepts row counts that are no multiple of the block height."""
        return self

    def obstacle(self, weight: Candidate) -> str | None:
        """The reason why this weight cannot be quantized to the format, or None if it can."""
        return self.format_for(weight).codec.obstacle(weight.node.shape)

    def loader_obstacle(self, weight: Candidate) -> str | None:
        """Why inference engines could not load this weight quantized, as with an embedding. None if they can."""
        if weight.role in self.loadable_roles:
            return None
        return f"loaders of {self.name} cannot read {weight.role.value}"

    def advice(self, unfit: Sequence[Candidate]) -> str | None:
        """Suggests an option or format that would hold these matrices, whose shapes do not fit."""
        return None

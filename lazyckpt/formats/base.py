"""What a format provides: a `Scheme` to write it, and a `Quantized` for each weight that is stored in it."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from lazyckpt.formats.architectures import Role
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.model import Component


class Weight(NamedTuple):
    """A dense weight, as it is stored, in bfloat16, float16 or float32."""

    name: str
    node: Node
    role: Role = Role.LINEAR


class Quantized(NamedTuple):
    """One logical weight and the tensors that store it."""

    name: str
    """The name of the dense weight."""
    shape: Shape
    """The shape of the dense weight."""
    format: str
    parts: Mapping[str, Node]
    """By stored name, codes first."""
    decode: Callable[[DType], Node]
    """The dense weight, in any of the dense float types."""
    scheme: "Scheme | None" = None
    """Encodes a new value of this weight into parts of the same names; None for a layout that is only read."""
    companions: tuple[str, ...] = ()
    """Tensors that mean nothing once the weight is dense, such as its activation scale."""


@dataclass(frozen=True)
class Scheme(ABC):
    """A format that can be written. Its fields are the user's options, except those that start with `_`."""

    name: ClassVar[str]
    default_roles: ClassVar[tuple[Role, ...]] = (Role.LINEAR, Role.CONV1D, Role.FUSED_EXPERTS, Role.STACKED)
    """What is chosen when there is no `include`."""

    @classmethod
    def option_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names()}

    def for_component(self, component: Component) -> "Scheme":
        """The layout to use on this architecture, for a format that has several."""
        return self

    def scale_groups(self, names: Iterable[str]) -> list[list[str]]:
        """Partitions the names of weights into those that share a scale, and so must be encoded together."""
        return [[name] for name in names]

    def obstacle(self, weight: Weight) -> str | None:
        """Why the format cannot hold this weight."""
        return None if len(weight.node.shape) == 2 else f"{self.name} holds matrices only"

    def loader_obstacle(self, weight: Weight) -> str | None:
        """Why a loader would not read this weight back. That does not hinder `fake_quantize`."""
        return None if weight.role is Role.LINEAR else f"loaders of {self.name} cannot read {weight.role.value}"

    def advice(self, refused: Sequence[Weight]) -> str:
        """What would work, when none of the chosen weights can be held."""
        return "Choose other weights with include, or another format."

    @abstractmethod
    def encode(self, weights: Sequence[Weight]) -> Iterator[Quantized]:
        """One for each weight, in order. Weights come together because some share a scale."""

    @abstractmethod
    def configure(self, component: Component, quantized: Sequence[str], dense: Sequence[str]) -> Component:
        """Describes the result in its config, given the modules now quantized and those that stay dense."""

    def warnings(self, component: Component, weights: Sequence[Weight]) -> tuple[str, ...]:
        """Known cases where a loader misreads the correct file."""
        return ()


def not_finite(name: str) -> str:
    return f"{name} holds NaN or infinity, which would spoil its scale. Repair the tensor, or exclude it."

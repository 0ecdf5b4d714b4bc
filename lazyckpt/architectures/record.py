"""What can be known of one model type."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from lazyckpt.graph.regions import Shape


class Shaped(Protocol):
    """A tensor or a weight, of which only the shape matters."""

    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True)
class ExpertLayout:
    """How a layer's fused stacks of experts relate to the matrices of single experts."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: bool = False
    """Whether a stack is `[experts, in, out]`."""
    methods: tuple[str, ...] | None = None
    """The only values of `quant_method` under which transformers reads single experts; None if it always does."""

    @property
    def single_only_if_quantized(self) -> bool:
        """Whether a dense model needs stacks, and a quantized one single experts."""
        return bool(self.methods)


@dataclass(frozen=True)
class Architecture:
    """How a model type departs from a plain decoder. The defaults serve for one that is not in the table."""

    model_type: str | None = None

    conv1d: bool = False
    """Whether its linear layers are transformers' Conv1D, which stores `[in, out]`."""
    towers: tuple[str, ...] = ()
    """Where a vision or audio tower starts whose name does not give it away."""
    tied_head: str | None = None
    """The output head that shares the embedding's weight, if that is not `lm_head`."""
    loaded_as: Mapping[str, str] = field(default_factory=dict)
    """Endings of dense linear modules that transformers changes on loading."""

    experts: ExpertLayout | None = None
    """None unless stacks are known to match single experts."""
    stacks_inputs_first: bool = False
    """Whether transformers holds its experts as `[experts, in, out]`."""
    tells_peft_inputs_first: bool = False
    """Whether its code says so, which PEFT goes by."""
    interleaves_gate_and_up: bool = False
    """Whether the outputs of a fused `gate_up_proj` alternate, rather than form two halves."""
    packs_whole_stacks: bool = False
    """Whether its loader reads MXFP4 only as packed stacks of experts."""

    breaks_when_packed: bool = False
    """Whether its code in transformers touches a layer's `weight` while loading, and fails if that is packed."""
    rope_varies_by_layer: bool = False
    config_defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a nested config leaves out, because it equals the default of the config's class."""

    @property
    def tied_heads(self) -> tuple[str, ...]:
        """The linear modules that may be in the model without being in its files."""
        if self.tied_head is None:
            return ("lm_head",)
        return "lm_head", self.tied_head

    def loaded_names(self, modules: Iterable[str]) -> list[str]:
        """The other names that transformers gives to some of these modules."""
        return [
            module.removesuffix(stored) + loaded
            for module in modules
            for stored, loaded in self.loaded_as.items()
            if module.endswith(stored)
        ]

"""The types of the hand-written records that describe a model type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from lazyckpt.graph.regions import Shape

USUAL_STACKS = ("experts.gate_up_proj", "experts.down_proj")


class Shaped(Protocol):
    """A tensor or a weight, of which only the shape matters."""

    @property
    def shape(self) -> Shape: ...


@dataclass(frozen=True)
class ExpertLayout:
    """How an MoE layer's fused 3-D expert tensors map to per-expert matrices: their names and orientation."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    transposed: bool = False
    """Whether a stack is `[experts, in, out]`."""
    methods: tuple[str, ...] | None = None
    """The only values of `quant_method` under which transformers reads single experts; None if it always does."""
    stacks: tuple[str, str] = USUAL_STACKS
    """How the names end of the stack of gate and up matrices, and of the stack of down matrices."""

    @property
    def single_only_if_quantized(self) -> bool:
        """Whether transformers loads this model's experts as separate matrices only from a quantized checkpoint."""
        return self.methods is not None


@dataclass(frozen=True)
class Cycle:
    """A repeating pattern with which loaders fill in a per-layer list that a config leaves out."""

    key: str
    period: int
    usual: Any
    last: Any
    """The item of the last layer in each period."""
    period_key: str = ""
    """The setting that overrides the period, if any does."""


@dataclass(frozen=True)
class Architecture:
    """The traits in which a model type differs from a plain decoder. The defaults suit an unknown type."""

    model_type: str | None = None

    conv1d: bool = False
    """Whether its linear layers are transformers' Conv1D, which stores `[in, out]`."""
    towers: tuple[str, ...] = ()
    """Where a vision or audio tower starts whose name does not give it away."""
    other_tied_heads: tuple[str, ...] = ()
    """The output heads that may share an embedding's weight, besides `lm_head`."""

    experts: ExpertLayout | None = None
    """None unless stacks are known to match single experts."""
    stacks_inputs_first: bool = False
    """Whether transformers holds its experts as `[experts, in, out]`."""
    tells_peft_inputs_first: bool = False
    """Whether its code says so, which PEFT goes by."""
    runs_every_expert: bool = False
    """Whether transformers gives every token to every expert, as zeros where it was not chosen."""
    interleaves_gate_and_up: bool = False
    """Whether the outputs of a fused `gate_up_proj` alternate, rather than form two halves."""
    packs_whole_stacks: bool = False
    """Whether its loader reads MXFP4 only as packed stacks of experts."""

    handled_by_vllm: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Modules whose tensors vLLM's code for this model handles itself, and the only formats that survive that."""

    refused_by_peft: tuple[str, ...] = ()
    """The last parts of the names of linear layers on which PEFT takes no LoRA."""

    layer_cycles: tuple[Cycle, ...] = ()
    derived_layer_lists: tuple[str, ...] = ()
    """The lists that loaders fill in by some other rule, where a config leaves them out."""
    last_layer_type: str | None = None
    """What its config makes the last of `layer_types`, whatever the file says."""
    goes_by_layer_number: bool = False
    """Whether its code treats a layer by its number, in a way that no setting shows."""
    scales_by_depth: bool = False
    """Whether its code scales by the number of layers."""
    text_type: str | None = None
    """For the language model of a multimodal one, the type that computes the same on text, and has a head."""
    text_settings: Mapping[str, Any] = field(default_factory=dict)
    """What that type must be told, since this one always does it."""

    rope_varies_by_layer: bool = False
    config_defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a nested config leaves out, because it equals the default of the config's class."""

    @property
    def tied_heads(self) -> tuple[str, ...]:
        """The names of the output heads that may be tied to an embedding, and so absent from the checkpoint."""
        return "lm_head", *self.other_tied_heads

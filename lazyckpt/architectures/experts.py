"""Mixtures of experts, which are stored either as one matrix for each expert or fused into 3-D stacks."""

import re
from collections.abc import Sequence

from lazyckpt.architectures.record import ExpertLayout

GATE = "gate_proj"
UP = "up_proj"
GATE_UP = "gate_up_proj"
DOWN = "down_proj"
PROJECTIONS = {"w1": GATE, "w3": UP, "w2": DOWN, GATE: GATE, UP: UP, GATE_UP: GATE_UP, DOWN: DOWN}
"""The usual name for each spelling of an expert's matrices."""
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
"""The keys under which configs count a layer's routed experts."""
EXPERT = re.compile(
    rf"(?P<layer>(?:.+\.)?experts)(?:\.(?P<expert>\d{{1,9}}))?\.(?P<projection>{'|'.join(PROJECTIONS)})(?:\.weight)?"
)
"""Matches one expert's matrix, or a stack of them."""

_STACK = re.compile(rf"(?P<layer>(?:.*\.)?experts)\.(?P<projection>{GATE_UP}|{DOWN})")
_ONE_EXPERT = re.compile(r"(?:^|\.)experts\.\d+\.")


def is_expert(name: str) -> bool:
    """Whether a weight or module belongs to one numbered expert."""
    return "experts." in name and _ONE_EXPERT.search(name) is not None


def is_stack(name: str) -> bool:
    """Whether a name is that of transformers' fused stack of experts: `gate_up_proj` or `down_proj`."""
    return name.endswith("_proj") and _STACK.fullmatch(name) is not None


def experts_module(name: str) -> str | None:
    """The module that holds all of a layer's routed experts, if the name lies beneath one."""
    parent, found, _ = f".{name}".rpartition(".experts.")
    if not found:
        return None
    return f"{parent}.experts".removeprefix(".")


def holder_of(name: str, stacks: Sequence[str]) -> str | None:
    """The `experts` module that an MoE tensor belongs to, or None. `stacks` are name suffixes of fused experts."""
    for ending in stacks:
        if name.endswith(f".{ending}"):
            return f"{name.removesuffix(ending)}experts"
    return experts_module(name) if "experts." in name else None


def leaves_of(projection: str, layout: ExpertLayout) -> tuple[str, ...]:
    """The per-expert matrix names within a fused projection: gate and up for `gate_up_proj`, or else down."""
    if projection == DOWN:
        return (layout.down,)
    return layout.gate, layout.up

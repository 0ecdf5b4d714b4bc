"""How vLLM serves each model class, from `vllm.json`, which `python -m tools.vllm_table` writes.

The table speaks of *kinds* of module: a name as vLLM renames it, with `*` in place of each number.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lazyckpt.architectures.configs import Config
from lazyckpt.architectures.record import ExpertLayout

TABLE = Path(__file__).with_name("vllm.json")
LINEAR = "Linear"
EXPERTS = "RoutedExperts"


class Rename(NamedTuple):
    """One renaming rule of vLLM's `WeightsMapper`."""

    where: Literal["pattern", "part", "prefix", "suffix"]
    old: str
    new: str

    def apply(self, name: str) -> str:
        if self.where == "pattern":
            return re.sub(self.old, self.new, name)
        if self.where == "suffix":
            return name.removesuffix(self.old) + self.new if name.endswith(self.old) else name
        if self.where == "prefix" and not name.startswith(self.old):
            return name
        return name.replace(self.old, self.new, 1)


@dataclass(frozen=True)
class LayerKind:
    """One type of layer in vLLM's model, such as `layers.*.qkv_proj`, and the checkpoint modules loaded into it."""

    name: str
    """What vLLM calls it when it looks in the quantization config."""
    sources: Sequence[str]
    """In the order of their rows. For experts, the one module that holds them all."""
    layer_class: str = LINEAR
    quantizable: bool = True
    """Whether vLLM looks in the quantization config at all."""
    only_fp8: bool = False
    """Whether it is always run dense, and so takes either a dense weight or FP8, which vLLM decodes."""
    stray: Literal["fails", "ignored", "decoded"] = "fails"
    """What becomes of a tensor that the layer has no parameter for. `decoded` holds only for FP8 in blocks."""
    splits_source: bool = False
    """Whether its one source is really several matrices, such as a fused query, key and value."""
    parts: Sequence[str] | None = None
    """Its entry of `joins` at the time it is built, if a later part of the model changes that."""
    stored_leaves: Sequence[str] = ()
    """The last parts of its sources' names in a file, if vLLM renames those."""


@dataclass(frozen=True)
class ServedExperts:
    """The names and layouts in which vLLM loads a model's experts."""

    looked_up_as: Sequence[str]
    """The names of an expert's matrices that vLLM seeks in the quantization config."""
    singles: Sequence[Sequence[str]] = ()
    """The names of the gate, up and down matrices under which single experts load, the usual ones first."""
    stacks: Sequence[str] = ()
    """How the names of the two stacks end, where stacks load."""
    transposed: Sequence[bool] = ()
    """The orientations in which they load, the usual one first."""
    mixes: bool = True
    """Whether single experts still load after a stack has."""


@dataclass(frozen=True)
class Served:
    """How vLLM loads one model class. The defaults serve for one that it does not register."""

    name: str | None = None
    renames: Sequence[Rename] = ()
    joins: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Its `packed_modules_mapping`: the names under which a joined layer's parts are sought in the config."""
    layers: Sequence[LayerKind] = ()
    """Empty unless a tiny model of the class was loaded."""
    dropped: Sequence[str] = ()
    """The kinds of module that vLLM does not load."""
    experts: ServedExperts | None = None

    def renamed(self, name: str) -> str:
        for rename in self.renames:
            name = rename.apply(name)
        return name

    @cached_property
    def layers_by_source(self) -> Mapping[str, LayerKind]:
        return {source: layer for layer in self.layers for source in layer.sources}

    @cached_property
    def joined_leaves(self) -> tuple[tuple[str, ...], ...]:
        """The sets of sibling layers that vLLM fuses into one matrix, such as `("q_proj", "k_proj", "v_proj")`."""
        sets = [layer.stored_leaves or layer.sources for layer in self.layers] or list(self.joins.values())
        leaves = [tuple(name.rpartition(".")[2] for name in names) for names in sets if len(names) > 1]
        if self.experts:
            leaves += [tuple(names[:2]) for names in self.experts.singles]
        return tuple(dict.fromkeys(leaves))

    @property
    def expert_stacks(self) -> Sequence[str]:
        return self.experts.stacks if self.experts else ()

    @cached_property
    def expert_layout(self) -> ExpertLayout | None:
        """How the fused expert tensors that vLLM loads map to per-expert matrices. None unless it loads both forms."""
        experts = self.experts
        if experts is None or not experts.singles or not experts.stacks:
            return None
        gate, up, down = experts.singles[0]
        gate_up_stack, down_stack = experts.stacks
        return ExpertLayout(gate, up, down, experts.transposed[0], methods=(), stacks=(gate_up_stack, down_stack))


def served_as(config: Config | None) -> Served:
    """Looks up how vLLM loads a model, by the first class in the config's `architectures` that vLLM supports."""
    classes = (config or {}).get("architectures")
    for name in classes if isinstance(classes, list) else ():
        if isinstance(name, str) and (served := _served(name)):
            return served
    return Served()


@functools.cache
def quantization_methods() -> Sequence[str]:
    """The values of `quant_method` that vLLM knows."""
    methods: list[str] = _entry("quantization methods")
    return methods


@functools.lru_cache(maxsize=32)
def _served(name: str) -> Served | None:
    record = _entry(name)
    if isinstance(record, str):  # It is the same as that of another class.
        record = _entry(record)
    return served_from(name, record) if isinstance(record, dict) else None


def served_from(name: str, record: Config) -> Served:
    """Parses one model class's record in `vllm.json`, which describes how vLLM loads that class's weights."""
    return Served(
        name,
        [Rename(*rule) for rule in record.get("renames", ())],
        record.get("joins", {}),
        [LayerKind(**{"sources": [layer["name"]], **layer}) for layer in record.get("layers", ())],
        record.get("dropped", ()),
        ServedExperts(**record["experts"]) if "experts" in record else None,
    )


def _entry(key: str) -> Any:
    """Reads the value of one top-level key of `vllm.json`, without parsing the rest of the file. None if absent."""
    _, found, rest = TABLE.read_text(encoding="utf-8").partition(f"\n{json.dumps(key)}: ")
    return json.JSONDecoder().raw_decode(rest)[0] if found else None

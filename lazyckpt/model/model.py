"""A whole checkpoint as a value: tensors, configs and side files, and the steps that led to it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from lazyckpt.graph.device import Findings
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType, find_dtype
from lazyckpt.graph.node import Node
from lazyckpt.storage.source import ByteSource

Config: TypeAlias = Mapping[str, Any]

ROOT = ""


def key_of(folder: str, name: str) -> str:
    """How a component's tensor or file is known in the whole checkpoint."""
    return f"{folder}/{name}" if folder else name


@dataclass(frozen=True, eq=False)
class Component:
    """The tensors of one folder and their config. Nothing here is changed in place."""

    tensors: Mapping[str, Node]
    config: Config | None = None
    config_name: str = "config.json"
    stem: str = "model"
    """What the weight files are called, before any shard number."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The safetensors headers' own metadata."""
    config_file: ByteSource | None = None
    """The config as it was read, for as long as it is unchanged."""
    weight_files: Mapping[str, ByteSource] = field(default_factory=dict)
    """The safetensors files and index as they were read, for as long as the tensors are unchanged."""

    def with_tensors(self, tensors: Mapping[str, Node]) -> "Component":
        return self if tensors == self.tensors else replace(self, tensors=tensors, weight_files={})

    def with_config(self, config: Config | None) -> "Component":
        return self if config == self.config else replace(self, config=config, config_file=None)

    def setting(self, *keys: str) -> Any:
        """The first of `keys` that is set, at the top of the config or in its language model's part."""
        config = self.config or {}
        sections = (config, *(config.get(name) for name in ("text_config", "llm_config", "language_config")))
        found = (section.get(key) for section in sections if isinstance(section, dict) for key in keys)
        return next((value for value in found if value is not None), None)

    @property
    def declared_dtype(self) -> DType | None:
        dtype = find_dtype(self.setting("dtype", "torch_dtype"))
        return dtype if dtype in DENSE_FLOATS else None

    def main_dtype(self, ignore: Callable[[str], bool] = lambda name: False) -> DType | None:
        """The dense float type that holds the most elements."""
        counts: Counter[DType] = Counter()
        for name, node in self.tensors.items():
            if node.dtype in DENSE_FLOATS and not ignore(name):
                counts[node.dtype] += node.nbytes // node.dtype.itemsize
        return counts.most_common(1)[0][0] if counts else None


@dataclass(frozen=True, eq=False)
class Step:
    """What one transform did. Tensors are named by their keys before the step."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Plain data that is published with the output: no secret and no local path."""
    actions: Mapping[str, str] = field(default_factory=dict)
    """What happened to each tensor that was changed, renamed, consumed or dropped."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The key under which a tensor lives on, where that differs."""
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """Why a tensor that one might expect to change did not."""
    other_inputs: Mapping[str, str] = field(default_factory=dict)
    """What became of each tensor that came from elsewhere, such as an adapter's."""
    share: float | None = None
    """The share of the model's bytes that the step converted."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    repeatable: bool = True
    """False when the step runs user code, whose result a later run cannot vouch for."""
    conclude: Callable[[Findings], tuple[Mapping[str, Any], tuple[str, ...]]] | None = None
    """After a run, turns what was measured into figures for the report, and warnings."""


@dataclass(frozen=True, eq=False)
class Model:
    components: Mapping[str, Component]
    """By folder. `ROOT` is always present, though a diffusers pipeline has no tensors there."""
    files: Mapping[str, ByteSource] = field(default_factory=dict)
    """Side files, by path."""
    left_behind: Mapping[str, str] = field(default_factory=dict)
    """Why a source file is not carried over."""
    origin: Mapping[str, str] = field(default_factory=dict)
    sources: tuple[ByteSource, ...] = ()
    """Every file whose content decides the output: weights, configs, adapters."""
    local_inputs: tuple[Path, ...] = ()
    """The folders and files that an output must not overlap."""
    source_keys: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    container: object = None
    """What the source's container keeps, so that it can write the same kind of file again."""
    neighbour: Callable[[str], ByteSource | None] = field(default=lambda name: None)
    """Finds a file in the folder that was opened, or beside the file that was."""

    @property
    def root(self) -> Component:
        return self.components[ROOT]

    def items(self) -> Iterator[tuple[str, Node]]:
        for folder, component in self.components.items():
            for name, node in component.tensors.items():
                yield key_of(folder, name), node

    def find(self, key: str) -> Node | None:
        for folder, component in self.components.items():
            prefix = key_of(folder, "")
            if key.startswith(prefix) and key[len(prefix) :] in component.tensors:
                return component.tensors[key[len(prefix) :]]
        return None

    def after(self, step: Step, components: Mapping[str, Component], reading: "Model | None" = None) -> "Model":
        """The model with `components` replaced or added. `reading` is another checkpoint that the step draws on."""
        if reading and reading.steps:  # Its files no longer say what it holds.
            step = replace(step, repeatable=False)
        return replace(
            self,
            components={**self.components, **components},
            steps=(*self.steps, step),
            sources=self.sources + (reading.sources if reading else ()),
            local_inputs=self.local_inputs + (reading.local_inputs if reading else ()),
        )

"""A whole checkpoint as a value: weights, configs and side files, and the steps that led to it."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from lazyckpt.architectures.configs import Config
from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Findings
from lazyckpt.graph.node import Node
from lazyckpt.hazards import Hazard
from lazyckpt.model import configs, marks
from lazyckpt.model.component import Component
from lazyckpt.model.text import TextInterface
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource

if TYPE_CHECKING:
    from lazyckpt.model.channel_scaling import ChannelScaling

ROOT = ""

# Side files that repeat the quantization config, and would mislead a loader if they fell behind it.
_CONFIG_COPIES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
# Mistral ships both of these. The one that goes with the weights that were not opened is a side file.
_OTHER_CONFIGS = ("config.json", marks.PARAMS)

Conclusion: TypeAlias = tuple[Mapping[str, Any], Sequence[str | Hazard]]
"""What a step makes of its measurements: figures for the report, and any warnings and hazards."""


def key_of(folder: str, name: str) -> str:
    """The full name of a tensor or file in a checkpoint: `folder/name`, or just `name` at the root."""
    return f"{folder}/{name}" if folder else name


def _no_file(*name: str) -> None:
    """Finds no file. Unlike a lambda, it can be pickled."""


@dataclass(frozen=True, eq=False)
class Step:
    """The record of one applied transform, such as `quantize`: its options, effect on each tensor, and warnings."""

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
    other_files: Mapping[str, str] = field(default_factory=dict)
    """What became of each file that lay with those tensors."""
    merged_in: tuple["Model", ...] = ()
    """The other models and adapters whose weights went into the result, and whose licences therefore bear on it."""
    share: float | None = None
    """The share of the model's bytes that the step converted."""
    predicted_kl: float | None = None
    """The KL divergence from the dense model that `fit` expects of the formats that it chose."""
    decision: Any = None
    """Plain data on what the step chose by running the model. A finished job keeps it, so that a rerun need not."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """What may surprise the user, and leaves the model right."""
    hazards: tuple[Hazard, ...] = ()
    """What may make the model wrong. `Model.after` adds them to the model's own."""
    repeatable: bool = True
    """False when the step runs user code, whose result a later run cannot vouch for."""
    gives_weights: bool = True
    """False when its result is about the model, and no model itself."""
    conclude: Callable[[Findings], Conclusion] | None = None
    """Judges what was measured, once all is computed and before anything is published."""
    findings_keys: tuple[str, ...] = ()
    """The keys under which a job measures how much of a delta survives this step. They depend on the inputs' paths."""


@dataclass(frozen=True)
class AdapterBase:
    """The model that a LoRA adapter is for. The adapter's tensors are named after its weights, plus these endings."""

    DOWN = ".lora_a"
    UP = ".lora_b"

    config: Mapping[str, Any]
    scales: Mapping[str, float]
    """For each adapted weight, the number by which the product of its factors is multiplied."""


@dataclass(frozen=True)
class TextExtraction:
    """What `text_only` did to a config, for a file format that describes the language model as a part of the whole."""

    whole_config: Config | None
    text_config: Config | None
    hazards: tuple[Hazard, ...] = ()
    """Those that do not concern such a format."""


@dataclass(frozen=True, eq=False)
class Model:
    """A checkpoint as an immutable value: its components, its side files, its sources, and the steps applied so far."""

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
    source_bytes: int = 0
    """The size of the tensors that were opened."""
    source_scaling: "ChannelScaling | None" = None
    """How the channels of the opened weights were scaled, even if a step has undone that since."""
    notes: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    hazards: tuple[Hazard, ...] = ()
    """Those of the source and of the steps that nothing has settled since. Whatever runs the chain refuses them."""
    spare_files: Mapping[str, Callable[[], ByteSource]] = field(default_factory=dict)
    """Opens each file that was left behind as no part of the model, and that `copy` may ask for."""
    linked_configs: tuple[str, ...] = ()
    """The paths of the configs that a link brought in from outside the folder."""
    hidden_repos: Collection[str] = ()
    """The private Hub repos that the output must not name, since its destination is public."""
    is_excerpt: bool = False
    """Whether `select` or `drop` took out weights that the config calls for, so that no whole model was asked for."""
    target: str | None = None
    """The loader that the last `quantize` named."""
    chose_format: bool = False
    """Whether the job decided how weights are quantized, and so answers for the loaders that would misread them."""
    layer_moves: str = ""
    """The indices of each `keep_layers` that gave layers other numbers, as text. Empty if none did."""
    mix: str | None = None
    """The last of llama.cpp's quantized mixes that `quantize` was given, which the saved file states as its type."""
    size_limit: int | None = None
    """The bytes that `fit` allows the weight files together, for as long as any weight is quantized."""
    adapts: AdapterBase | None = None
    """The base of an adapter that was opened with `like`."""
    for_base: Callable[["Model", "Model"], "Model"] | None = None
    """Gives an adapter PEFT's layout for a base, if its file has one that depends on the base's config."""
    container: object = None
    """What the source's container keeps, so that it can write the same kind of file again."""
    extraction: TextExtraction | None = None
    """Set once `text_only` has taken the language model out of a multimodal one."""
    companion: Callable[[], ByteSource | None] = field(default=_no_file)
    """Finds the file that holds this model's vision tower, if its format keeps that in a file of its own."""
    neighbour: Callable[[str], ByteSource | None] = field(default=_no_file)
    """Finds a file in the folder that was opened, or beside the file that was."""
    repo_file: Callable[[str], ByteSource | None] = field(default=_no_file)
    """Finds a file at the top of the Hub repo, if a subfolder of one was opened."""
    listing: Sequence[str] = ()
    """The path of every file in the folder that was opened, or that of the one file."""

    @property
    def root(self) -> Component:
        return self.components[ROOT]

    @property
    def text(self) -> TextInterface:
        """The tokenizer, chat template and stop tokens."""
        return TextInterface(self.files, self.root.config)

    @property
    def recipe(self) -> list[dict[str, Any]]:
        """Each step's name and options, as an output's provenance lists them."""
        return [{"step": step.name, **step.options} for step in self.steps]

    @property
    def findings_keys(self) -> tuple[str, ...]:
        """The `findings_keys` of all steps, in their order."""
        return tuple(key for step in self.steps for key in step.findings_keys)

    @property
    def chain_facts(self) -> list[str]:
        """The model's steps and its input files' locations, as text. They tell two models in one merge apart."""
        return [json.dumps(self.recipe), *(source.label for source in self.sources)]

    @property
    def renames(self) -> list[str]:
        """Each step's old and new tensor names as JSON, for digests: its options do not show a renaming function."""
        return [json.dumps(dict(step.renamed)) for step in self.steps]

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for component in self.components.values() for node in component.tensors.values())

    @property
    def tensor_count(self) -> int:
        return sum(len(component.tensors) for component in self.components.values())

    @property
    def bits_per_weight(self) -> float | None:
        """The average bits for each parameter, scales included. None for a plain copy, or a format that is unknown."""
        if not self.steps or not self.steps[-1].gives_weights:
            return None
        try:
            count = sum(math.prod(one.shape) for part in self.components.values() for one in part.weights.values())
        except RefusedError:
            return None
        return 8 * self.nbytes / count if count else None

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
        """Returns the checkpoint with a transform recorded and its changed `components` (model folders) swapped in.

        `reading` is a second checkpoint that the transform read, such as a LoRA adapter.
        """
        model = replace(self.with_components(components), hazards=self.hazards + step.hazards)
        if reading is None:
            return replace(model, steps=(*self.steps, step))
        if reading.steps:  # Its files no longer say what it holds.
            step = replace(step, repeatable=False)
        return replace(
            model,
            steps=(*self.steps, step),
            hazards=model.hazards + reading.hazards,
            spare_files={**reading.spare_files, **self.spare_files},
            linked_configs=self.linked_configs + reading.linked_configs,
            sources=self.sources + reading.sources,
            local_inputs=self.local_inputs + reading.local_inputs,
        )

    def with_components(self, components: Mapping[str, Component]) -> "Model":
        """Replaces or adds model folders' weights, and updates files such as `hf_quant_config.json` to match."""
        files = dict(self.files)
        left_behind = dict(self.left_behind)
        for folder, after in components.items():
            copies = [key_of(folder, name) for name in _CONFIG_COPIES if key_of(folder, name) in files]
            before = self.components.get(folder)
            for name in _OTHER_CONFIGS:
                path = key_of(folder, name)
                if path in files and before and _decodes_all(before, after):
                    files[path] = _without_quantization(files[path], name)
            if not copies or before is None or not _outdates_copies(before, after):
                continue
            for path in copies:
                if after.quantized:
                    files[path] = _with_dense_modules(files[path], path, after)
                else:
                    del files[path]
                    left_behind[path] = "it describes quantized weights that are gone"
        return replace(self, components={**self.components, **components}, files=files, left_behind=left_behind)


def _outdates_copies(before: Component, after: Component) -> bool:
    if before.holdings is after.holdings or not before.quantized:
        return False
    return before.weights.keys() != after.weights.keys() or before.quantized.keys() != after.quantized.keys()


def _decodes_all(before: Component, after: Component) -> bool:
    return _outdates_copies(before, after) and not after.quantized


def _without_quantization(file: ByteSource, name: str) -> ByteSource:
    try:
        config = read_object(file)
    except RefusedError:  # Then no loader takes it for a description, either.
        return file
    dense = marks.without_params_entry(configs.with_quantization_config(config, {}), name)
    return file if dense == config else json_source(dense, name)


def _with_dense_modules(file: ByteSource, path: str, component: Component) -> ByteSource:
    """ModelOpt's quantization config file, with the component's unquantized modules added to its exclusions."""
    copy = read_object(file)
    section = copy.get("quantization")
    if not isinstance(section, dict):
        return file
    listed = section.get("exclude_modules") or ()
    excluded = list(dict.fromkeys([*listed, *component.dense_modules()]))
    return json_source(copy | {"quantization": section | {"exclude_modules": excluded}}, path)

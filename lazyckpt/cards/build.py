"""One build of a model, as a card's table lists it."""

import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from lazyckpt.containers.safetensors_reader import EXTENSION
from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.errors import RefusedError
from lazyckpt.loaders import LOADERS, Outcome
from lazyckpt.model import Model
from lazyckpt.model.text import pooling_path
from lazyckpt.storage.addresses import HubAddress, is_on_hub

_TAG = re.compile(r"[a-z0-9][a-z0-9_-]{0,40}")


class Evaluated(Protocol):
    """An `Evaluation`, as far as a card needs it."""

    def to_dict(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class Build:
    """One variant of a model: where it lies, how it was made, what loads it, and what was measured. It is published."""

    name: str
    place: str
    """Its folder: a Hub address, or a relative path from any one folder that the whole family shares."""
    files: Mapping[str, int]
    """The size of each file of weights, by its path in that folder."""
    bits_per_weight: float | None = None
    loaders: Mapping[str, str] = field(default_factory=dict)
    """Each loader's outcome, as in `Check.loaders`."""
    recipe: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """The steps, as in `lazyckpt.json`."""
    library: str | None = None
    """The Hub's name for the library that the build is for."""
    tags: Sequence[str] = field(default_factory=list)
    kl: float | None = None
    kl_p99: float | None = None
    top1: float | None = None
    tokens: int | None = None

    def __post_init__(self) -> None:
        if is_on_hub(self.place):
            HubAddress.parse(self.place)
        elif re.match(r"[/~\\]|\w+:[/\\]", self.place) or posixpath.normpath(self.place).split("/")[0] == "..":
            raise RefusedError(f"A build's place is a Hub address or a path within its family, unlike {self.place!r}.")

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def has_own_file(self) -> bool:
        """Whether it is a file that loads by itself, so that other builds can share its folder."""
        return any(not LOADERS[target].reads_folders for target in self.loaders if target in LOADERS)

    def measured(self, evaluation: Evaluated) -> "Build":
        """A copy with the figures of an evaluation. One that is not finite counts as not measured."""
        given = evaluation.to_dict()
        names = ("kl", "kl_p99", "top1", "tokens")
        figures: dict[str, Any] = {name: given[name] if _is_number(given.get(name)) else None for name in names}
        return replace(self, **figures)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Build":
        """The build that `to_dict` described. Refuses any other data."""
        try:
            build = cls(**data)
        except (TypeError, AttributeError) as error:
            raise RefusedError(f"Expected the record of a build: {error}.") from None
        if not build._is_well_formed():
            raise RefusedError(f"The record of the build {build.name!r:.80} has a value of the wrong type.")
        return build

    def _is_well_formed(self) -> bool:
        mappings = isinstance(self.files, dict) and isinstance(self.loaders, dict)
        if not (mappings and isinstance(self.recipe, list | tuple) and isinstance(self.tags, list | tuple)):
            return False
        steps = [step.get("step") if isinstance(step, dict) else None for step in self.recipe]
        texts = [self.name, self.library or "", *self.files, *self.loaders, *self.loaders.values(), *self.tags, *steps]
        figures = [self.bits_per_weight, self.kl, self.kl_p99, self.top1, self.tokens]
        numbers = [*self.files.values(), *(figure for figure in figures if figure is not None)]
        return all(isinstance(text, str) for text in texts) and all(map(_is_number, numbers))


def describe_build(
    model: Model,
    recipe: Sequence[Mapping[str, Any]],
    sizes: Mapping[str, int],
    loaders: Mapping[str, str],
    *,
    name: str,
    place: str,
) -> Build:
    """Describes a model that is written as files of these `sizes`. `loaders` are the verdicts on it, if a folder."""
    files = {path: size for path, size in sizes.items() if path.endswith(EXTENSION) and path not in model.files}
    for loader in LOADERS.values():
        if not files and (own := {path: size for path, size in sizes.items() if loader.reads_file(path)}):
            files, loaders = own, {loader.target: loader.outcome_of_own_file(model).value}
    library = _library(model, loaders)
    method = model.root.quantization_config.get("quant_method")
    tags = [tag for tag in dict.fromkeys([library, str(method or "")]) if tag and _TAG.fullmatch(tag)]
    return Build(name, place, files, model.bits_per_weight, dict(loaders), list(recipe), library, tags)


def _library(model: Model, loaders: Mapping[str, str]) -> str | None:
    """The Hub's name of the library to load a model with: the only one for its kind, or the first that loads it."""
    for target in loaders:
        if LOADERS[target].is_specialist or LOADERS[target].excludes_others:
            return LOADERS[target].library
    if model.root.stem == ADAPTER_STEM:
        return "peft"
    library = next((LOADERS[target].library for target, outcome in loaders.items() if outcome == Outcome.LOADS), None)
    return "sentence-transformers" if library == "transformers" and pooling_path(model.files) else library


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30 and math.isfinite(value)

"""The interface of a loader, and the verdict that it gives on a checkpoint."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple

from lazyckpt.architectures import ExpertLayout
from lazyckpt.errors import RefusedError
from lazyckpt.formats.scheme import Candidate
from lazyckpt.loaders.usage import Example, Usage
from lazyckpt.model import Component, Format, Model


class Outcome(StrEnum):
    """What happens when a loader is given a checkpoint. The worst comes first, as a failure gives no wrong weights."""

    FAILS = "fails"
    WRONG = "loads wrongly"
    UNKNOWN = "unknown"
    LOADS = "loads"


class Problem(NamedTuple):
    """One predicted problem of a loader with a checkpoint. With the outcome `LOADS`, it is only a caution."""

    outcome: Outcome
    cause: str
    """Whole sentences that name the loader and, where there is one, the remedy."""
    is_remark: bool = False
    """Whether it is only a fact about the loader, which `check` reports and a save does not warn of."""


@dataclass(frozen=True)
class Verdict:
    """The predicted problems of one library, such as vLLM, in loading a checkpoint, and their worst outcome."""

    problems: Sequence[Problem]

    @property
    def outcome(self) -> Outcome:
        found = {problem.outcome for problem in self.problems}
        return next((outcome for outcome in Outcome if outcome in found), Outcome.LOADS)

    @property
    def is_bad(self) -> bool:
        return self.outcome in (Outcome.FAILS, Outcome.WRONG)

    @property
    def causes(self) -> list[str]:
        return [problem.cause for problem in self.problems]

    @property
    def warnings(self) -> list[str]:
        """The loading problems to warn the user of when saving: all but mere remarks and unknown outcomes."""
        known = (problem for problem in self.problems if problem.outcome is not Outcome.UNKNOWN)
        return [problem.cause for problem in known if not problem.is_remark]

    @property
    def faults(self) -> list[str]:
        """The causes for which the loader fails or loads wrongly."""
        return [problem.cause for problem in self.problems if problem.outcome in (Outcome.FAILS, Outcome.WRONG)]


class Loader(ABC):
    """What is known of one program that loads checkpoints, such as transformers or vLLM."""

    name: ClassVar[str]
    """The program's name, as its makers spell it."""
    library: ClassVar[str]
    """The Hub's `library_name` for a model that is made for it."""
    is_specialist: ClassVar[bool] = False
    """Whether it alone loads some kind of model. It is then asked about every such model, and no other."""
    excludes_others: ClassVar[bool] = False
    """Whether no other loader reads the formats that it does, so that by default no other is asked about them."""
    reads_folders: ClassVar[bool] = True
    """Whether it is given a folder. Otherwise it has its own kind of file."""
    reads_partial_blocks: ClassVar[bool] = False
    """Whether a matrix's last block of FP8 rows may be short, as some of DeepSeek's are."""

    def __init__(self) -> None:
        # A step judges its result, and the plan then asks again.
        self._judged: weakref.WeakKeyDictionary[Component, list[Problem]] = weakref.WeakKeyDictionary()

    @property
    def target(self) -> str:
        return self.name.lower()

    @abstractmethod
    def reads(self, component: Component, folder: str) -> bool:
        """Whether this library handles this kind of model at all, as diffusers does a UNet but not a language model."""

    @abstractmethod
    def problems(self, component: Component) -> Iterable[Problem]:
        """Predicts what goes wrong, or is unknown, when this library loads one model folder's weights and config."""

    def owns_source(self, model: Model) -> bool:
        """Whether the model is an unmodified file in this loader's own file format, such as llama.cpp's."""
        return False

    def reads_file(self, path: str) -> bool:
        """Whether a file's name is that of this loader's own file format."""
        return False

    def outcome_of_own_file(self, model: Model) -> Outcome:
        """What happens when this loader is given a model that has been prepared for its own file format."""
        return Outcome.UNKNOWN

    def example(self, usage: Usage) -> Example | None:
        """Code that runs a model which this loader loads, for its card. None if no such code is known."""
        return None

    def in_transformers_layout(self, component: Component) -> Component:
        """Gives weights that are in this loader's own layout the names and shapes that their config describes."""
        return component

    def reads_format(self, format: Format) -> bool:
        """Whether the loader supports this quantized format at all."""
        return True

    def obstacle(self, component: Component, weight: Candidate, format: Format) -> str | None:
        """The reason why this loader needs the weight left unquantized, or None if it can read it quantized."""
        return None

    def notes(self, component: Component, format: Format) -> list[str]:
        """Advice for the user on running a model that was just quantized to this format, such as a limit on GPUs."""
        return []

    def joined_sets(self, component: Component, names: Iterable[str]) -> list[list[str]]:
        """The sets of these weights that the loader fuses into one matrix, and that must be quantized alike."""
        return []

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        """Whether this loader can read fused experts once they are split and quantized one matrix at a time."""
        return False

    def components_of(self, model: Model) -> list[Component]:
        return [component for folder, component in model.components.items() if self.reads(component, folder)]

    def refusal_of_dense_experts(self, component: Component, format: Format) -> str | None:
        """The error message for a target that cannot read quantized experts, or None to leave them dense."""
        return None

    def judge(self, model: Model) -> Verdict:
        components = self.components_of(model)
        if not components:
            return Verdict([Problem(Outcome.UNKNOWN, f"No config describes this as a model for {self.name}.")])
        return Verdict([problem for component in components for problem in self._problems_of(component)])

    def _problems_of(self, component: Component) -> list[Problem]:
        if component not in self._judged:
            try:
                self._judged[component] = list(self.problems(component))
            except RefusedError as error:
                return [Problem(Outcome.UNKNOWN, str(error))]
        return self._judged[component]

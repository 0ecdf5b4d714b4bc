"""vLLM."""

from collections.abc import Iterable, Iterator

from lazyckpt.architectures import ExpertLayout
from lazyckpt.architectures.names import joined_sets
from lazyckpt.errors import some
from lazyckpt.loaders.loader import Loader, Outcome, Problem
from lazyckpt.model import ROOT, Component, Format


class Vllm(Loader):
    name = "vLLM"

    def reads(self, component: Component, folder: str) -> bool:
        return folder == ROOT and component.setting("model_type") is not None

    def reads_single_experts(self, component: Component, layout: ExpertLayout, format: Format) -> bool:
        return True

    def joined_sets(self, component: Component, names: Iterable[str]) -> list[list[str]]:
        return joined_sets(names)

    def problems(self, component: Component) -> Iterator[Problem]:
        yield Problem(Outcome.UNKNOWN, "It is not known whether vLLM serves this model.")
        if component.quantization_config:
            yield from _joined_problems(component)


def _joined_problems(component: Component) -> Iterator[Problem]:
    formats = {name: weight.format.codec for name, weight in component.quantized.items()}
    for names in joined_sets(component.weights):
        if len({formats.get(name) for name in names}) > 1:
            yield Problem(Outcome.FAILS, f"{some(names, 6)} differ in format, though vLLM joins them into one matrix.")
            return

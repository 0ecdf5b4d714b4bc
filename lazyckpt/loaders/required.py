"""Finds single weights that are missing or misshapen, from headers and the table of what transformers builds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lazyckpt.architectures.configs import language_setting
from lazyckpt.architectures.experts import EXPERT_COUNTS
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import LAYER, is_in_tower, is_numbered, module_of, unsplit, weight_name_of
from lazyckpt.architectures.record import Shaped
from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.sizes import is_size
from lazyckpt.errors import RefusedError
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.loaders.llama_cpp import missing_by_records
from lazyckpt.model import Component

_EXPERTS = ".experts."


def mismatches_in(component: Component) -> tuple[list[str], list[str]]:
    """Lists the weights that a checkpoint lacks, and describes those whose shape contradicts its config."""
    modules = component.modules
    counts = (modules.stated(modules.config_key(key)) for key in modules.facts.stacks.values())
    if not component.setting("architectures") or not any(map(is_size, counts)) or modules.has_remote_code:
        return [], []
    try:
        weights: Mapping[str, Shaped] = component.weights if component.quantization_config else component.tensors
    except RefusedError:  # Nor can anyone tell which tensors make a weight.
        return [], []
    names = [name for name in weights if _EXPERTS not in name]
    stored = _Stored(component, weights, names)
    missing = [*stored.missing(), *_missing_experts(component, weights)]
    return missing or missing_by_records(component, weights, names), stored.misshapen


class _Stored:
    """An index of which layers store each kind of module, used to find missing and misshapen weights."""

    def __init__(self, component: Component, weights: Mapping[str, Shaped], names: Sequence[str]) -> None:
        self._modules = modules = component.modules
        self._numbers: defaultdict[str, set[str]] = defaultdict(set)
        self.misshapen: list[str] = []
        for alike in modules.by_kind([name for name in names if not name.endswith("bias")]):
            weight_name = unsplit(weight_name_of(alike[0]))
            loaded = modules.loaded(weight_name)
            for module in map(module_of, loaded.names):
                layers = (LAYER.match(name) for name in (alike if len(alike) > 1 else [f"{module}."]))
                self._numbers[modules.kind(module)].update(layer["number"] if layer else "" for layer in layers)
            axes = modules.facts.required.get(modules.kind(module_of(loaded.names[0])))
            if axes and loaded.operation is Operation.RENAME and alike[0] == weight_name:
                self.misshapen += _misshapen(component, {name: weights[name] for name in alike}, axes)

    def missing(self) -> Iterator[str]:
        modules = self._modules
        facts = modules.facts
        layers: defaultdict[str, set[str]] = defaultdict(set)
        for kind, numbers in self._numbers.items():
            layers[kind.partition(".*.")[0]] |= numbers
        # A file may hold a tied pair under either name.
        shared = {source for copy, source in facts.ties.items() if modules.is_tied and copy in self._numbers}
        for kind in facts.required:
            if "*" in kind:
                stack = kind.partition(".*.")[0]
                count = modules.stated(modules.config_key(facts.stacks.get(stack, "")))
                lacking = sorted(map(int, layers[stack] - self._numbers[kind] - {""}))
                numbered = (kind.replace("*", str(n)) for n in lacking if not is_size(count) or n < count)
                yield from (modules.full_name(f"{module}.weight") for module in numbered)
            elif modules.model_class == facts.model_class and not self._numbers[kind] and kind not in shared:
                yield modules.full_name(f"{kind}.weight")


def _misshapen(component: Component, alike: Mapping[str, Shaped], axes: Sequence[str]) -> Iterator[str]:
    expected = [_size_of(component.modules, axis) for axis in axes]
    for name, weight in alike.items():
        shape = weight.shape
        if shape == (0,) or (len(shape) == len(expected) and _agree(shape, expected)):
            continue
        holds_codes = not component.quantization_config and component.tensors[name].dtype not in DENSE_FLOATS
        if not holds_codes and not (is_numbered(name) and component.roles.is_draft(name)):
            sizes = ", ".join(str(size or "any") for size in expected)
            yield f"{name} is {list(shape)}, not [{sizes}]"


def _agree(shape: Iterable[int], expected: Iterable[int | None]) -> bool:
    return all(size in (None, extent) for extent, size in zip(shape, expected, strict=True))


def _size_of(modules: Modules, axis: str) -> int | None:
    """The size that the config implies for one axis of a weight. None if it is unstated or varies by layer."""
    factors = [int(key) if key.isdigit() else modules.stated(modules.config_key(key)) for key in axis.split()]
    varies = any(modules.stated(f"{key.rpartition('.')[0]}.per_layer_config".lstrip(".")) for key in axis.split())
    return math.prod(factors) if factors and all(map(is_size, factors)) and not varies else None


def _missing_experts(component: Component, names: Iterable[str]) -> Iterator[str]:
    """Finds the matrices that some of the language model's experts lack, where experts are stored one by one."""
    count = language_setting(component.config, *EXPERT_COUNTS)
    if not is_size(count) or count > 10_000:
        return
    parts = (name.partition(_EXPERTS) for name in names if name.endswith(".weight"))
    found = Counter((parent, rest.partition(".")[2]) for parent, _, rest in parts if rest[:1].isdigit())
    # A vision encoder's experts have a count of their own, which may differ from layer to layer.
    if short := [(parent, leaf) for (parent, leaf), seen in found.items() if seen < count and not is_in_tower(parent)]:
        stored = set(names)
        expected = (f"{parent}{_EXPERTS}{number}.{leaf}" for parent, leaf in short for number in range(count))
        yield from (name for name in expected if name not in stored and not component.modules.unknown_types)

"""Every use of transformers' private parts: building a model without weights, and its loader's conversions."""

import copy
import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lazyckpt.errors import RefusedError

_TESTED_VERSION = "5.27"

transformers: Any = importlib.import_module("transformers")


@contextmanager
def _explaining_version_errors() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        raise RefusedError(
            f"lazyckpt cannot drive the loader of transformers {transformers.__version__} ({error}). "
            f"It is tested with {_TESTED_VERSION}: pip install 'transformers=={_TESTED_VERSION}.*'"
        ) from error


def without_weights(model_class: Any, config: Any) -> Any:
    """A float32 model whose parameters are on the meta device. Its experts run one by one."""
    with _explaining_version_errors():
        build = model_class._from_config
    with torch.device("meta"):
        model = build(config, dtype=torch.float32, experts_implementation="eager")
    return model.eval().requires_grad_(requires_grad=False)


def compute_buffers(model: Any, device: torch.device) -> None:
    """Gives values to the buffers that no checkpoint holds, such as rotary frequencies."""
    with _explaining_version_errors():
        model._move_missing_keys_from_meta_to_device(set(), None, None, None)
        for owner in model.modules():
            if isinstance(owner, transformers.PreTrainedModel):
                _initialise_buffers(owner, owner, device)


def _initialise_buffers(owner: Any, module: Any, device: torch.device) -> None:
    """Recursively computes non-persistent buffers with `owner._init_weights`, skipping nested sub-models."""
    names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    if names:
        owner._init_weights(module)
    for name in names:
        module._buffers[name] = module._buffers[name].to(device)
    for child in module.children():
        if not isinstance(child, transformers.PreTrainedModel):
            _initialise_buffers(owner, child, device)


@dataclass
class Route:
    """How transformers loads one parameter: the checkpoint tensors it comes from, and the converter, if any."""

    parameter: str
    """The parameter's name, or the first one's if the tensors make several."""
    converter: Any = None
    """transformers' weight converter. None if the one stored tensor is the parameter."""
    patterns: dict[str, str | None] = field(default_factory=dict)
    """For each stored tensor, in the loader's order, the pattern of the converter that it matched."""

    def parameters(self) -> list[str]:
        if self.converter is None:
            return [self.parameter]
        with _explaining_version_errors():
            first, *others = self.converter.target_patterns
        return [self.parameter, *(self.parameter.replace(first, other) for other in others)]

    def convert(self, model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts stored tensors to parameters, by name. Given one expert's tensors, it gives a stack of one."""
        if self.converter is None:
            (tensor,) = stored.values()
            return {self.parameter: tensor}
        with _explaining_version_errors():
            converter = copy.deepcopy(self.converter)
            for name, tensor in stored.items():
                converter.add_tensor(self.parameter, name, self.patterns[name], tensor)
            converted = converter.convert(self.parameter, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


def routes_of(model: Any, stored_names: Iterable[str]) -> dict[str, Route]:
    """Maps each parameter and buffer to the checkpoint tensors that transformers' loader would fill it from."""
    state = model.state_dict()
    routes: dict[str, Route] = {}
    with _explaining_version_errors():
        loading: Any = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
        renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in sorted(stored_names, key=loading.dot_natural_key):
            parameter, pattern = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
            if parameter not in state and name in state:
                parameter, pattern = name, None
            if parameter in state:
                route = routes.setdefault(parameter, Route(parameter, by_pattern.get(pattern)))
                route.patterns[name] = pattern
    return {parameter: route for route in routes.values() for parameter in route.parameters()}

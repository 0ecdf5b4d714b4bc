"""Tells an adapter from a model, for the steps that would take its factors for weights."""

import re

from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.model import Component

_FACTOR = re.compile(r"\.lora_(?:A|B|down|up|embedding_A|embedding_B|a|b)\b")


def is_adapter(component: Component) -> bool:
    return component.stem == ADAPTER_STEM or any("lora_" in name and _FACTOR.search(name) for name in component.tensors)

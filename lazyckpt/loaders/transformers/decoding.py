"""When transformers decodes compressed-tensors' weights: at the first call of the model's `forward`, or while loading.

The first is its default, and fails wherever a layer is used before that call. `dequantize` in the config asks for the
second. It costs no more memory, since the weights end up dense either way. vLLM ignores that key.
"""

from collections.abc import Iterator

from lazyckpt.architectures import Role
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.transformers_table import EVERY_LAYER
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD, Groups
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.loaders.transformers.families import Family, family_of
from lazyckpt.model import Component, Model

SENTENCE_MODULES = "modules.json"
"""The file that makes a folder a model of sentence-transformers, whose `encode` goes around transformers' hook."""
_KEY = "dequantize"


def decodes_while_loading(component: Component) -> bool:
    """Whether the config has transformers decode compressed-tensors' weights as it loads them."""
    entry = component.quantization_config
    return entry.get("quant_method") == METHOD and (entry.get(_KEY) is True or entry.get("run_compressed") is False)


def is_called_in_parts(modules: Modules) -> bool:
    """Whether `generate` or the like calls submodules directly, before the model's own `forward` has run."""
    return modules.facts.bypasses_forward or modules.stated("is_encoder_decoder") is True


def is_best_decoded_early(modules: Modules) -> bool:
    """Whether a model should be decoded while loading, as a text encoder for sentence-transformers must."""
    return is_called_in_parts(modules) or modules.facts.model_class.endswith("ForMaskedLM")


def with_decoding_settled(model: Model, component: Component) -> Component:
    """Sets `dequantize` in a compressed-tensors config if transformers must decode on loading, else removes it."""
    entry = component.quantization_config
    if entry.get("quant_method") != METHOD:
        return component
    plain = {key: value for key, value in entry.items() if key != _KEY}
    is_wanted = is_best_decoded_early(component.modules) or SENTENCE_MODULES in model.files
    if _has_one_format(component) and (is_wanted or _cannot_hold_packed(component) or _has_quantized_tower(component)):
        return component.with_quantization_config(plain | {_KEY: True})
    return component.with_quantization_config(plain)


def problems(component: Component) -> Iterator[Problem]:
    """Reports where transformers would dequantize compressed-tensors weights wrongly, or too late."""
    if decodes_while_loading(component) and not _has_one_format(component):
        yield Problem(
            Outcome.WRONG,
            "The config has transformers decode the weights while loading, which it does by one group for all of "
            "them. Use one format.",
        )
    if is_called_in_parts(component.modules) or _has_quantized_tower(component):
        yield from late_decoding_problems(component, "transformers' generate, or the call in its place,")


def late_decoding_problems(component: Component, caller: str) -> Iterator[Problem]:
    """Reports a failure if `caller`, such as `generate`, would run layers that are still compressed."""
    if component.quantization_config.get("quant_method") != METHOD or decodes_while_loading(component):
        return
    remedy = "Use one format."
    if _has_one_format(component):
        remedy = f"Load it with CompressedTensorsConfig({_KEY}=True), or dequantize it and quantize it again."
    yield Problem(Outcome.FAILS, f"{caller} runs this model's layers before they are decoded, and fails. {remedy}")


def _has_one_format(component: Component) -> bool:
    return len(Groups(component.quantization_config).by_name) == 1


def _cannot_hold_packed(component: Component) -> bool:
    facts = component.modules.facts
    is_unpackable = facts.unpackable or EVERY_LAYER in facts.unreadable.get(Family.PACKED, ())
    return is_unpackable and any(family_of(weight.format) is Family.PACKED for weight in component.quantized.values())


def _has_quantized_tower(component: Component) -> bool:
    """Whether a vision or audio tower is quantized. `generate` runs it before the model's `forward`."""
    if not any(key.endswith("_config") and "quantiz" not in key for key in component.config or {}):
        return False
    weights = component.quantized
    samples = (weights[names[0]] for names in component.modules.by_kind(weights))
    return any(component.role(weight) is Role.TOWER for weight in samples)

"""`text_only`: the language model of a multimodal one, as a model of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from lazyckpt.architectures import Role
from lazyckpt.architectures.names import ending_of
from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.text_models import PROCESSOR_FILES, NoTextClassError, TextModel
from lazyckpt.errors import RefusedError
from lazyckpt.graph.collector import collector_paused
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.loaders.output import refuse_misfit_for_target
from lazyckpt.model import ROOT, Component, Dense, Model, Step, Weight
from lazyckpt.model.model import TextExtraction
from lazyckpt.model.text import PROCESSOR_TEMPLATE, TEMPLATE, TextInterface
from lazyckpt.steps.edit.language_model import editable_language_model
from lazyckpt.storage.source import ByteSource, MemorySource


@collector_paused()
def text_only(model: Model) -> Model:
    root = editable_language_model(model, "text_only")
    try:
        text = TextModel(root.modules, root.config or {}, is_tied=bool(root.ties.unstored_heads))
        new_names = {name: text.stored_name(name) for name in root.weights}
    except NoTextClassError as error:
        return _without_towers(model, Hazard(Risk.UNLOADABLE, str(error), "Save it for llama.cpp, or keep it whole."))
    if root.naming and not root.naming.loads(text.config):
        raise RefusedError(f"text_only: {root.naming.label} has no {text.config['model_type']}. {root.naming.remedy}")
    weights: list[Weight] = []
    renamed = {}
    actions: dict[str, str] = {}
    moves: dict[str, str] = {}
    for name, weight in root.weights.items():
        new_name = new_names[name]
        if new_name is None:
            actions |= dict.fromkeys(weight.tensors(), "dropped")
            continue
        moved = replace(weight, name=new_name)
        if root.modules.loaded(name).operation is Operation.REARRANGE:
            weights += _single_experts(moved, root, name)
            actions[name] = "split into single experts"
            continue
        weights.append(moved)
        if new_name != name:
            renamed[name] = new_name
            moves |= dict(zip(weight.tensors(), moved.tensors(), strict=True))
    if not any(weight.name.startswith(text.base) for weight in weights):
        raise RefusedError(f"text_only: no tensor has a name that a {root.modules.model_type} model's text part has.")
    actions |= {old: f"renamed to {new}" for old, new in moves.items()}

    # The weights are sorted by the old config, and their new names judged by the new one.
    result = root.with_config(text.config).with_quantization_config(root.quantization_config)
    result = result.with_weights(weights, renamed)
    left_behind = {path: "it is for images or sound" for path in model.files if path in PROCESSOR_FILES}
    files = {path: file for path, file in model.files.items() if path not in left_behind}
    model = replace(model, files=files | _template(model.files), left_behind={**model.left_behind, **left_behind})
    model = replace(model, extraction=TextExtraction(root.config, result.config))
    if result.quantized:
        refuse_misfit_for_target(model.with_components({ROOT: result}), model.target)
    notes = (f"The result is a {text.model_class}.",)
    return model.after(Step("text_only", {}, actions, moves, notes=notes), {ROOT: result})


def _without_towers(model: Model, hazard: Hazard) -> Model:
    """Drops the towers' weights, and keeps the names and config, for a language model that has no class of its own."""
    root = model.root
    kept: list[Weight] = []
    actions: dict[str, str] = {}
    for name, weight in root.weights.items():
        # Norms and vectors have no role, so ask about a linear layer in the same module.
        if root.roles.of(f"{name.removesuffix('.weight')}.linear.weight", (1, 1)) is Role.TOWER:
            actions |= dict.fromkeys(weight.tensors(), "dropped")
        else:
            kept.append(weight)
    result = root.with_weights(kept)
    model = replace(model, extraction=TextExtraction(result.config, result.config, (hazard,)))
    return model.after(Step("text_only", {}, actions, hazards=(hazard,)), {ROOT: result})


def _single_experts(stack: Weight, root: Component, name: str) -> Iterator[Weight]:
    """Splits a multimodal model's fused, transposed experts into one matrix each, for the text-only class to load."""
    found = root.expert_stack(name)
    if found is None:
        raise RefusedError(
            f"text_only: transformers rearranges {name} on loading, in a way that lazyckpt cannot follow."
        )
    start = stack.name.removesuffix(ending_of(name))
    for single, node in found.matrices.items():
        yield Dense(start + ending_of(single), node)


def _template(files: Mapping[str, ByteSource]) -> dict[str, ByteSource]:
    """Copies a processor's chat template to where the tokenizer reads it, unless the tokenizer has its own."""
    text = TextInterface(files)
    if PROCESSOR_TEMPLATE not in files or TEMPLATE in files or text.tokenizer_config.get("chat_template"):
        return {}
    if not isinstance(text.template, str):
        return {}
    return {TEMPLATE: MemorySource(text.template.encode(errors="replace"), TEMPLATE)}

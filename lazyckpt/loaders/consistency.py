"""Finds where a component's tensors contradict its config, so that any loader would make up or ignore weights.

It goes by stored names and shapes, and so works for formats that cannot be decoded.
"""

import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from lazyckpt.architectures import drafts
from lazyckpt.architectures.configs import language_setting, multi_token_layer_count
from lazyckpt.architectures.modules import Modules
from lazyckpt.architectures.names import LAYER, WRAPPER, is_numbered, module_of
from lazyckpt.architectures.settings import rope_conflicts
from lazyckpt.architectures.sizes import is_size, read_sizes
from lazyckpt.errors import some
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.loaders import FOLDER_LOADERS
from lazyckpt.loaders.required import mismatches_in
from lazyckpt.model import Component, Config, Model
from lazyckpt.model.text import pooling_path

_LAYERS_NAME = re.compile(r"(?:^|\.)(?:layers|layer|blocks|block|h)$")
_TRAINING_WRAPPER = re.compile(rf"^module\.|{WRAPPER.pattern}")
_ADAPTER_PART = re.compile(r"\.(?:lora_[AB]|lora_embedding_[AB]|modules_to_save)\.")
_RESTORE = (
    "Is a file missing? If these are a run's trained weights alone, take the rest from its base with like (--like)."
)
_SET = "If the weights are right, correct the config with with_config (--set)."

Layers: TypeAlias = dict[int, str]
"""For each number in a stack, the name of one of that layer's tensors."""


class Contradiction(NamedTuple):
    """One way in which the tensors disagree with the config, and its remedy."""

    cause: str
    remedy: str
    is_absence: bool = False
    """Whether tensors are missing, which `select` or `drop` may have asked for."""

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


# A step may ask about its result, and the plan then asks again.
_FOUND: weakref.WeakKeyDictionary[Component, list[Contradiction]] = weakref.WeakKeyDictionary()


def contradictions(model: Model) -> list[Contradiction]:
    """Finds where a checkpoint's tensors contradict its config, such as missing layers or a wrong vocabulary size."""
    found = []
    for folder, component in model.components.items():
        if component.tensors and component.config_name == "config.json" and component.setting("model_type"):
            if component not in _FOUND:
                usual = component
                for loader in FOLDER_LOADERS:
                    usual = loader.in_transformers_layout(usual)
                _FOUND[component] = list(_contradictions(as_loaded(model, usual)))
            prefix = f"In {folder}/: " if folder else ""
            found += [each._replace(cause=prefix + each.cause) for each in _FOUND[component]]
    return found


def as_loaded(model: Model, component: Component) -> Component:
    """Changes a sentence-transformers model's config to name the headless base class, which is what loads."""
    if not pooling_path(model.files):
        return component
    stem, has_head, _ = component.modules.model_class.rpartition("For")
    prefix = component.modules.facts.base
    if not has_head or any(name.startswith(prefix) for name in component.tensors):
        return component
    return component.with_config({**(component.config or {}), "architectures": [f"{stem}Model"]})


def _contradictions(component: Component) -> Iterator[Contradiction]:
    config = component.config or {}
    yield from (Contradiction(cause, remedy) for cause, remedy in rope_conflicts(config))
    if wrapped := _wrapped_names(component):
        yield wrapped
        return  # Every weight would be missing too.
    yield from _empty_weights(component)
    modules = component.modules
    if modules.facts.irregular:  # Its loader renumbers layers, or cuts tensors down.
        return
    yield from _layers(component, config)
    if drafts.is_head(config) or drafts.has_fusion_layer(component.tensors):
        return
    yield from _single_weights(component)
    if any(modules.stated(key) for key, _ in modules.facts.rows.values()):
        yield from _vocabulary(component)
        yield from _missing_heads(component)
    elif not drafts.other_than_decoder(config, ()):  # Only of a decoder can it be guessed which tensors are meant.
        yield from _guessed_vocabulary(component, config)


def _wrapped_names(component: Component) -> Contradiction | None:
    """Finds tensor names that still have a training wrapper's prefix, such as DDP's `module.` or PEFT's."""
    for name in component.tensors:
        if "base_" in name and (name.startswith("base_model.model.") or ".base_layer." in name):
            return _peft_names(component.tensors)
        if (name.startswith("module.") or "._" in name or name[0] == "_") and (found := _TRAINING_WRAPPER.search(name)):
            return Contradiction(
                f"Names such as {name} keep the {found[0]} that training put there. Loaders do not find these weights, "
                "and fill in random ones.",
                "Take it off with rename (--rename), or name the model that was trained with like (--like BASE).",
            )
    return None


def _peft_names(names: Iterable[str]) -> Contradiction:
    trained = some(filter(_ADAPTER_PART.search, names), 2)
    held = f"the adapter's weights, such as {trained}, apart from its base's" if trained else "PEFT's names"
    return Contradiction(
        f"This checkpoint holds {held}. Loaders do not find weights under PEFT's names, and fill in random ones.",
        "Name the model that was trained with like (--like BASE), which merges the adapter.",
    )


def _empty_weights(component: Component) -> Iterator[Contradiction]:
    if empty := [name for name, node in component.tensors.items() if node.shape == (0,) and name.endswith("weight")]:
        yield Contradiction(
            f"{some(empty)} holds no values, so the model cannot be loaded.",
            "A trainer that shards its weights saves them so. Convert its ranks' files, or have it gather them first.",
        )


def _single_weights(component: Component) -> Iterator[Contradiction]:
    missing, misshapen = mismatches_in(component)
    if missing:
        cause = f"There is no tensor for {some(missing)}. Loaders fill in random weights, or fail."
        yield Contradiction(cause, _RESTORE, is_absence=True)
    if misshapen:
        yield Contradiction(f"Loaders fail on shapes that are not the config's: {some(misshapen)}.", _SET)


def _no_head(name: str) -> Contradiction:
    return Contradiction(
        f"There is no output head, such as {name}, and the config does not tie it to the embedding. "
        "Loaders fill in a random one, or fail.",
        "If it was tied, say so with with_config (--set tie_word_embeddings=true).",
        is_absence=True,
    )


def _other_rows(name: str, rows: int, key: str, size: int) -> Contradiction:
    return Contradiction(f"{name} has {rows} rows, but the config's {key} is {size}, so loaders fail.", _SET)


def _layers(component: Component, config: Config) -> Iterator[Contradiction]:
    modules = component.modules
    stacks = _stacks(component)
    counts = _stated_counts(modules, stacks) or _guessed_count(config, stacks)
    for stack, layers in sorted(stacks.items()):
        if stack not in counts and (modules.is_known or not _LAYERS_NAME.search(stack)):
            continue  # In some lists, not every member has a tensor.
        count = counts.get(stack, max(layers) + 1)
        missing = (f"{stack}.{number}" for number in range(min(count, 10_000)) if number not in layers)
        if names := some(missing):
            cause = f"The model has {count} layers, but no tensor of {names}. Loaders fill in random weights, or fail."
            yield Contradiction(cause, _RESTORE, is_absence=True)
        first_unknown = count + multi_token_layer_count(config)
        if extra := [f"{stack}.{number}" for number in sorted(layers) if number >= first_unknown]:
            cause = f"The config counts {count} layers, so loaders ignore {some(extra)}, or fail."
            yield Contradiction(cause, f"{_SET} If not, leave those out with drop (--drop).")


def _stacks(component: Component) -> dict[str, Layers]:
    """Finds the model's lists of layers, such as `model.layers`, and the layer numbers stored in each."""
    stacks: dict[str, Layers] = {}
    layer = None
    for name in component.tensors:
        if layer and name.startswith(layer):  # A layer's tensors are mostly neighbours.
            continue
        if found := LAYER.match(name):
            layer = found[0]
            stacks.setdefault(found["stack"], {})[int(found["number"])] = name
    return stacks


def _stated_counts(modules: Modules, stacks: Mapping[str, Layers]) -> dict[str, int]:
    """The number of layers that the config states for each list of layers, where its key is known."""
    homes: dict[str, list[str]] = {}
    for stack, layers in stacks.items():
        number, sample = next(iter(layers.items()))
        loaded = modules.short_name(modules.loaded(sample).names[0])
        homes.setdefault(loaded.partition(f".{number}.")[0], []).append(stack)
    counts = {}
    for loaded, (stack, *others) in homes.items():
        key = modules.facts.stacks.get(loaded)
        if key and not others and is_size(count := modules.stated(key)):
            counts[stack] = count
    return counts


def _guessed_count(config: Config, stacks: Iterable[str]) -> dict[str, int]:
    """Guesses which list of layers, such as `model.layers`, the config's `num_hidden_layers` counts."""
    decoders = [stack for stack in stacks if drafts.DECODER_LAYER.fullmatch(f"{stack}.0.")]
    stated = read_sizes(config).get("num_hidden_layers")
    if stated and len(decoders) == 1 and not language_setting(config, "is_encoder_decoder"):
        return {decoders[0]: stated}
    return {}


def _vocabulary(component: Component) -> Iterator[Contradiction]:
    """Finds embeddings or heads whose row count is not the config's vocabulary."""
    modules = component.modules
    facts = modules.facts
    for name, parameter in _outside_layers(component).items():
        if parameter.endswith(".weight") and module_of(parameter) in facts.rows:
            key, spare = facts.rows[module_of(parameter)]
            size = modules.stated(key)
            if is_size(size) and (rows := _rows_of(component, name)) not in (0, size + spare):
                yield _other_rows(name, rows, key, size)


def _outside_layers(component: Component) -> dict[str, str]:
    """Maps each tensor outside the repeated layers to the short name of the parameter that it fills."""
    modules = component.modules
    names = [name for name in component.tensors if "layers." not in name and not is_numbered(name)]
    return {name: modules.short_name(modules.loaded(name).names[0]) for name in names}


def _missing_heads(component: Component) -> Iterator[Contradiction]:
    """Finds the output heads of a known model type that are neither stored nor tied."""
    modules = component.modules
    facts = modules.facts
    # Another class has other heads, and a few tensors taken from a model are no model.
    present = {parameter.rpartition(".")[0] for parameter in _outside_layers(component).values()}
    if component.setting("architectures") != [facts.model_class] or present.isdisjoint(facts.rows):
        return
    for head in facts.rows:
        is_shared = head in facts.ties and component.ties.is_tied
        if head not in present and not is_shared and modules.class_of(head).is_linear:
            yield _no_head(f"{head}.weight")


def _rows_of(component: Component, name: str) -> int:
    """The rows of a dense matrix, or 0 for any other tensor."""
    node = component.tensors[name]
    is_dense = name.endswith(".weight") and len(node.shape) == 2 and node.dtype in DENSE_FLOATS
    return node.shape[0] if is_dense else 0


def _guessed_vocabulary(component: Component, config: Config) -> Iterator[Contradiction]:
    """Finds a missing head, or a wrong vocabulary size, by the usual names of a decoder's embedding and head."""
    outside_layers = [name for name in component.tensors if "layers." not in name]
    embeddings = list(filter(drafts.DECODER_EMBEDDING.fullmatch, outside_layers))
    heads = [name for name in outside_layers if drafts.DECODER_HEAD.match(name.replace(".qweight", ".weight"))]
    size = read_sizes(config).get("vocab_size")
    for name in (*embeddings, *heads):
        if size and (rows := _rows_of(component, name)) not in (0, size):
            yield _other_rows(name, rows, "vocab_size", size)
    facts = component.modules.facts
    classes = component.setting("architectures")
    # Another class that is untied without saying so may need no head, as a classifier does not.
    says_untied = component.setting("tie_word_embeddings") is False and not component.ties.is_tied
    if facts.rows and classes == [facts.model_class]:
        yield from _missing_heads(component)
    elif embeddings and not heads and says_untied and classes:
        yield _no_head("lm_head.weight")

"""Where a component's tensors contradict its config, so that any loader would make up or ignore weights.

It goes by stored names and shapes, and so works for formats that cannot be decoded.
"""

import re
from collections.abc import Iterator

from lazyckpt.architectures import drafts
from lazyckpt.architectures.configs import language_setting, multi_token_layer_count
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import some
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.model import Component, Config, Model

# Each line is a name. The first number in it is its layer's.
_LAYER = re.compile(r"^((?:[^.\d\n][^.\n]*\.)*?(?:layers|layer|blocks|block|h))\.(\d{1,6})\.", re.MULTILINE)
_TRAINING_WRAPPER = re.compile(r"^module\.|\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def contradictions(model: Model) -> list[str]:
    found = []
    for folder, component in model.components.items():
        if component.tensors and component.config_name == "config.json" and component.setting("model_type"):
            prefix = f"In {folder}/: " if folder else ""
            found += [prefix + text for text in _contradictions(component, component.config or {})]
    return found


def _contradictions(component: Component, config: Config) -> Iterator[str]:
    if wrapped := _wrapped_names(component):
        yield wrapped
    yield from _empty_weights(component)
    yield from _layers(component, config)
    # Only for such a model is it known which tensors the config's sizes speak of.
    if not drafts.is_head(config) and not drafts.other_than_decoder(config, ()):
        yield from _vocabulary(component, config)


def _wrapped_names(component: Component) -> str | None:
    """A wrapper is around the whole model or around each layer, so a few names tell."""
    for name in component.tensors:
        if (name.startswith("module.") or "._" in name or name[0] == "_") and (found := _TRAINING_WRAPPER.search(name)):
            return (
                f"Names such as {name} keep the {found[0]} that training put there. Loaders do not find these weights, "
                "and fill in random ones. Take it off with rename."
            )
    return None


def _empty_weights(component: Component) -> Iterator[str]:
    if empty := [name for name, node in component.tensors.items() if 0 in node.shape and name.endswith("weight")]:
        yield (
            f"{some(empty)} holds no values, so the model cannot be loaded. A trainer that shards its weights saves "
            "them so unless they are gathered first."
        )


def _layers(component: Component, config: Config) -> Iterator[str]:
    stacks: dict[str, set[int]] = {}
    for stack, number in set(_LAYER.findall("\n".join(component.tensors))):
        stacks.setdefault(stack, set()).add(int(number))
    decoders = [stack for stack in stacks if drafts.DECODER_LAYER.match(f"{stack}.0.")]
    stated = read_sizes(config).get("num_hidden_layers")
    is_counted = len(decoders) == 1 and not language_setting(config, "is_encoder_decoder")
    for stack, numbers in sorted(stacks.items()):
        count = stated if stated and is_counted and stack in decoders else max(numbers) + 1
        missing = (f"{stack}.{number}" for number in range(min(count, 10_000)) if number not in numbers)
        if names := some(missing):
            yield f"The model has {count} layers, but no tensor of {names}. Loaders fill in random weights, or fail."
        first_unknown = count + multi_token_layer_count(config)
        if extra := [f"{stack}.{number}" for number in sorted(numbers) if number >= first_unknown]:
            yield f"The config counts {count} layers, so loaders ignore {some(extra)}, or fail."


def _vocabulary(component: Component, config: Config) -> Iterator[str]:
    tensors = component.tensors
    outside_layers = [name for name in tensors if "layers." not in name]
    embeddings = list(filter(drafts.DECODER_EMBEDDING.fullmatch, outside_layers))
    heads = [name for name in outside_layers if drafts.DECODER_HEAD.match(name.replace(".qweight", ".weight"))]
    size = read_sizes(config).get("vocab_size")
    for name in (*embeddings, *heads):
        node = tensors[name]
        is_dense_table = name.endswith(".weight") and len(node.shape) == 2 and node.dtype in DENSE_FLOATS
        if size and is_dense_table and node.shape[0] not in (0, size):
            yield f"{name} has {node.shape[0]} rows, but the config's vocab_size is {size}, so loaders fail."
    is_untied = component.setting("tie_word_embeddings") is False
    if embeddings and not heads and is_untied and component.setting("architectures"):
        yield (
            "There is no output head, such as lm_head.weight, and the config does not tie it to the embedding. "
            "Loaders fill in a random one, or fail."
        )

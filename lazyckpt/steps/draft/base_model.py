"""What a head needs of its base: that it is a decoder-only language model, its sizes, and two of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lazyckpt.architectures import drafts
from lazyckpt.architectures.configs import language_setting
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.companions import unscaled_fp8
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import sliced
from lazyckpt.model import Component, Config, Dense, Quantized


@dataclass(frozen=True)
class BaseModel:
    """The language model whose tokens a draft head will propose."""

    component: Component
    settings: Mapping[str, Any]
    """Its sizes, as a Llama config names them. Hidden size, vocabulary and layers are always there."""
    embedding: str
    """The name of its token embedding."""
    output_head: str
    """The name of its output head, which is that of the embedding if the two are tied."""

    @property
    def config(self) -> Config:
        return self.component.config or {}

    @property
    def dtype(self) -> DType:
        """The embedding's dtype, or the model's own if the embedding is quantized."""
        embedding = self.component.weights[self.embedding]
        if isinstance(embedding, Dense):
            return embedding.dtype
        return self.component.own_dtype()

    def table(self, name: str, dtype: DType) -> Node:
        """The base model's embedding or output head, dequantized and cut to `[vocab_size, hidden_size]`."""
        node = self.component.weights[name].decode(dtype)
        return sliced(node, (range(self.settings["vocab_size"]), range(self.settings["hidden_size"])))

    def stored_as(self, name: str) -> list[str]:
        """The names of the tensors that store a base weight: its own, or its codes and scales."""
        weight = self.component.weights[name]
        return weight.stored_names() if isinstance(weight, Quantized) else [name]


def read_base(component: Component) -> BaseModel:
    """Reads the sizes, embedding and output head that a draft head needs. Refuses an unsuitable base model."""
    config = component.config
    if config is None:
        raise RefusedError(
            "A draft head is sized from its base's config, and this checkpoint has none. "
            "Open the folder of a decoder-only language model, with its config.json or params.json."
        )
    _refuse_unsuitable(component, config)
    shapes = {name: weight.shape for name, weight in component.weights.items()}
    embedding = _only_matrix(drafts.DECODER_EMBEDDING, shapes, "token embedding")
    if embedding is None:
        raise RefusedError(
            "A draft head needs a decoder-only language model, but this checkpoint has no token embedding, "
            f"such as model.embed_tokens.weight. It has: {some(shapes)}."
        )
    output_head = _only_matrix(drafts.DECODER_HEAD, shapes, "output head")
    if output_head is None and not component.ties.is_tied:
        raise RefusedError(
            f"The base has no output head, such as lm_head.weight, and {component.config_name} does not tie it to "
            "the embedding. A draft head needs a whole language model: add it before dropping tensors."
        )
    base = BaseModel(component, _settings(config, shapes, embedding), embedding, output_head or embedding)
    for name in (base.embedding, base.output_head):
        _check_table(base, name, shapes[name])
    return base


def _refuse_unsuitable(component: Component, config: Config) -> None:
    if found := drafts.other_than_decoder(config, component.tensors):
        raise RefusedError(f"A draft head needs a decoder-only language model, but this checkpoint is {found}.")
    stages = language_setting(config, "virtual_pipeline_model_parallel_size")
    if stages is not None:
        raise RefusedError(
            f"{component.config_name} sets virtual_pipeline_model_parallel_size to {stages}, and speculative decoding "
            "is incompatible with virtual pipeline parallelism. Save the model with that setting at null."
        )


def _only_matrix(pattern: re.Pattern[str], shapes: Mapping[str, Shape], what: str) -> str | None:
    """The name of the only matrix that matches a pattern, or None. Refuses several matches."""
    names = [name for name in shapes if pattern.fullmatch(name) and len(shapes[name]) == 2]
    if len(names) > 1:
        raise RefusedError(f"Expected one {what} in the base, found {some(names)}. Drop the ones that are not its own.")
    return names[0] if names else None


def _settings(config: Config, shapes: Mapping[str, Shape], embedding: str) -> dict[str, Any]:
    """The base's hidden size, head counts and so on. What the config leaves out is read off the tensors' shapes."""
    rows, columns = shapes[embedding]
    settings = {"vocab_size": rows, "hidden_size": columns} | read_sizes(config)
    widths = (shape[0] for name, shape in shapes.items() if shape and drafts.DECODER_MLP_INPUT.fullmatch(name))
    settings.setdefault("intermediate_size", next(widths, 0) or 4 * columns)
    if "num_hidden_layers" not in settings:
        numbers = [int(match[1]) for match in map(drafts.DECODER_LAYER.match, shapes) if match]
        if not numbers:
            raise RefusedError("Neither the base's config nor its tensors tell how many layers it has.")
        settings["num_hidden_layers"] = max(numbers) + 1
    return settings


def _check_table(base: BaseModel, name: str, shape: Shape) -> None:
    """Refuses an embedding or output head without a row of floats for each token."""
    vocabulary = base.settings["vocab_size"]
    hidden = base.settings["hidden_size"]
    if shape[1] != hidden or shape[0] < vocabulary or 0 in shape:
        raise RefusedError(
            f"{name} has shape {list(shape)}, but a draft head needs [{vocabulary}, {hidden}]: the vocabulary and "
            f"hidden size of {base.component.config_name}. Does the config belong to these weights?"
        )
    weight = base.component.weights[name]
    if isinstance(weight, Dense) and weight.dtype not in DENSE_FLOATS:
        unscaled_fp8(base.component)  # Refuses codes that would pass for values.
        raise RefusedError(
            f"{name} is {weight.dtype}, without a scale. If those are plain values, call cast (--cast) first."
        )

"""What a head needs of its base: that it is a decoder-only language model, its sizes, and two of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats import find_quantized
from lazyckpt.formats.base import Quantized
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import sliced
from lazyckpt.model import Component, Config
from lazyckpt.transforms.dequantize import own_dtype
from lazyckpt.transforms.draft.settings import lookup, read_settings, sections

_WRAPPERS = r"(?:(?:module|model|transformer|gpt_neox|backbone|decoder|language_model|text_model|llm|thinker)\.)*"
_EMBEDDING = re.compile(
    rf"{_WRAPPERS}(?:embed_tokens|tok_embeddings|wte|embed_in|embed|embeddings?|(?:embedding\.)?word_embeddings)\.weight"
)
_OUTPUT_HEAD = re.compile(rf"{_WRAPPERS}(?:lm_head|output|output_layer|embed_out|head)\.weight")
_LAYER = re.compile(rf"{_WRAPPERS}(?:layers|h|blocks)\.(\d{{1,6}})\.")
_MLP_INPUT = re.compile(rf"{_LAYER.pattern}(?:mlp\.up_proj|feed_forward\.w3)\.weight")
_CAUSAL_CLASS = re.compile(r".*(?:ForCausalLM|LMHeadModel|ForConditionalGeneration|ForImageTextToText)")
_ENCODER_TENSOR = re.compile(
    r"(?:^|\.)(?:encoder_attn|EncDecAttention|inter_attention|token_type_embeddings|tokentype_embeddings|mask_emb)\b"
)
_NEMO_ENCODER = re.compile(r"bert|t5|bart|\.asr\.|\.tts\.", re.IGNORECASE)
_TIED = ("tie_word_embeddings", "tied_embeddings", "share_embeddings_and_output_weights")


@dataclass(frozen=True)
class Base:
    component: Component
    quantized: Mapping[str, Quantized]
    settings: Mapping[str, Any]
    """By the names of a Llama config. The hidden size, vocabulary and number of layers are always there."""
    embedding: str
    output_head: str
    """The embedding again, if the two are tied."""

    @property
    def config(self) -> Config:
        return self.component.config or {}

    @property
    def dtype(self) -> DType:
        if self.embedding in self.quantized:
            return own_dtype(self.component, self.quantized)
        return self.component.tensors[self.embedding].dtype

    def table(self, name: str, dtype: DType) -> Node:
        """The embedding or output head, decoded, without any rows beyond the vocabulary."""
        weight = self.quantized.get(name)
        node = weight.decode(dtype) if weight else cast(self.component.tensors[name], dtype, name)
        return sliced(node, (range(self.settings["vocab_size"]), range(self.settings["hidden_size"])))

    def stored_as(self, name: str) -> list[str]:
        return list(self.quantized[name].parts) if name in self.quantized else [name]


def read_base(component: Component) -> Base:
    config = component.config
    if config is None:
        raise RefusedError(
            "A draft head is sized from its base's config, and this checkpoint has none. "
            "Open the folder of a decoder-only language model, with its config.json or params.json."
        )
    _refuse_unsuitable(component, config)
    quantized = find_quantized(component)
    shapes = {name: node.shape for name, node in component.tensors.items()}
    shapes |= {name: weight.shape for name, weight in quantized.items()}
    embedding = _only(_EMBEDDING, shapes, "token embedding")
    if embedding is None:
        raise RefusedError(
            "A draft head needs a decoder-only language model, but this checkpoint has no token embedding, "
            f"such as model.embed_tokens.weight. It has: {some(shapes)}."
        )
    output_head = _only(_OUTPUT_HEAD, shapes, "output head")
    if output_head is None and lookup(config, *_TIED) is False:
        raise RefusedError(
            f"The base has no output head, such as lm_head.weight, and {component.config_name} does not tie it to "
            "the embedding. A draft head needs a whole language model: add it before dropping tensors."
        )
    base = Base(component, quantized, _settings(config, shapes, embedding), embedding, output_head or embedding)
    for name in (base.embedding, base.output_head):
        _check_table(base, name, shapes[name])
    return base


def _refuse_unsuitable(component: Component, config: Config) -> None:
    classes = [str(name) for part in sections(config) for name in _listed(part.get("architectures"))]
    remote_classes = _listed(config.get("auto_map"))
    target = str(config.get("target") or config.get("_target_") or "")
    found = None
    if lookup(config, "is_encoder_decoder"):
        found = "an encoder-decoder model"
    elif classes and not any(map(_CAUSAL_CLASS.fullmatch, classes)) and "AutoModelForCausalLM" not in remote_classes:
        found = f"a {classes[0]}"
    elif _NEMO_ENCODER.search(target):
        found = f"a {target.rpartition('.')[2]}"
    elif name := next(filter(_ENCODER_TENSOR.search, component.tensors), None):
        found = f"a model with an encoder ({name})"
    if found:
        raise RefusedError(f"A draft head needs a decoder-only language model, but this checkpoint is {found}.")
    if (stages := lookup(config, "virtual_pipeline_model_parallel_size")) is not None:
        raise RefusedError(
            f"{component.config_name} sets virtual_pipeline_model_parallel_size to {stages}, and speculative decoding "
            "is incompatible with virtual pipeline parallelism. Save the model with that setting at null."
        )


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | dict) else []


def _only(pattern: re.Pattern[str], shapes: Mapping[str, Shape], what: str) -> str | None:
    names = [name for name in shapes if pattern.fullmatch(name) and len(shapes[name]) == 2]
    if len(names) > 1:
        raise RefusedError(f"Expected one {what} in the base, found {some(names)}. Drop the ones that are not its own.")
    return names[0] if names else None


def _settings(config: Config, shapes: Mapping[str, Shape], embedding: str) -> dict[str, Any]:
    """What the config leaves out is taken from the tensors."""
    rows, columns = shapes[embedding]
    settings = {"vocab_size": rows, "hidden_size": columns} | read_settings(config)
    widths = (shape[0] for name, shape in shapes.items() if shape and _MLP_INPUT.fullmatch(name))
    settings.setdefault("intermediate_size", next(widths, 0) or 4 * columns)
    if "num_hidden_layers" not in settings:
        numbers = [int(match[1]) for match in map(_LAYER.match, shapes) if match]
        if not numbers:
            raise RefusedError("Neither the base's config nor its tensors tell how many layers it has.")
        settings["num_hidden_layers"] = max(numbers) + 1
    return settings


def _check_table(base: Base, name: str, shape: Shape) -> None:
    vocabulary, hidden = base.settings["vocab_size"], base.settings["hidden_size"]
    if shape[1] != hidden or shape[0] < vocabulary or 0 in shape:
        raise RefusedError(
            f"{name} has shape {list(shape)}, but a draft head needs [{vocabulary}, {hidden}]: the vocabulary and "
            f"hidden size of {base.component.config_name}. Does the config belong to these weights?"
        )
    if name not in base.quantized and (dtype := base.component.tensors[name].dtype) not in DENSE_FLOATS:
        raise RefusedError(f"{name} is {dtype}, without a scale. If those are plain values, call cast (--cast) first.")

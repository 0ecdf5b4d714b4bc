"""The `mmproj` file: a second GGUF that holds a multimodal model's vision tower and projector."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyckpt.containers.gguf.header import GgufTensor, typed
from lazyckpt.containers.gguf.source import ARCHITECTURE
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.conventions.gguf import LanguageModel, tensors_of
from lazyckpt.formats.ggml_mixes import MIXES
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32
from lazyckpt.graph.views import member
from lazyckpt.model import Dense, Model, Weight
from lazyckpt.model.text import TextInterface
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.towers.blueprint import PROJECTOR_ARCHITECTURE, TowerBlueprint, plain_name, tower_of
from lazyckpt.namings.gguf.towers.record import Tower
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import ByteSource

_IMAGE_PROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"
PROCESSOR_FILES = (_IMAGE_PROCESSOR, _PROCESSOR)


@dataclass
class Projector:
    """The metadata keys and tensors of a model's `mmproj` file."""

    keys: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, GgufTensor] = field(default_factory=dict)
    """In file order."""
    written: dict[str, str] = field(default_factory=dict)
    """For each of the model's weights in this file, the first tensor that holds it."""
    token_rows: list[str] = field(default_factory=list)
    """The tensors that repeat a row of the language model's embedding."""


def take_projector(model: Model, found: LanguageModel) -> Projector | None:
    """Converts a model's vision tower, and removes its weights from those that `found` leaves out.

    None if the model has no tower that is written, or no image processor to say how pixels are prepared for it.
    """
    tower = tower_of(model.root.config)
    names = [name for name in found.left_out if tower and plain_name(name).startswith(tower.modules)]
    if tower is None or not names:
        return None
    try:
        processor = _image_processor(model.files)
        if processor is None:
            for name in set(names) - found.redundant:
                found.left_out[name] += f", and an mmproj file needs the model's {_IMAGE_PROCESSOR}, which is missing"
            return None
        blueprint = TowerBlueprint(tower, model.root.config or {}, found.blueprint.settings, processor)
        for name in names:
            if plain_name(name).startswith(tower.unused):
                found.left_out[name] = "the model does not use it"
                found.redundant.add(name)
        projector = _converted([model.root.weights[name] for name in names if name not in found.redundant], blueprint)
        _add_token_rows(projector, tower, model, found)
    except RefusedError as error:
        raise RefusedError(f"{error} To write the language model alone, use text_only (--text-only).") from None
    for name in projector.written:
        del found.left_out[name]
    return projector


def _image_processor(files: Mapping[str, ByteSource]) -> Settings | None:
    """The image processor's settings. As in transformers, those within the processor's file come first."""
    nested = read_object(files[_PROCESSOR]).get("image_processor") if _PROCESSOR in files else None
    if isinstance(nested, dict):
        return Settings.of(nested, _PROCESSOR)
    return Settings.of(read_object(files[_IMAGE_PROCESSOR]), _IMAGE_PROCESSOR) if _IMAGE_PROCESSOR in files else None


def _converted(weights: list[Weight], blueprint: TowerBlueprint) -> Projector:
    by_name: dict[str, Weight] = {}
    for weight in weights:
        if (other := by_name.setdefault(plain_name(weight.name), weight)) is not weight:
            raise RefusedError(f"{weight.name} and {other.name} are the same weight. Drop the stale one.")
    if strangers := [weight.name for name, weight in by_name.items() if name not in blueprint.places]:
        raise RefusedError(f"llama.cpp has no place for {some(strangers)} in this vision tower.")
    if missing := [name for name in blueprint.places if name not in by_name]:
        raise RefusedError(f"An mmproj file holds a whole vision tower, and this one lacks {some(missing)}.")

    projector = Projector()
    sizes: Counter[ggml_types.GgmlType] = Counter()
    for name, place in blueprint.places.items():
        weight = by_name[name]
        _refuse_misfit(weight, place)
        projector.written[weight.name] = place.tensors[0]
        for tensor, kind, part in zip(place.tensors, *tensors_of(weight, place), strict=True):
            projector.tensors[tensor] = GgufTensor(part.shape, kind, [part])
            sizes[kind] += math.prod(part.shape) * place.is_matrix
    ((usual, _),) = sizes.most_common(1)
    file_type = next(mix.file_type for mix in MIXES.values() if mix.usual is usual)
    projector.keys = {
        ARCHITECTURE: PROJECTOR_ARCHITECTURE,
        "general.type": "mmproj",
        "general.file_type": np.uint32(file_type),
    }
    projector.keys |= {f"{PROJECTOR_ARCHITECTURE}.{key}": typed(value) for key, value in blueprint.keys.items()}
    return projector


def _refuse_misfit(weight: Weight, place: Place) -> None:
    if not isinstance(weight, Dense):
        raise RefusedError(f"{weight.name} is {weight.format.name}. Call dequantize (--dequantize) first.")
    if weight.shape != place.shape or weight.dtype not in DENSE_FLOATS:
        raise RefusedError(
            f"{weight.name} is {weight.dtype} of shape {list(weight.shape)}, "
            f"but vision_config calls for floats of shape {list(place.shape)}."
        )


def _add_token_rows(projector: Projector, tower: Tower, model: Model, found: LanguageModel) -> None:
    """Copies the embeddings of the tokens that llama.cpp puts among an image's own, such as the end of a row."""
    embedding = found.weights[found.blueprint.embedding]
    for tensor, token in tower.token_rows:
        number = TextInterface(model.files).ids.get(token, -1)
        if not 0 <= number < embedding.shape[0]:
            raise RefusedError(f"This vision tower needs the token {token}, which the tokenizer lacks.")
        row = member(embedding.decode(FLOAT32), number)
        projector.tensors[tensor] = GgufTensor(row.shape, ggml_types.F32, [row])
        projector.token_rows.append(tensor)

"""Works out the keys and tensors of a model's GGUF."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lazyckpt.architectures import drafts
from lazyckpt.architectures.settings import rope_conflicts
from lazyckpt.containers.gguf import tokenizer_keys, usage
from lazyckpt.containers.gguf.header import ALIGNMENT_KEY, GgufTensor, Keys, Strings, typed
from lazyckpt.containers.gguf.lora import lora_contents
from lazyckpt.containers.gguf.projector import Projector, take_projector
from lazyckpt.containers.gguf.source import ARCHITECTURE, GgufSource, has_its_tokenizer, unchanged_source
from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.conventions.gguf import LanguageModel, beside_the_root, language_model, tensors_of
from lazyckpt.formats.ggml_mixes import MIXES
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import FLOAT32, INT64
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Dense, Model, Weight, key_of
from lazyckpt.model.text import TextInterface
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.families.encoders import TOKEN_TYPES
from lazyckpt.namings.gguf.multi_token import COUNT_KEY
from lazyckpt.namings.gguf.reading import SOURCE_TYPE, records_named
from lazyckpt.namings.gguf.table import MULTIMODAL
from lazyckpt.namings.gguf.tensors import layer_of

_FILE_TYPE = "general.file_type"
_NAME = "general.name"
_OF_ONE_FILE = ("split.", "lazyckpt.", ALIGNMENT_KEY)
_QUANTIZATION_VERSION = 2


@dataclass
class GgufContents(tokenizer_keys.Remarks):
    """The metadata keys and tensors to write to a GGUF, with the notes, warnings and hazards for the report."""

    keys: dict[str, Any]
    tensors: Mapping[str, GgufTensor]
    """In file order."""
    fates: dict[str, str] = field(default_factory=dict)
    """What becomes of each of the model's tensors."""
    projector: Projector | None = None
    """The vision tower, which goes to a file of its own."""


def contents_of(model: Model, pre_tokenizer: str | None = None) -> GgufContents:
    """Converts a model to a GGUF's keys and tensors. Refuses one that a GGUF cannot hold."""
    if model.adapts:
        fates = dict.fromkeys(model.root.tensors, "written as a factor of a GGUF LoRA")
        return GgufContents(*lora_contents(model, model.adapts), fates)
    if model.root.stem == ADAPTER_STEM:
        raise RefusedError("A GGUF LoRA depends on its base's config. Open the adapter with like (--like BASE).")
    source = model.container if isinstance(model.container, GgufSource) else None
    earlier = {key: value for key, value in (source.keys if source else {}).items() if not key.startswith(_OF_ONE_FILE)}
    if source and unchanged_source(model):
        contents = GgufContents(earlier, source.tensors)
    else:
        keeps_tokenizer = source is not None and has_its_tokenizer(model, source)
        mended = source.mended_keys if source else {}
        earlier |= {key: value for key, value in mended.items() if key.startswith("tokenizer.")}
        contents = _converted(model, earlier, pre_tokenizer, keeps_tokenizer=keeps_tokenizer)
    if pre_tokenizer is not None:
        tokenizer_keys.set_pre_tokenizer(contents.keys, pre_tokenizer)
    if not (source and source.problem):  # A file of another kind, such as a projector, needs no tokenizer.
        contents.hazards += tokenizer_keys.tokenizer_hazards(contents.keys)
    return contents


def _converted(model: Model, earlier: Keys, pre_tokenizer: str | None, *, keeps_tokenizer: bool) -> GgufContents:
    model = _as_part_of_the_whole(model)
    found = language_model(model.root)
    blueprint = found.blueprint
    contents = GgufContents({}, _tensors(found))
    contents.projector = take_projector(model, found)
    _account(model, found, contents)

    keys = contents.keys
    keys |= {ARCHITECTURE: blueprint.record.name, "general.type": "model"}
    if "repo" in model.origin:
        keys[_NAME] = model.origin["repo"].rpartition("/")[2]
    keys |= {key: value for key, value in earlier.items() if key.startswith("general.") and key != ARCHITECTURE}
    keys.pop(SOURCE_TYPE, None)
    if records_named(blueprint.record.name)[0][0] != blueprint.model_type:
        keys[SOURCE_TYPE] = blueprint.model_type
    keys[_FILE_TYPE] = _file_type(model, contents.tensors, earlier)
    keys["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)
    keys |= {f"{blueprint.record.name}.{key}": typed(value) for key, value in blueprint.keys.items()}
    for name, weight in found.in_keys.items():
        key, length = blueprint.in_keys[name]
        keys[f"{blueprint.record.name}.{key}"] = _integers(weight, length)
        contents.fates[weight.name] = f"written to the key {key}"
    text = TextInterface(model.files, model.root.config)
    keys |= usage.sampling_keys(text.generation_config)
    pooling_key = f"{blueprint.record.name}.pooling_type"
    pooling = usage.pooling_type(model.files) or earlier.get(pooling_key)
    if isinstance(pooling, Hazard):
        contents.hazards.append(pooling)
    elif pooling is not None:
        keys[pooling_key] = pooling
    elif found.lacks_head:
        raise found.missing_head()
    keys |= usage.prompt_keys(model.files, contents.notes, contents.hazards)

    size = blueprint.keys["vocab_size"]
    tokens = earlier.get(tokenizer_keys.TOKENS)
    if keeps_tokenizer and (not isinstance(tokens, Strings) or tokens.count == size):
        keys |= {key: value for key, value in earlier.items() if key.startswith("tokenizer.")}
    else:
        tokenizer_keys.add_tokenizer(keys, text, size, pre_tokenizer, remarks=contents)
    if (count := keys.pop(f"{blueprint.record.name}.{TOKEN_TYPES}", None)) is not None:
        keys[f"tokenizer.ggml.{TOKEN_TYPES}"] = count
    contents.hazards += (Hazard(Risk.CONFIG_MISMATCH, *found) for found in rope_conflicts(model.root.config or {}))
    if window := blueprint.ignored_window:
        contents.notes.append(
            f"llama.cpp ignores this model's sliding window, so the GGUF states its {window} tokens as the context."
        )
    if COUNT_KEY in blueprint.keys:
        contents.notes.append(
            "The GGUF holds multi-token layers, for llama.cpp's --spec-type draft-mtp. "
            f"For an older llama.cpp that fails to load them, {found.multi_token_remedy()}."
        )
    if obstacle := blueprint.record.obstacle(blueprint.settings):
        contents.hazards.append(Hazard(Risk.UNLOADABLE, *obstacle))
    if deviation := blueprint.record.deviation(blueprint.settings):
        contents.hazards.append(Hazard(Risk.MISREAD, *deviation))
    return contents


def _as_part_of_the_whole(model: Model) -> Model:
    """Gives the result of `text_only` its multimodal config again, so that its GGUF works with an `mmproj` file."""
    extraction, root = model.extraction, model.root
    if extraction is None or root.config != extraction.text_config:  # Or a later step has edited the model.
        return model
    if (extraction.whole_config or {}).get("model_type") not in MULTIMODAL:
        return model
    whole = Component.of(root.weights.values(), extraction.whole_config)
    return replace(model, components={**model.components, ROOT: whole})


def _tensors(found: LanguageModel) -> dict[str, GgufTensor]:
    blueprint = found.blueprint
    tensors = _vectors(blueprint)
    for name, place in blueprint.places.items():
        if name not in found.weights:
            continue
        kinds, parts = tensors_of(found.weights[name], place)
        shapes = place.stored_shapes(blueprint.expert_count)
        for tensor_name, shape, kind, part in zip(place.tensors, shapes, kinds, parts, strict=True):
            tensor = tensors.setdefault(tensor_name, GgufTensor(shape, kind, []))
            if tensor.kind is not kind:
                raise RefusedError(
                    f"{found.weights[name].name} is {kind}, and the experts before it are {tensor.kind}. "
                    f"A GGUF holds them as one tensor, {tensor_name}, so treat them all alike."
                )
            tensor.pieces.append(part)
    return dict(sorted(tensors.items(), key=lambda item: (layer_of(item[0]), item[0])))


def _integers(weight: Weight, length: int) -> HostArray:
    """Reads a short int64 vector, such as the constants of a hash, as the value of a GGUF key."""
    node = weight.node if isinstance(weight, Dense) else None
    if not isinstance(node, Stored) or (node.dtype, node.shape) != (INT64, (length,)):
        raise RefusedError(f"{weight.name}: expected {length} values of int64, stored as they are.")
    return np.frombuffer(node.source.read(node.offset, node.nbytes), np.uint64)


def _vectors(blueprint: Blueprint) -> dict[str, GgufTensor]:
    return {
        name: GgufTensor(vector.shape, ggml_types.F32, [constant(vector, FLOAT32)])
        for name, vector in blueprint.vectors.items()
    }


def _account(model: Model, found: LanguageModel, contents: GgufContents) -> None:
    for name, weight in found.weights.items():
        fate = f"written to {found.blueprint.places[name].tensors[0]}"
        contents.fates |= dict.fromkeys(weight.tensors(), fate)
    for stack in found.stacks:
        fates = dict.fromkeys(contents.fates.pop(name) for name in stack.matrices)
        contents.fates[stack.name] = " and ".join(fates)
    for name, tensor in contents.projector.written.items() if contents.projector else ():
        contents.fates[name] = f"written in the mmproj file to {tensor}"

    left_out = {key: why for name, why in found.left_out.items() for key in model.root.weights[name].tensors()}
    left_out |= beside_the_root(model)
    contents.fates |= {key: f"left out, as {why}" for key, why in left_out.items()}
    redundant = {found.left_out[name] for name in found.redundant}
    for why in dict.fromkeys(left_out.values()):
        names = some((key for key, reason in left_out.items() if reason == why), 2)
        (contents.notes if why in redundant else contents.warnings).append(f"The GGUF leaves out {names}, as {why}.")
    # Without a tower or a draft head, text still gives the same results. A subfolder may hold the model's last layers.
    for folder, part in model.components.items():
        if folder != ROOT and part.tensors and not drafts.is_head(part.config):
            cause = f"A GGUF has no place for the weights in {folder}/, which the model may need."
            remedy = f"If it does not, leave them out with drop (--drop '{key_of(folder, '*')}')."
            contents.hazards.append(Hazard(Risk.UNUSED_WEIGHTS, cause, remedy))


def _file_type(model: Model, tensors: Mapping[str, GgufTensor], earlier: Keys) -> Any:
    """The value of `general.file_type`: the last quantization mix asked for, or else the dominant tensor type's."""
    sizes: Counter[ggml_types.GgmlType] = Counter()
    for tensor in tensors.values():
        sizes[tensor.kind] += math.prod(tensor.shape)
    if any(kind.layout for kind in sizes):
        if model.mix:
            return np.uint32(MIXES[model.mix].file_type)
        if _FILE_TYPE in earlier:
            return earlier[_FILE_TYPE]
    usual = max(sizes, key=lambda kind: (kind.layout is not None, sizes[kind]))
    return np.uint32(next(mix.file_type for mix in MIXES.values() if mix.usual is usual))

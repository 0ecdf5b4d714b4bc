"""Opens a GGUF, whole or split, as the transformers model that it stands for."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lazyckpt.containers.folder_model import local_inputs
from lazyckpt.containers.gguf import tokenizer_files, usage
from lazyckpt.containers.gguf.header import GgufHeader, GgufTensor, Keys, plain, read_header
from lazyckpt.containers.gguf.lora import as_peft_adapter
from lazyckpt.containers.gguf.published import UsualForm, usual_form
from lazyckpt.containers.gguf.source import ARCHITECTURE, PROVENANCE_KEY, SCALING_KEY, GgufSource
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml_types
from lazyckpt.formats.codecs.ggml import stored_shape
from lazyckpt.formats.conventions.gguf import weight_of
from lazyckpt.graph.device import HostArray
from lazyckpt.graph.dtypes import BFLOAT16, DENSE_FLOATS, INT32, INT64
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.stored import Stored, constant
from lazyckpt.graph.views import cut, member, reshape
from lazyckpt.model import ROOT, Component, Config, Dense, Model, Weight
from lazyckpt.model.channel_scaling import ChannelScaling, read_scaling
from lazyckpt.model.component import Holdings
from lazyckpt.namings.arrangements import Indices
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.families.encoders import TOKEN_TYPES
from lazyckpt.namings.gguf.reading import SOURCE_TYPE, config_from_gguf, vector_names, with_multi_token_layers
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
from lazyckpt.namings.gguf.tensors import layer_of
from lazyckpt.storage import splits
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.source import ByteSource, MemorySource

SPLIT_NUMBER = "split.no"
SPLIT_COUNT = "split.count"
SPLIT_TENSORS = "split.tensors.count"
_LONGEST_VECTOR = 65536


class _MisfitError(RefusedError):
    """Raised when a GGUF's tensors contradict its metadata keys, so that llama.cpp refuses the file too."""


class OwnNames(Holdings):
    """The contents of a GGUF that cannot be decoded: its tensors under their own names."""

    has_own_names = True

    def __init__(self, tensors: Mapping[str, GgufTensor], problem: str) -> None:
        self._tensors = {name: tensor.pieces[0] for name, tensor in tensors.items()}
        self._encoded = {name: (one.kind.name, one.shape) for name, one in tensors.items() if not one.kind.dtype}
        self._problem = problem

    def encoded(self) -> Mapping[str, tuple[str, Shape]]:
        return self._encoded

    @property
    def tensors(self) -> Mapping[str, Node]:
        return self._tensors

    @property
    def weights(self) -> Mapping[str, Weight]:
        raise self.refusal(self._problem)

    @staticmethod
    def refusal(problem: str) -> RefusedError:
        """The error for a step that needs the transformers model behind a GGUF, which `problem` hides."""
        return RefusedError(
            f"{problem} Such a file can be copied, split, joined, or quantized by a mix of llama.cpp's with at most an "
            "imatrix, but not decoded or edited."
        )


def read_file(folder: Folder, path: str) -> Model:
    opened, keys, tensors = _read_splits(folder, path)
    notes: list[str] = []
    scaling = _scaling(keys, opened[path].label)
    try:
        _refuse_other_kinds(keys)
        usual = usual_form(keys, tensors, notes)
        component = replace(_component(usual, notes), scaling=scaling)
        files = tokenizer_files.from_keys(usual.keys, notes.append)
        files |= usage.pooling_files(usual.settings.get("pooling_type"), component.setting("hidden_size"))
        files |= usage.prompt_files(keys)
        source = GgufSource(keys, tensors, component, files, mended_keys=usual.keys)
    except RefusedError as error:
        component = Component(OwnNames(tensors, str(error)), scaling=scaling)
        source = GgufSource(keys, tensors, component, {}, str(error), isinstance(error, _MisfitError))
    model = Model(
        {ROOT: component},
        source.files,
        dict.fromkeys(sorted(set(folder.names).difference(opened)), "it is not part of the GGUF that was opened"),
        folder.origin,
        tuple(opened.values()),
        local_inputs(folder, opened.values()),
        source_keys=tuple(component.tensors),
        source_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        notes=tuple(notes),
        container=source,
    )
    return replace(model, for_base=as_peft_adapter) if plain(keys.get("general.type")) == "adapter" else model


def _scaling(keys: Keys, label: str) -> ChannelScaling | None:
    """Reads the key that records how the model's channels were scaled, if there is one."""
    if SCALING_KEY not in keys:
        return None
    return read_scaling(MemorySource(str(keys[SCALING_KEY]).encode(errors="replace"), f"{SCALING_KEY} in {label}"))


def split_files(folder: Folder, path: str) -> dict[str, ByteSource]:
    """Opens every file of the split GGUF that `path` belongs to, going by its name."""
    count = splits.count_in(path) or 1
    files = {}
    for name in splits.names(splits.whole_name(path), count) if count > 1 else [path]:
        file = folder.neighbour(name)
        if file is None:
            raise RefusedError(f"{name} is missing in {folder.label}. A split GGUF needs all {count} files.")
        files[name] = file
    return files


def _read_splits(folder: Folder, path: str) -> tuple[dict[str, ByteSource], Keys, dict[str, GgufTensor]]:
    """Reads the headers of every file of a split GGUF, given any one of them. The first has the metadata."""
    source = folder.file(path)
    opened = read_header(source)
    count = plain(opened.keys.get(SPLIT_COUNT, 0))
    if count in (0, 1):
        return {path: source}, opened.keys, opened.tensors
    if type(count) is not int or count != splits.count_in(path):
        raise RefusedError(
            f"{source.label} is one of {count!r:.20} splits, but its name does not say so. "
            "Give them their names again, which end as in -00001-of-00003.gguf."
        )
    files = split_files(folder, path)
    headers = []
    for number, (name, file) in enumerate(files.items()):
        headers.append(opened if name == path else read_header(file))
        if (_split_key(headers[-1], SPLIT_NUMBER), _split_key(headers[-1], SPLIT_COUNT)) != (number, count):
            raise RefusedError(f"{file.label} is not split {number + 1} of {count}, by its own keys.")
    tensors = dict(itertools.chain.from_iterable(header.tensors.items() for header in headers))
    stated = _split_key(headers[0], SPLIT_TENSORS)
    if not len(tensors) == stated == sum(len(header.tensors) for header in headers):
        raise RefusedError(
            f"The splits of {source.label} hold {len(tensors)} different tensors, and should hold {stated}, once each. "
            "Do they come from different conversions?"
        )
    return files, headers[0].keys, tensors


def _split_key(header: GgufHeader, key: str) -> int | None:
    value = header.keys.get(key)
    return int(value) if isinstance(value, np.integer) else None


def _component(usual: UsualForm, notes: list[str]) -> Component:
    keys, settings, tensors = usual
    config, blueprint = with_multi_token_layers(_config(usual), settings, tensors)
    places = {
        name: place
        for name, place in blueprint.places.items()
        if place.tensors[0] in tensors or not blueprint.is_optional(place)
    }
    if blueprint.head and GGUF_HEAD not in tensors:
        del places[blueprint.head]
    wanted = {name for place in places.values() for name in place.tensors}
    known = {*wanted, *blueprint.vectors, *blueprint.unused.values()}
    others = [name for name in tensors if name not in known]
    block_count = settings["block_count"]
    drafts = [name for name in others if blueprint.layer_count <= layer_of(name) < block_count]
    if strangers := sorted(set(others).difference(drafts)):
        raise RefusedError(f"lazyckpt does not know the tensor {some(strangers)} in a {blueprint.model_type}.")
    if missing := sorted(wanted - tensors.keys()):
        raise _MisfitError(f"By its keys, this GGUF lacks {some(missing)}.")

    count = blueprint.expert_count
    weights = [_weight(blueprint.name_read_back(name), place, tensors, count) for name, place in places.items()]
    weights += (
        _weight_in_key(blueprint.name_read_back(name), *found, settings) for name, found in blueprint.in_keys.items()
    )
    sizes: Counter[ggml_types.GgmlType] = Counter()
    for name in wanted:
        if len(tensors[name].shape) > 1:
            sizes[tensors[name].kind] += math.prod(tensors[name].shape)
    ((commonest, _),) = sizes.most_common(1)
    if drafts:
        notes.append(f"The multi-token layers are not read: {some(drafts)}.")
    extras = {"dtype": (commonest.dtype or BFLOAT16).name, **tokenizer_files.special_ids(keys)}
    return Component.of(weights, {**config, **{key: config.get(key, value) for key, value in extras.items()}})


def _refuse_other_kinds(keys: Keys) -> None:
    if (kind := plain(keys.get("general.type", "model"))) != "model":
        raise RefusedError(f"This GGUF holds no model: its general.type is {kind!r:.40}.")
    if not isinstance(keys.get(ARCHITECTURE), str):
        raise _MisfitError(f"This GGUF does not name its {ARCHITECTURE}.")


def _config(usual: UsualForm) -> Config:
    keys, stated, tensors = usual
    if "token_types.weight" in tensors:
        stated = {TOKEN_TYPES: math.prod(tensors["token_types.weight"].shape[:-1]), **stated}
    if GGUF_EMBEDDING in tensors and tensors[GGUF_EMBEDDING].shape:
        stated = {"vocab_size": tensors[GGUF_EMBEDDING].shape[0], **stated}
    vectors = {name: _vector(name, tensors[name]) for name in vector_names(keys[ARCHITECTURE], tensors)}
    rebuild = partial(config_from_gguf, keys[ARCHITECTURE], stated, tensors, vectors, plain(keys.get(SOURCE_TYPE)))
    try:
        return rebuild()
    except RefusedError:
        if PROVENANCE_KEY not in keys:
            raise
    # What lazyckpt has written opens, even with a setting that it has since learnt llama.cpp to get wrong.
    return rebuild(must_run=False)


def _vector(name: str, tensor: GgufTensor) -> HostArray:
    (node,) = tensor.pieces
    if tensor.kind is not ggml_types.F32 or math.prod(tensor.shape) > _LONGEST_VECTOR or not isinstance(node, Stored):
        raise _MisfitError(f"{name}: expected a short float32 vector, found {tensor.kind} {list(tensor.shape)}.")
    return np.frombuffer(node.source.read(node.offset, node.nbytes), np.float32)


def _weight(name: str, place: Place, tensors: Mapping[str, GgufTensor], expert_count: int) -> Weight:
    kinds = [tensors[tensor].kind for tensor in place.tensors]
    parts = []
    for tensor_name, shape in zip(place.tensors, place.stored_shapes(expert_count), strict=True):
        node = _checked(tensor_name, tensors[tensor_name], shape, place)
        if place.expert is not None:
            node = member(node, place.expert)
        parts.append(node if place.rows is None else cut(node, 0, place.rows))
    return weight_of(name, place, kinds, parts)


def _weight_in_key(name: str, key: str, length: int, settings: Mapping[str, Any]) -> Weight:
    values = settings.get(key)
    fits = isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)
    if not fits or len(settings[key]) != length:
        raise _MisfitError(f"{key} in the GGUF's keys: expected {length} whole numbers.")
    return Dense(name, constant(np.array(values, np.int64), INT64))


def _checked(name: str, tensor: GgufTensor, shape: Shape, place: Place) -> Node:
    if _without_leading_ones(tensor.shape) != _without_leading_ones(shape):
        raise _MisfitError(f"{name} has shape {list(tensor.shape)}, but the GGUF's keys say {list(shape)}.")
    dtypes = (INT32,) if isinstance(place.arrangement, Indices) else DENSE_FLOATS
    if tensor.kind.dtype not in dtypes and not (tensor.kind.layout and place.is_matrix):
        raise RefusedError(f"{name} is {tensor.kind}, which lazyckpt does not decode.")
    return reshape(tensor.pieces[0], stored_shape(shape, tensor.kind))


def _without_leading_ones(shape: Shape) -> Shape:
    """A shape without its leading ones, since ggml does not tell `[1, n]` from `[n]`."""
    return tuple(itertools.dropwhile(lambda extent: extent == 1, shape))

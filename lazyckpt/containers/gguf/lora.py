"""LoRA adapters as GGUF, which llama.cpp applies to a model as it loads. Written, and read for merging.

The factors of a tensor `T` are `T.lora_a` and `T.lora_b`, arranged as the model's own tensor is.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lazyckpt.architectures.experts import DOWN, EXPERT, GATE, UP, experts_module
from lazyckpt.architectures.names import LAYER
from lazyckpt.containers.gguf.header import GgufTensor, plain
from lazyckpt.containers.gguf.source import ARCHITECTURE, GgufSource
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml, ggml_types
from lazyckpt.formats.codecs.nodes import kernel_float
from lazyckpt.formats.conventions.gguf import language_model
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.scaling import scaled
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import concatenate, cut, member, stacked, transpose
from lazyckpt.model import ROOT, Component, Dense, Model
from lazyckpt.model.model import AdapterBase
from lazyckpt.namings import gguf
from lazyckpt.namings.arrangements import Arrangement, InputsLast, Regrouped
from lazyckpt.namings.checked import Settings
from lazyckpt.namings.gguf.blueprint import Blueprint
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
from lazyckpt.namings.gguf.tensors import layer_of

ADAPTABLE = Path(gguf.__file__).with_name("adaptable.json")
"""For each architecture, the kinds of tensor to which llama.cpp applies a LoRA. It passes over others in silence."""

_A, _B = ".lora_a", ".lora_b"
_ALPHA = "adapter.lora.alpha"
_STACKS = {GATE: "ffn_gate_exps", UP: "ffn_up_exps", DOWN: "ffn_down_exps"}
_MERGE = "Merge the adapter into its base with lora_merge (--lora) instead."


class _Update(NamedTuple):
    """A LoRA update of one matrix: `(up @ down) * scale`."""

    down: Node
    up: Node
    scale: float


def tensor_kind(tensor: str) -> str:
    """A GGUF tensor's name without its layer and ending: `attn_q` for `blk.3.attn_q.weight`."""
    return tensor.removesuffix(".weight").removeprefix(f"blk.{layer_of(tensor)}.")


@functools.cache
def adaptable_kinds(architecture: str) -> Sequence[str]:
    """The kinds of tensor, such as `attn_q`, to which llama.cpp applies a LoRA in one architecture."""
    kinds: Sequence[str] = json.loads(ADAPTABLE.read_text(encoding="utf-8")).get(architecture, "").split()
    return kinds


def lora_contents(model: Model, base: AdapterBase) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The keys and tensors of the GGUF for an adapter that was opened with `like`."""
    blueprint = Blueprint(base.config)
    by_tensor: dict[str, dict[int | None, _Update]] = defaultdict(dict)
    for name, update in _updates_in(model.root, base):
        for tensor, expert, arranged in _arranged(blueprint, name, update):
            by_tensor[tensor][expert] = arranged
    if ignored := [name for name in by_tensor if tensor_kind(name) not in adaptable_kinds(blueprint.record.name)]:
        raise RefusedError(f"llama.cpp applies no adapter to {some(ignored)} of a {blueprint.model_type}. {_MERGE}")
    if blueprint.settings.get("tie_word_embeddings") and by_tensor.keys() & {GGUF_EMBEDDING, GGUF_HEAD}:
        raise RefusedError(f"llama.cpp cannot adapt an embedding or an output head that are tied. {_MERGE}")

    # llama.cpp scales each update by one alpha over its rank. An update with another scale takes the rest into B.
    first = next(update for updates in by_tensor.values() for update in updates.values())
    alpha = float(np.float32(first.scale * first.down.shape[0])) or 1.0
    tensors = {}
    for name, updates in sorted(by_tensor.items(), key=lambda item: (layer_of(item[0]), item[0])):
        factors = _factors(name, updates, alpha, blueprint.expert_count)
        for ending, node in zip((_A, _B), factors, strict=True):
            dtype = kernel_float(node.dtype)
            tensors[name + ending] = GgufTensor(node.shape, ggml_types.BY_DTYPE[dtype], [cast(node, dtype, name)])
    keys = {ARCHITECTURE: blueprint.record.name, "general.type": "adapter", "adapter.type": "lora"}
    return {**keys, _ALPHA: np.float32(alpha)}, tensors


def _updates_in(component: Component, base: AdapterBase) -> Iterator[tuple[str, _Update]]:
    """Pairs the factors of an adapter that was opened with `like`. Refuses tensors that a later step has unpaired."""
    rest = dict(component.tensors)
    for name, scale in base.scales.items():
        if name + base.DOWN in rest and name + base.UP in rest:
            yield name, _Update(rest.pop(name + base.DOWN), rest.pop(name + base.UP), scale)
    if rest or not component.tensors:
        raise RefusedError(f"A GGUF LoRA holds pairs of factors, and this one has {some(rest) or 'no tensor'}.")


def _arranged(blueprint: Blueprint, name: str, update: _Update) -> Iterator[tuple[str, int | None, _Update]]:
    """Yields each GGUF tensor that holds a part of the weight `name`, the expert's number there, and that update."""
    expert, layer = EXPERT.fullmatch(name), LAYER.match(blueprint.plain_name(name))
    if expert and expert["expert"] and layer:
        tensor = f"blk.{layer['number']}.{_STACKS[expert['projection']]}.weight"
        if tensor in blueprint.tensor_names:
            yield tensor, int(expert["expert"]), update
            return
    place = blueprint.places.get(blueprint.plain_name(name))
    if place is None or len(place.shape) != 2:
        raise RefusedError(f"llama.cpp has no matrix for the adapter's update of {name}. {_MERGE}")
    arrangement = _of_factors(place.arrangement, name)
    if arrangement.moves_whole_rows:
        for tensor, up in zip(place.tensors, arrangement.forward(update.up), strict=True):
            yield tensor, None, update._replace(up=up)
    else:
        yield place.tensors[0], None, update._replace(down=arrangement.forward(update.down)[0])


def _of_factors(arrangement: Arrangement, name: str) -> Arrangement:
    """How a weight's arrangement acts on its LoRA factors: on the rows of B, or else on the columns of A."""
    if isinstance(arrangement, InputsLast):  # The factors of a Conv1D are already those of its transpose.
        return Arrangement()
    if not arrangement.moves_whole_rows and not isinstance(arrangement, Regrouped):
        raise RefusedError(f"llama.cpp rearranges {name} in a way that LoRA factors cannot follow. {_MERGE}")
    return arrangement


def _factors(name: str, updates: Mapping[int | None, _Update], alpha: float, experts: int) -> tuple[Node, Node]:
    """One GGUF tensor's A and B, under the file's `alpha`. For a stack, an expert without an update gets zeros."""
    rank = max(update.down.shape[0] for update in updates.values())
    pairs = {
        expert: (_padded(down, 0, rank), _padded(scaled(up, scale * rank / alpha), 1, rank))
        for expert, (down, up, scale) in updates.items()
    }
    if None in pairs:
        down, up = pairs[None]
        return (transpose(down), up) if name == GGUF_EMBEDDING else (down, up)
    blank = [_zeros(factor.shape) for factor in next(iter(pairs.values()))]
    downs, ups = zip(*(pairs.get(expert, blank) for expert in range(experts)), strict=True)
    return _stack(downs, name), _stack(ups, name)


def _stack(matrices: Sequence[Node], name: str) -> Node:
    is_mixed = len({matrix.dtype for matrix in matrices}) > 1
    return stacked(cast(matrix, FLOAT32, name) if is_mixed else matrix for matrix in matrices)


def _zeros(shape: Sequence[int]) -> Node:
    return constant(np.zeros(shape, np.float32), FLOAT32)


def _padded(matrix: Node, axis: int, length: int, start: int = 0) -> Node:
    """Extends a matrix with zeros along one axis to `length`, with its own values from `start` on."""
    if matrix.shape[axis] == length:
        return matrix
    shape = list(matrix.shape)
    shape[axis] = length - shape[axis]
    zeros = _zeros(shape)
    before, after = cut(zeros, axis, range(start)), cut(zeros, axis, range(start, shape[axis]))
    return concatenate([before, cast(matrix, FLOAT32, "a LoRA factor"), after], axis)


def as_peft_adapter(adapter: Model, base: Model) -> Model:
    """Converts a GGUF LoRA to PEFT's names and arrangement for the model `base`, with an alpha for each module."""
    source = adapter.container
    assert isinstance(source, GgufSource)
    try:
        found = language_model(base.root)
    except RefusedError as error:
        raise RefusedError(f"A GGUF LoRA is merged only into a whole model that llama.cpp runs. {error}") from None
    blueprint = found.blueprint
    alpha = _checked_alpha(source, blueprint)
    names = {name.removesuffix(_A).removesuffix(_B) for name in source.tensors}
    pairs = {name: _pair(source, name) for name in sorted(names)}
    modules: dict[str, tuple[Node, Node, int]] = {}
    for name, weight in found.weights.items():
        place = blueprint.places[name]
        if names.isdisjoint(place.tensors):
            continue
        if len(place.shape) == 2 and place.expert is None:
            arrangement = _of_factors(place.arrangement, weight.name)
            modules[weight.name] = _joined([pairs.pop(tensor, None) for tensor in place.tensors], arrangement)
            continue
        for tensor in filter(pairs.__contains__, place.tensors):
            modules |= _by_expert(tensor, *pairs.pop(tensor), weight.name)
    if pairs:
        raise RefusedError(f"The base has no place for the adapter's {some(pairs)}. Is the adapter for another base?")

    embedding = found.weights[blueprint.embedding].name
    tensors: dict[str, Node] = {}
    for name, (down, up, parts) in modules.items():
        module = name.removesuffix(".weight")
        if name == embedding:
            tensors |= {f"{module}.lora_embedding_A": transpose(down), f"{module}.lora_embedding_B": up}
        else:
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        # Without an alpha, llama.cpp's scale is one.
        tensors[f"{module}.alpha"] = constant(np.array(alpha * parts or down.shape[0], np.float32), FLOAT32)
    root = replace(Component.of(Dense(name, node) for name, node in tensors.items()), scaling=adapter.root.scaling)
    return replace(adapter, components={ROOT: root}, container=None, neighbour=lambda name: None, listing=())


def _checked_alpha(source: GgufSource, blueprint: Blueprint) -> float:
    """The alpha of a GGUF LoRA, or zero if it states none. Refuses another kind of adapter, or another base's."""
    keys = Settings.of({name: plain(value) for name, value in source.keys.items()}, "the adapter's keys")
    if keys.get("adapter.type") != "lora":
        raise keys.unexpected("adapter.type", "lora")
    if "adapter.alora.invocation_tokens" in keys:
        raise RefusedError("aLoRA acts only after certain tokens, which no merged weight can do. Serve it unmerged.")
    if keys.get(ARCHITECTURE) != blueprint.record.name:
        raise keys.unexpected(ARCHITECTURE, f"the base's, {blueprint.record.name}")
    return keys.number(_ALPHA) if keys.get(_ALPHA) else 0.0


def _pair(source: GgufSource, name: str) -> tuple[Node, Node]:
    """The decoded A and B of one tensor in a GGUF LoRA."""
    factors = []
    for key in (name + _A, name + _B):
        tensor = source.tensors.get(key)
        if tensor is None or len(tensor.shape) not in (2, 3) or not (tensor.kind.dtype or tensor.kind.layout):
            raise RefusedError(f"A GGUF LoRA holds pairs of matrices, and this one has no {key} to go with {name}.")
        (node,) = tensor.pieces
        factors.append(node if tensor.kind.dtype else ggml.decode(node, tensor.kind, FLOAT32, key))
    return factors[0], factors[1]


def _joined(pairs: Sequence[tuple[Node, Node] | None], arrangement: Arrangement) -> tuple[Node, Node, int]:
    """The A and B of one weight from those of its GGUF tensors, and how many times the rank of each it has."""
    present = [pair for pair in pairs if pair]
    if any(len(factor.shape) != 2 for pair in present for factor in pair) or len({b.shape for _, b in present}) > 1:
        raise RefusedError("The adapter's factors for the parts of one joined matrix must be matrices of one rank.")
    down, up = present[0]
    rank = up.shape[1]
    try:
        if len(pairs) == 1:
            moves_rows = arrangement.moves_whole_rows
            return (down, arrangement.backward([up]), 1) if moves_rows else (arrangement.backward([down]), up, 1)
        # Each part has its own A, so B is block-diagonal.
        whole = [pair or (_zeros(down.shape), _zeros(up.shape)) for pair in pairs]
        ups = [_padded(b, 1, len(pairs) * rank, number * rank) for number, (_, b) in enumerate(whole)]
        downs = concatenate([cast(a, FLOAT32, "a LoRA factor") for a, _ in whole], 0)
        return downs, arrangement.backward(ups), len(pairs)
    except ValueError as error:
        raise RefusedError(f"The adapter's factors do not fit the base: {error}. Is it for another base?") from error


def _by_expert(tensor: str, down: Node, up: Node, weight: str) -> dict[str, tuple[Node, Node, int]]:
    """Splits the LoRA factors of a GGUF stack into those of each expert in the module that holds `weight`."""
    projection = next((name for name, kind in _STACKS.items() if kind == tensor_kind(tensor)), None)
    if projection is None or len(down.shape) != 3 or down.shape[0] != up.shape[0] or len(up.shape) != 3:
        raise RefusedError(f"lazyckpt cannot merge the adapter's factors of {tensor} into {weight}.")
    module = experts_module(weight) or f"{weight.removesuffix('.weight').rpartition('.')[0]}.experts"
    return {f"{module}.{n}.{projection}": (member(down, n), member(up, n), 1) for n in range(down.shape[0])}

"""Weights in ggml's types. They keep their transformers names, and their parts are the tensors of a GGUF."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import ggml, ggml_types, mxfp4
from lazyckpt.formats.codecs.ggml_grids import grid_of
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.formats.codecs.nodes import kernel_float
from lazyckpt.formats.importance import MeanImportance
from lazyckpt.formats.tied_head import standing_for
from lazyckpt.graph.cast import cast
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, INT32, INT64, UINT8, DType
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import reinterpret, transpose
from lazyckpt.model import (
    ROOT,
    Change,
    Codec,
    Component,
    Config,
    Convention,
    Dense,
    Format,
    Model,
    Quantized,
    Weight,
    key_of,
)
from lazyckpt.model.grids import WeightGrid
from lazyckpt.model.weights import Capability, Importance, Parts
from lazyckpt.namings import expert_stacks
from lazyckpt.namings.arrangements import Arrangement, Indices
from lazyckpt.namings.gguf.blueprint import Blueprint, Place

_NAMES = ("{weight}", "{weight}_second")
# RoPE's frequencies, causal masks and positions, which older releases of transformers saved.
_FROM_CONFIG = ("rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias", "embeddings.position_ids")
_MULTI_TOKEN_MODULE = re.compile(r"mtp|layers\.\d+")
_UNUSED_POOLER = "embeddings are pooled from the hidden states"
_ONLY_HIDDEN_STATES = "llama.cpp gives only this model's hidden states"


@dataclass(frozen=True)
class Ggml(Codec):
    """Quantizes a weight to ggml types such as q4_k and back, after permuting or splitting it as llama.cpp needs."""

    arrangement: Arrangement
    kinds: tuple[GgmlType, ...]

    def decode(self, weight: Quantized, dtype: DType) -> Node:
        pairs = zip(weight.parts, self.kinds, strict=True)
        tensors = [ggml.decode(part, kind, kernel_float(dtype), weight.name) for part, kind in pairs]
        return cast(self.arrangement.backward(tensors), dtype, weight.name)

    def encode(self, weights: Sequence[Dense]) -> Iterator[Parts]:
        return self.search(weights, [()] * len(weights))

    @property
    def capabilities(self) -> Capability:
        return Capability.SEARCH | Capability.ALWAYS_SEARCHES | Capability.GPTQ

    @property
    def uses_importance(self) -> bool:
        return any(map(ggml.uses_importance, self.kinds))

    @property
    def cast_dtype(self) -> DType | None:
        return self.kinds[0].dtype if len(set(self.kinds)) == 1 else None

    def search(self, weights: Sequence[Dense], importances: Sequence[Importance]) -> Iterator[Parts]:
        for weight, importance in zip(weights, importances, strict=True):
            tensors = zip_longest(self.arrangement.forward(weight.node), self.kinds, importance)
            yield tuple(ggml.encode(tensor, kind, weight.name, vector) for tensor, kind, vector in tensors)

    def views(self, node: Node) -> Sequence[Node]:
        return self.arrangement.forward(node)

    def grids(self, weight: Dense) -> Sequence[WeightGrid]:
        grids = [grid for kind in self.kinds if (grid := grid_of(kind, weight.name))]
        return grids if len(grids) == len(self.kinds) else []

    def importance_from(self, vector: Node, name: str) -> Importance:
        return self.arrangement.columns(MeanImportance(vector, None, name))

    def compared_by_part(self, weight: Quantized, dense: Sequence[Node], dtype: DType) -> list[list[Node]]:
        by_part = zip(weight.parts, self.kinds, *map(self.arrangement.forward, dense), strict=True)
        return [[*shares, ggml.decode(blocks, kind, dtype, weight.name)] for blocks, kind, *shares in by_part]

    def obstacle(self, shape: Shape) -> str | None:
        return None  # The types were chosen for the shape.


@dataclass(frozen=True)
class Gguf(Convention):
    """Marks quantized weights as stored in a GGUF, which states each tensor's type and has no quantization config."""

    method = "gguf"
    fits_in_folder = False

    def describe(self, change: Change) -> Config:
        return {}  # The file gives each tensor's type.


@functools.lru_cache(maxsize=1024)
def ggml_format(arrangement: Arrangement, kinds: tuple[GgmlType, ...]) -> Format:
    """The `Format` of a weight that a GGUF stores as one or two tensors of these ggml types."""
    name = "+".join(dict.fromkeys(kind.name for kind in kinds))
    return Format(name, Ggml(arrangement, kinds), Gguf(), _NAMES[: len(kinds)])


def weight_of(name: str, place: Place, kinds: Sequence[GgmlType], parts: Sequence[Node]) -> Weight:
    """Builds one model weight from its tensors in a GGUF. It is dense if none of them is quantized."""
    if not all(kind.dtype for kind in kinds):
        return Quantized(name, place.shape, ggml_format(place.arrangement, tuple(kinds)), tuple(parts), tuple(parts))
    if len(set(kinds)) > 1:
        parts = [cast(part, FLOAT32, name) for part in parts]
    return Dense(name, place.arrangement.backward(parts))


def tensors_of(weight: Weight, place: Place) -> tuple[Sequence[GgmlType], Sequence[Node]]:
    """The ggml types and tensors that hold a weight in a GGUF without loss. Refuses a format that GGUF lacks."""
    if isinstance(weight, Dense) and isinstance(place.arrangement, Indices):
        return [ggml_types.BY_DTYPE[INT32]], place.arrangement.forward(weight.node)
    if isinstance(weight, Dense):
        dtype = kernel_float(weight.dtype) if place.is_matrix else FLOAT32
        return [ggml_types.BY_DTYPE[dtype]] * len(place.tensors), place.arrangement.forward(weight.decode(dtype))
    codec = weight.format.codec
    if isinstance(codec, Ggml) and codec.arrangement == place.arrangement:
        return codec.kinds, weight.parts
    if isinstance(codec, mxfp4.Mxfp4 | mxfp4.Mxfp4Stacks) and place.is_matrix and place.arrangement.moves_whole_rows:
        blocks: Node = ggml.RepackedMxfp4(*(reinterpret(part, UINT8) for part in weight.parts))
        if isinstance(codec, mxfp4.Mxfp4Stacks) and codec.transposed:
            blocks = transpose(blocks)  # As the dense weight lies. The arrangement turns it back.
        return [ggml_types.MXFP4] * len(place.tensors), place.arrangement.forward(blocks)
    raise RefusedError(
        f"{weight.name} is {weight.format.name} in a layout that GGUF does not have. "
        "Call dequantize (--dequantize) first, and then quantize to a type such as q8_0."
    )


@dataclass
class LanguageModel:
    """A model's weights sorted for writing a GGUF: those that go into the file, and those left out."""

    blueprint: Blueprint
    weights: dict[str, Weight] = field(default_factory=dict)
    """The weights, keyed by their names in the blueprint. Each keeps its own `name`."""
    stacks: list[expert_stacks.Stack] = field(default_factory=list)
    """The fused experts that are among `weights` one by one."""
    in_keys: dict[str, Weight] = field(default_factory=dict)
    """The vectors of integers that go into keys, by their names in the blueprint."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each of the other weights has no place in the GGUF."""
    redundant: set[str] = field(default_factory=set)
    """The weights of `left_out` that follow from the config or from other weights."""
    lacks_head: bool = False
    """Whether it has no output head, tied or not. Only an embedding model may be written so."""

    def missing_head(self) -> RefusedError:
        return RefusedError(f"{self.blueprint.head} is missing, and the config does not tie it to the embedding.")

    def multi_token_weights(self) -> dict[str, Weight]:
        """Those of `weights` that belong to multi-token layers."""
        places = self.blueprint.places
        return {name: weight for name, weight in self.weights.items() if self.blueprint.is_multi_token(places[name])}

    def multi_token_remedy(self) -> str:
        """Tells how to leave the multi-token layers out, with the patterns for that."""
        modules = dict.fromkeys(
            match[0] for match in map(_MULTI_TOKEN_MODULE.search, self.multi_token_weights()) if match
        )
        return f"leave them out with drop ({' '.join(f'--drop {module}' for module in modules) or '--drop'})"


def language_model(component: Component) -> LanguageModel:
    """Finds the weights that a GGUF holds. Refuses any that llama.cpp would miss, misread or not know."""
    weights = component.weights  # A GGUF that cannot be decoded says why here, before its lack of a config does.
    if component.naming and component.is_dense_and_rearranged:
        raise RefusedError(component.naming.remedy)
    blueprint = Blueprint(component.config)
    # A config often counts multi-token layers that the files lack, so the weights decide.
    if blueprint.multi_token and blueprint.multi_token.may_be_in(weights, blueprint.layer_count):
        count = blueprint.multi_token_count_in(filter(component.roles.is_draft, weights))
        blueprint = Blueprint(component.config, count)
    matrices = component.matrices(
        lambda stack: (
            blueprint.plain_name(stack.name) not in blueprint.places
            and (
                component.role(weights[stack.name]) is Role.FUSED_EXPERTS
                or blueprint.plain_name(next(iter(stack.matrices))) in blueprint.places
            )
        )
    )
    found = LanguageModel(blueprint, stacks=matrices.stacks)
    strangers = []
    for weight in matrices.weights.values():
        name = blueprint.plain_name(weight.name)
        if name in found.weights:
            raise RefusedError(f"{weight.name} and {found.weights[name].name} are the same weight. Drop the stale one.")
        if name in blueprint.places:
            _refuse_misfit(weight, blueprint.places[name])
            found.weights[name] = weight
        elif weight.name.endswith(_FROM_CONFIG):
            found.left_out[weight.name] = "it follows from the config"
            found.redundant.add(weight.name)
        elif name in blueprint.in_keys:
            found.in_keys[name] = weight
        elif name in blueprint.unused:
            found.left_out[weight.name] = "the model never uses it"
            found.redundant.add(weight.name)
        elif name.startswith(blueprint.record.task_heads):
            is_pooler = name.startswith("pooler.")
            found.left_out[weight.name] = _UNUSED_POOLER if is_pooler else _ONLY_HIDDEN_STATES
            found.redundant.update([weight.name] if is_pooler else [])
        elif not set(blueprint.record.towers).isdisjoint(name.split(".")):
            found.left_out[weight.name] = f"it is {Role.TOWER.value}"
        elif (reason := _reason_to_leave_out(component, weight)) and not blueprint.multi_token_count_in([name]):
            found.left_out[weight.name] = reason
        else:
            strangers.append(weight.name)
    if strangers and (naming := component.naming):
        raise RefusedError(f"These weights are arranged for {naming.label}. Call dequantize (--dequantize) first.")
    if strangers:
        raise RefusedError(
            f"llama.cpp has no place for {some(strangers)} in this {blueprint.model_type}. "
            "If the model does not need that, leave it out with drop (--drop)."
        )
    _settle_head(found)
    present = {*found.weights, *found.in_keys, blueprint.head}
    absent = [name for name in (*blueprint.places, *blueprint.in_keys) if name not in present]
    of_drafts = {
        name for name in absent if name in blueprint.places and blueprint.is_multi_token(blueprint.places[name])
    }
    if missing := [name for name in absent if name not in of_drafts]:
        raise RefusedError(f"A GGUF holds a whole model, and by its config this one lacks {some(missing)}.")
    if missing := [name for name in absent if not blueprint.is_optional(blueprint.places[name])]:
        raise RefusedError(f"The multi-token layers lack {some(missing)}. Add that, or {found.multi_token_remedy()}.")
    return found


def beside_the_root(model: Model) -> dict[str, str]:
    """Lists the tensors of a model's subfolders, each with the reason that a GGUF leaves it out."""
    parts = {folder: component for folder, component in model.components.items() if folder != ROOT}
    keys = (key_of(folder, name) for folder, component in parts.items() for name in component.tensors)
    return dict.fromkeys(keys, "it is not part of the language model")


def _refuse_misfit(weight: Weight, place: Place) -> None:
    if weight.shape != place.shape:
        raise RefusedError(f"{weight.name} has shape {list(weight.shape)}, but the config says {list(place.shape)}.")
    if isinstance(place.arrangement, Indices):
        if not isinstance(weight, Dense) or weight.dtype not in (INT32, INT64):
            raise RefusedError(f"{weight.name}: expected a table of int32 or int64.")
    elif isinstance(weight, Dense) and weight.dtype not in DENSE_FLOATS:
        raise RefusedError(f"{weight.name}: expected bfloat16, float16 or float32, found {weight.dtype}.")


def _reason_to_leave_out(component: Component, weight: Weight) -> str | None:
    # Norms and vectors have no role, so ask about a linear layer in the same module.
    role = component.roles.of(f"{weight.name.removesuffix('.weight')}.linear.weight", (1, 1))
    return f"it is {role.value}" if role in (Role.TOWER, Role.DRAFT) else None


def _settle_head(found: LanguageModel) -> None:
    blueprint = found.blueprint
    if not blueprint.head:
        return
    is_tied = blueprint.settings.get("tie_word_embeddings") is True
    if blueprint.head not in found.weights and not is_tied:
        found.lacks_head = True
        if blueprint.record.is_tied is not None:
            raise found.missing_head()
    if blueprint.record.is_tied and not is_tied:
        raise RefusedError(f"llama.cpp runs {blueprint.model_type} only with tie_word_embeddings.")
    if blueprint.record.is_tied and blueprint.head in found.weights:
        head = found.weights.pop(blueprint.head)
        found.left_out[head.name] = "the config ties it to the embedding"
        found.redundant.add(head.name)
        if blueprint.embedding in found.weights:
            found.weights[blueprint.embedding] = standing_for(found.weights[blueprint.embedding], head, "llama.cpp", "")
    if blueprint.record.is_tied is False and blueprint.head not in found.weights:
        raise RefusedError(
            f"llama.cpp needs a {blueprint.model_type} to have its own {blueprint.head}, "
            "and this one has tie_word_embeddings."
        )

"""Assigns each matrix the ggml type that it has in one of llama.cpp's mixes, such as q4_k_m."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lazyckpt.architectures import Role
from lazyckpt.containers.gguf.source import ARCHITECTURE, GgufSource
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.ggml_types import IQ3_S, IQ3_XXS, Q2_K, GgmlType
from lazyckpt.formats.conventions.gguf import Ggml, beside_the_root, ggml_format, language_model, tensors_of, weight_of
from lazyckpt.formats.ggml_mixes import MIXES, Mix, choose_types, mix_named, needs_importance
from lazyckpt.formats.importance import Imatrix, ImatrixKey
from lazyckpt.formats.scheme import Candidate
from lazyckpt.formats.schemes import SCHEMES
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.regions import Shape
from lazyckpt.loaders import LOADERS
from lazyckpt.model import ROOT, Dense, Format, Model, Quantized, Weight
from lazyckpt.namings.arrangements import Arrangement, InputsLast
from lazyckpt.namings.expert_stacks import Stack
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
from lazyckpt.namings.gguf.tensors import is_quantizable
from lazyckpt.steps.patterns import Selection, names_of, select
from lazyckpt.steps.quantize.assignment import Assignment, Chosen
from lazyckpt.steps.quantize.request import Request

_LLAMA_CPP = LOADERS["llama.cpp"]
_ROLES: dict[tuple[str, ...], Role] = {(GGUF_EMBEDDING,): Role.EMBEDDING, (GGUF_HEAD,): Role.HEAD}


def assign_mix(model: Model, request: Request) -> Assignment:
    """Gives each matrix that `include` and `exclude` select its ggml type in a llama.cpp mix, such as q4_k_m."""
    mix = mix_named(request.format)
    if mix is None:
        known = f"{', '.join(SCHEMES)}. For GGUF: {', '.join(MIXES)}"
        families = "Only quantize with fit (--fit) takes gguf or compressed-tensors."
        raise RefusedError(f"Unknown format {request.format!r}. Choose from: {known}. {families}")
    if request.options:
        raise RefusedError(f"{mix.name} has no option {some(request.options)}. It takes: none.")
    return assign_types(model, request, mix, file_weights(model))


def assign_types(
    model: Model, request: Request, mix: Mix, found: "FileWeights", kinds: Mapping[str, GgmlType] | None = None
) -> Assignment:
    """Gives each selected matrix its type in the mix, or else the one that `kinds` has for its tensor."""
    if request.target is not None and str(request.target).lower() != _LLAMA_CPP.target:
        raise RefusedError(f"{mix.name} is for {_LLAMA_CPP.name}, and not for the target {request.target!r}.")
    choice = _MixChoice(found, mix, request, kinds)
    names = {folder: names_of(component) for folder, component in model.components.items()}
    names[ROOT] += choice.stack_of
    chosen = choice.choose(select(names, request.include, request.exclude)[ROOT])
    if not chosen.matrices:
        reasons = some(f"{name} ({why})" for name, why in choice.left_alone.items())
        advice = " To quantize it anew, call dequantize (--dequantize) first." if model.root.quantized else ""
        raise RefusedError(f"Nothing is left to quantize to {mix.name}: {reasons}.{advice}")
    if choice.need_importance and request.calibration is None:
        raise RefusedError(
            f"As in llama.cpp, {mix.name} needs a calibration (--calibration): text, 'builtin' or an imatrix. "
            "The smallest mixes that need none are q2_k and iq3_s."
        )
    return Assignment(
        name=mix.name,
        usual_format=ggml_format(Arrangement(), (mix.usual,)),
        chosen={ROOT: chosen},
        nbytes=sum(matrix.node.nbytes for matrix in chosen.matrices),
        actions=choice.actions,
        left_alone=choice.left_alone | dict(choice.found.left_out) | beside_the_root(model),
        notes=choice.fallback_notes(),
        mix=mix.name if mix.usual.layout else None,
        imatrix_keys=choice.imatrix_keys,
        need_importance=choice.need_importance,
        unmeasured=choice.found.multi_token,
    )


class FileWeights(NamedTuple):
    """The weights that go into a GGUF, and what llama.cpp's choice of their types depends on."""

    architecture: str
    keys: Mapping[str, Any]
    """Without the architecture's name before them."""
    weights: Sequence[Weight]
    places: Mapping[str, Place]
    """By each weight's name."""
    expert_count: int = 0
    stacks: Sequence[Stack] = ()
    left_out: Mapping[str, str] = {}
    multi_token: Collection[str] = ()
    """The names of the weights of multi-token layers."""
    redundant: Collection[str] = ()
    """Those of `left_out` that follow from the config or from other weights."""

    def matrix_shapes(self) -> dict[str, Shape]:
        """The shape of each tensor that may be quantized, by its name in the GGUF."""
        shapes: dict[str, Shape] = {}
        for place in self.places.values():
            if place.is_matrix and place.tensors[0] not in shapes:
                shapes |= dict(zip(place.tensors, place.stored_shapes(self.expert_count), strict=True))
        return shapes


def own_places(source: GgufSource) -> dict[str, Place]:
    """Describes each tensor of a GGUF that may be quantized, or is so already, as a weight under its own name."""
    architecture = str(source.keys[ARCHITECTURE])
    return {
        name: Place((name,), Arrangement(), None, tensor.shape, is_matrix=True)
        for name, tensor in source.tensors.items()
        if (tensor.kind.dtype in DENSE_FLOATS or tensor.kind.layout)
        and is_quantizable(architecture, name, tensor.shape)
    }


def file_weights(model: Model) -> FileWeights:
    """Finds the weights of a model that go into its GGUF, and their places there."""
    source = model.container
    if isinstance(source, GgufSource) and source.problem:
        prefix = f"{source.keys[ARCHITECTURE]}."
        keys = {key.removeprefix(prefix): value for key, value in source.keys.items() if key.startswith(prefix)}
        return FileWeights(prefix[:-1], keys, list(model.root.weights.values()), own_places(source))
    found = language_model(model.root)
    blueprint = found.blueprint
    places = {weight.name: blueprint.places[name] for name, weight in found.weights.items()}
    weights = list(found.weights.values())
    multi_token = {weight.name for weight in found.multi_token_weights().values()}
    architecture, experts = blueprint.record.name, blueprint.expert_count
    return FileWeights(
        architecture,
        blueprint.keys,
        weights,
        places,
        experts,
        found.stacks,
        found.left_out,
        multi_token,
        found.redundant,
    )


def _role_of(place: Place) -> Role:
    is_conv1d = isinstance(place.arrangement, InputsLast) and len(place.shape) == 2
    return _ROLES.get(place.tensors, Role.CONV1D if is_conv1d else Role.LINEAR)


class _MixChoice:
    """Chooses which of a language model's weights a llama.cpp mix quantizes, and the ggml type of each."""

    def __init__(self, found: FileWeights, mix: Mix, request: Request, kinds: Mapping[str, GgmlType] | None) -> None:
        self.found = found
        self.stack_of = {name: stack.name for stack in found.stacks for name in stack.matrices}
        self.actions: dict[str, str] = {}
        self.left_alone: dict[str, str] = {}
        self.need_importance: set[str] = set()
        self._mix = mix
        self._fake = request.fake
        self._places = found.places
        if kinds is None:
            has_importance = request.calibration is not None
            shapes = found.matrix_shapes()
            self._types = choose_types(mix, found.architecture, found.keys, shapes, has_importance=has_importance)
        else:
            self._types = {tensor: (kind, kind) for tensor, kind in kinds.items()}
        self._formats: dict[str, Format] = {}
        self._fallbacks: dict[str, tuple[GgmlType, GgmlType]] = {}
        # Neither a calibration nor llama-imatrix runs multi-token layers.
        measured = request.calibration.entries if isinstance(request.calibration, Imatrix) else {}
        drafting = {tensor for name in found.multi_token for tensor in found.places[name].tensors}
        self._unmeasured = drafting.difference(measured)
        self._widened: set[str] = set()

    def _kind(self, tensor: str) -> GgmlType:
        """A tensor's type. Where llama-quantize would stop for want of its importance, the next that needs none."""
        kind = self._types[tensor][1]
        if tensor not in self._unmeasured or kind is Q2_K or not needs_importance(self._mix, tensor, kind):
            return kind
        self._widened.add(tensor)
        return IQ3_S if kind is IQ3_XXS else Q2_K

    def choose(self, selection: Selection) -> Chosen:
        matrices = []
        repacked: list[Weight] = []
        is_chosen: dict[tuple[str, ...], bool] = {}
        for weight in self.found.weights:
            place = self._places[weight.name]
            key = self.stack_of.get(weight.name, weight.name)
            if not isinstance(weight, Dense):
                repacked += self._repacked(weight, place)
            elif place.is_matrix:
                reason = selection.reason_to_skip([weight.name, key])
                if is_chosen.setdefault(place.tensors, not reason) == bool(reason):
                    raise RefusedError(
                        f"A GGUF holds {weight.name} in one tensor with the other experts. Choose all of them, or none."
                    )
                if reason:
                    self.left_alone[key] = reason
                else:
                    self._assign(weight, place, key)
                    matrices.append(Candidate(weight.name, weight.node, _role_of(place)))
            elif len(weight.shape) > 1:
                self.left_alone[key] = "llama.cpp needs it in float32"
        stacks = [stack for stack in self.found.stacks if not self._formats.keys().isdisjoint(stack.matrices)]
        return Chosen(matrices, lambda matrix: self._formats[matrix.name], stacks, repacked, keeps_order=True)

    def _repacked(self, weight: Quantized, place: Place) -> Iterator[Weight]:
        """Repacks an MXFP4 weight losslessly as ggml's, unless it is ggml's already. Refuses other formats."""
        moved = weight_of(weight.name, place, *tensors_of(weight, place))
        if self._fake or isinstance(weight.format.codec, Ggml):
            self.left_alone[weight.name] = f"it is already {weight.format.name}"
        else:
            self.actions |= dict.fromkeys(weight.tensors(), "repacked as ggml's mxfp4, without loss")
            yield moved

    def _assign(self, weight: Dense, place: Place, key: str) -> None:
        kinds = tuple(map(self._kind, place.tensors))
        self._fallbacks |= {name: self._types[name] for name in place.tensors if len(set(self._types[name])) > 1}
        self.need_importance.update(
            name
            for name, kind in zip(place.tensors, kinds, strict=True)
            if name not in self._unmeasured and needs_importance(self._mix, name, kind)
        )
        self._formats[weight.name] = format = ggml_format(place.arrangement, kinds)
        verb = "cast to" if format.codec.cast_dtype else "quantized to"
        if self._fake:
            verb = "rounded through"
        self.actions[key] = f"{verb} {' and '.join(dict.fromkeys(map(str, kinds)))}"

    def fallback_notes(self) -> list[str]:
        """Notes on tensors that get a fallback ggml type, for the length of their rows or for want of importance."""
        counts = Counter(self._fallbacks.values())
        notes = [
            f"{wanted} needs rows whose length is a multiple of {wanted.block}, "
            f"so {count} {'tensor gets' if count == 1 else 'tensors get'} {kind} instead, as in llama.cpp."
            for (wanted, kind), count in counts.items()
        ]
        if self._widened:
            notes.append(
                f"{len(self._widened)} tensors of the multi-token layers have no importance, "
                "so they get q2_k or iq3_s, which need none."
            )
        return notes

    def imatrix_keys(self, matrix: Candidate) -> Sequence[ImatrixKey | None]:
        if matrix.role is Role.EMBEDDING:
            return [None]
        place = self._places[matrix.name]
        experts = self.found.expert_count
        tensors = zip(place.tensors, place.arrangement.shapes(place.shape), strict=True)
        is_optional = place.tensors == (GGUF_HEAD,) or matrix.name in self.found.multi_token
        return [ImatrixKey(name, shape, place.expert, experts, is_optional) for name, shape in tensors]

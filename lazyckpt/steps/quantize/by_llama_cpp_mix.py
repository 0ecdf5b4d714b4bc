"""Assigns each matrix the ggml type that it has in one of llama.cpp's mixes, such as q4_k_m."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lazyckpt.architectures import Role
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.formats.conventions.gguf import Ggml, beside_the_root, ggml_format, language_model, tensors_of, weight_of
from lazyckpt.formats.ggml_mixes import MIXES, Mix, choose_types, mix_named, needs_importance
from lazyckpt.formats.importance import ImatrixKey
from lazyckpt.formats.scheme import Candidate
from lazyckpt.formats.schemes import SCHEMES
from lazyckpt.graph.regions import Shape
from lazyckpt.loaders import LOADERS
from lazyckpt.model import ROOT, Component, Dense, Format, Model, Quantized, Weight
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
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
        raise RefusedError(f"Unknown format {request.format!r}. Choose from: {known}.")
    if request.options:
        raise RefusedError(f"{mix.name} has no option {some(request.options)}. It takes: none.")
    if request.target is not None and str(request.target).lower() != _LLAMA_CPP.target:
        raise RefusedError(f"{mix.name} is for {_LLAMA_CPP.name}, and not for the target {request.target!r}.")
    choice = _MixChoice(model.root, mix, request)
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
        left_alone=choice.left_alone | choice.found.left_out | beside_the_root(model),
        notes=choice.fallback_notes(),
        mix=mix.name if mix.usual.layout else None,
        imatrix_keys=choice.imatrix_keys,
        need_importance=choice.need_importance,
    )


class _MixChoice:
    """Chooses which of a language model's weights a llama.cpp mix quantizes, and the ggml type of each."""

    def __init__(self, component: Component, mix: Mix, request: Request) -> None:
        self.found = found = language_model(component)
        self.stack_of = {name: stack.name for stack in found.stacks for name in stack.matrices}
        self.actions: dict[str, str] = {}
        self.left_alone: dict[str, str] = {}
        self.need_importance: set[str] = set()
        self._mix = mix
        self._fake = request.fake
        self._places = {weight.name: found.blueprint.places[name] for name, weight in found.weights.items()}
        has_importance = request.calibration is not None
        architecture, keys = found.blueprint.record.name, found.blueprint.keys
        self._types = choose_types(mix, architecture, keys, self._matrix_shapes(), has_importance=has_importance)
        self._formats: dict[str, Format] = {}
        self._fallbacks: dict[str, tuple[GgmlType, GgmlType]] = {}

    def _matrix_shapes(self) -> dict[str, Shape]:
        shapes = {}
        for place in self._places.values():
            stacked = () if place.expert is None else (self.found.blueprint.expert_count,)
            for name, shape in zip(place.tensors, place.arrangement.shapes(place.shape), strict=True):
                if place.is_matrix:
                    shapes[name] = (*stacked, *shape)
        return shapes

    def choose(self, selection: Selection) -> Chosen:
        matrices = []
        repacked: list[Weight] = []
        is_chosen: dict[tuple[str, ...], bool] = {}
        for weight in self.found.weights.values():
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
                    matrices.append(Candidate(weight.name, weight.node, _ROLES.get(place.tensors, Role.LINEAR)))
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
        kinds = tuple(self._types[name][1] for name in place.tensors)
        self._fallbacks |= {name: self._types[name] for name in place.tensors if len(set(self._types[name])) > 1}
        self.need_importance.update(
            name for name, kind in zip(place.tensors, kinds, strict=True) if needs_importance(self._mix, name, kind)
        )
        self._formats[weight.name] = format = ggml_format(place.arrangement, kinds)
        verb = "cast to" if format.codec.cast_dtype else "quantized to"
        if self._fake:
            verb = "rounded through"
        self.actions[key] = f"{verb} {' and '.join(dict.fromkeys(map(str, kinds)))}"

    def fallback_notes(self) -> list[str]:
        """Notes on tensors that get a fallback ggml type, as their rows are not whole blocks of the mix's."""
        counts = Counter(self._fallbacks.values())
        return [
            f"The rows of {count} tensors are not whole blocks of {wanted}, so as in llama.cpp those are {kind}."
            for (wanted, kind), count in counts.items()
        ]

    def imatrix_keys(self, matrix: Candidate) -> Sequence[ImatrixKey | None]:
        if matrix.role is Role.EMBEDDING:
            return [None]
        place = self._places[matrix.name]
        experts = self.found.blueprint.expert_count
        tensors = zip(place.tensors, place.arrangement.shapes(place.shape), strict=True)
        return [ImatrixKey(name, shape, place.expert, experts, name == GGUF_HEAD) for name, shape in tensors]

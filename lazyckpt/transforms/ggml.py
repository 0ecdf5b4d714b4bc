"""`quantize` and `fake_quantize` to one of llama.cpp's mixes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.ggml import uses_importance
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.formats.conventions.gguf import (
    Ggml,
    LanguageModel,
    beside_the_root,
    language_model,
    tensors_of,
    weight_of,
)
from lazyckpt.formats.ggml_mixes import NEEDS_IMPORTANCE, Mix, choose_types
from lazyckpt.graph.regions import Shape
from lazyckpt.loaders.llama_cpp import LLAMA_CPP
from lazyckpt.model import ROOT, Component, Dense, Model, Step, Weight
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.transforms.ggml_importance import Importance, importance_for
from lazyckpt.transforms.methods import Accuracy, moved_layers_hazards
from lazyckpt.transforms.patterns import Selection, names_of, select


def quantize_to_mix(
    model: Model,
    mix: Mix,
    include: list[str] | None,
    exclude: list[str] | None,
    options: Mapping[str, Any],
    fake: bool,
    target: str | None,
    accuracy: Accuracy,
) -> Model:
    """The mix gives each matrix its type, as if all were chosen. `include` and `exclude` then say which are encoded."""
    if options:
        raise RefusedError(f"{mix.name} has no option {some(options)}. It takes: none.")
    if target is not None and str(target).lower() != LLAMA_CPP.target:
        raise RefusedError(f"{mix.name} is for {LLAMA_CPP.name}, and not for the target {target!r}.")
    found = language_model(model.root)
    importance = importance_for(model, accuracy, mix.name)
    if mix is NEEDS_IMPORTANCE and not importance.is_given:
        raise RefusedError(f"As in llama.cpp, {mix.name} needs a calibration (--calibration). Or choose q2_k.")
    names = {folder: names_of(component) for folder, component in model.components.items()}
    names[ROOT] += [name for stack in found.stacks for name in stack.matrices]
    encoding = _Encoding(model.root, found, mix, importance, fake)
    encoding.encode(select(names, include, exclude)[ROOT])
    if not encoding.encoded_bytes:
        reasons = some(f"{name} ({why})" for name, why in encoding.left_alone.items())
        advice = " To quantize it anew, call dequantize (--dequantize) first." if model.root.quantized else ""
        raise RefusedError(f"Nothing is left to quantize to {mix.name}: {reasons}.{advice}")
    if mix is NEEDS_IMPORTANCE and importance.lacking:
        raise RefusedError(f"{mix.name} needs every matrix's importance, and has none for {some(importance.lacking)}.")

    left_alone = encoding.left_alone | found.left_out | beside_the_root(model)
    step = Step(
        "fake_quantize" if fake else "quantize",
        {"format": mix.name, "include": include, "exclude": exclude, **importance.options},
        encoding.actions,
        left_alone=left_alone,
        share=encoding.encoded_bytes / model.nbytes,
        notes=encoding.notes(),
        warnings=tuple(importance.warnings()),
        hazards=tuple(moved_layers_hazards(model, accuracy)),
        repeatable=importance.is_repeatable,
        conclude=importance.conclude,
    )
    if not fake:
        stated_mix = mix.name if mix.usual.layout else model.ggml_mix
        model = replace(model, target=None, chose_format=True, ggml_mix=stated_mix)
    return model.after(step, {ROOT: encoding.result()}, reading=importance.reading)


class _Encoding:
    def __init__(
        self, component: Component, found: LanguageModel, mix: Mix, importance: Importance, fake: bool
    ) -> None:
        self._component = component
        self._found = found
        self._importance = importance
        self._fake = fake
        self._places = {name: found.blueprint.places[name] for name in found.weights}
        self._types = choose_types(mix, found.blueprint, self._matrix_shapes(), importance.is_given)
        self._stack_of = {name: stack.name for stack in found.stacks for name in stack.matrices}
        self._encoded: dict[str, Weight] = {}
        self._fallbacks: dict[str, tuple[GgmlType, GgmlType]] = {}
        self.actions: dict[str, str] = {}
        self.left_alone: dict[str, str] = {}
        self.encoded_bytes = 0

    def _matrix_shapes(self) -> dict[str, Shape]:
        shapes = {}
        for place in self._places.values():
            stacked = () if place.expert is None else (self._found.blueprint.expert_count,)
            for name, shape in zip(place.tensors, place.arrangement.shapes(place.shape), strict=True):
                if place.is_matrix:
                    shapes[name] = (*stacked, *shape)
        return shapes

    def encode(self, selection: Selection) -> None:
        is_chosen: dict[tuple[str, ...], bool] = {}
        for name, weight in self._found.weights.items():
            place = self._places[name]
            key = self._stack_of.get(weight.name, weight.name)
            if not isinstance(weight, Dense):
                self._keep_quantized(weight, place)
            elif place.is_matrix:
                reason = selection.reason_to_skip([weight.name, key])
                if is_chosen.setdefault(place.tensors, not reason) == bool(reason):
                    raise RefusedError(
                        f"A GGUF holds {weight.name} in one tensor with the other experts. Choose all of them, or none."
                    )
                if reason:
                    self.left_alone[key] = reason
                else:
                    self._encode(weight, place, key)
            elif len(weight.shape) > 1:
                self.left_alone[key] = "llama.cpp needs it in float32"

    def _keep_quantized(self, weight: Weight, place: Place) -> None:
        """Refuses a format that GGUF has no twin of."""
        moved = weight_of(weight.name, place, *tensors_of(weight, place))
        assert not isinstance(weight, Dense)
        if self._fake or isinstance(weight.format.codec, Ggml):
            self.left_alone[weight.name] = f"it is already {weight.format.name}"
            return
        self._encoded[weight.name] = moved
        self.actions |= dict.fromkeys(weight.tensors(), "repacked as ggml's mxfp4, without loss")

    def _encode(self, weight: Dense, place: Place, key: str) -> None:
        kinds = tuple(self._types[name][1] for name in place.tensors)
        self._fallbacks |= {name: self._types[name] for name in place.tensors if len(set(self._types[name])) > 1}
        importances: Sequence[Any] = [None] * len(kinds)
        if any(map(uses_importance, kinds)):
            importances = self._importance.of(weight, place, self._found.blueprint.expert_count)
        encoded = weight_of(weight.name, place, kinds, Ggml(place.arrangement, kinds).encode_one(weight, importances))
        self._encoded[weight.name] = Dense(weight.name, encoded.decode(weight.dtype)) if self._fake else encoded
        verb = "cast to" if isinstance(encoded, Dense) else "quantized to"
        if self._fake:
            verb = "rounded through"
        self.actions[key] = f"{verb} {' and '.join(dict.fromkeys(map(str, kinds)))}"
        self.encoded_bytes += weight.node.nbytes

    def notes(self) -> tuple[str, ...]:
        counts = Counter(self._fallbacks.values())
        return tuple(
            f"The rows of {count} tensors are not whole blocks of {wanted}, so as in llama.cpp those are {kind}."
            for (wanted, kind), count in counts.items()
        )

    def result(self) -> Component:
        weights = dict(self._component.weights)
        encoded = dict(self._encoded)
        for stack in self._found.stacks:
            if encoded.keys().isdisjoint(stack.matrices):
                continue
            matrices = [encoded.pop(name, Dense(name, node)) for name, node in stack.matrices.items()]
            if self._fake:
                nodes = [matrix.node for matrix in matrices if isinstance(matrix, Dense)]
                weights[stack.name] = Dense(stack.name, stack.join(nodes))
            else:
                del weights[stack.name]
                weights |= {matrix.name: matrix for matrix in matrices}
        return self._component.with_weights((weights | encoded).values())

"""How `quantize` chooses scales and codes: the nearest, by a search, or by GPTQ. docs/accuracy.md compares them."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyckpt.architectures import Role
from lazyckpt.architectures.configs import multi_token_layer_count
from lazyckpt.architectures.drafts import DECODER_LAYER
from lazyckpt.architectures.names import LAYER
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs import nvfp4
from lazyckpt.formats.codecs.search import Search, can_search, searches
from lazyckpt.formats.conventions.compressed_tensors.convention import INPUT_GLOBAL_SCALE
from lazyckpt.formats.importance import Imatrix, InputStatistics
from lazyckpt.formats.scheme import Candidate, Scheme
from lazyckpt.graph.device import Findings
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import constant
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.inference import Data
from lazyckpt.model import Format, Model, Quantized, key_of
from lazyckpt.model.weights import Parts
from lazyckpt.transforms import calibrate

if TYPE_CHECKING:
    from lazyckpt.inference.gptq.work import GptqWork

METHODS = ("nearest", "search", "gptq")


@dataclass(frozen=True)
class Calibrated:
    """Statistics that are saved, or that are yet to be computed from `sequences`."""

    statistics: InputStatistics
    model: Model
    """What they are read from."""
    sequences: Sequence[Sequence[int]] | None = None


@dataclass(frozen=True)
class Accuracy:
    """The options of `quantize` that serve every format, as the user gave them."""

    method: str | None = None
    calibration: Calibrated | Imatrix | Data | None = None
    activations: bool = False
    samples: int | None = None
    length: int | None = None


NEAREST = Accuracy()


class Method:
    """Rounds to the nearest code, under the format's own rule for scales."""

    name = "nearest"

    def __init__(self, calibrated: Calibrated | None, activations: bool) -> None:
        self._calibrated = calibrated
        self._activations = activations
        self._keys: list[str] = []
        """The weights for which the calibration is used."""

    @property
    def options(self) -> dict[str, Any]:
        """For the recipe. A default is left out."""
        options: dict[str, Any] = {}
        if self.name != "nearest":
            options["method"] = self.name
        if self._calibrated:
            options["calibration"] = self._calibrated.statistics.data_digest
        if self._activations:
            options["activations"] = True
        return options

    @property
    def reading(self) -> Model | None:
        """What the result draws on besides the model."""
        return replace(self._calibrated.model, steps=()) if self._calibrated else None

    @property
    def is_repeatable(self) -> bool:
        return not self._calibrated or all(step.repeatable for step in self._calibrated.model.steps)

    def encode(self, folder: str, scheme: Scheme, weights: Sequence[Candidate]) -> list[Quantized]:
        """One for each weight, in order."""
        if self._calibrated:
            self._keys += [key_of(folder, weight.name) for weight in weights]
        encoded = scheme.encode(weights, partial(self._encode_alike, folder))
        if self._activations and self._calibrated:
            return _with_input_scales(folder, scheme.format, encoded, self._calibrated.statistics)
        return encoded

    def conclude(self, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
        if self._calibrated is None:
            return {}, ()
        return calibrate.conclude(self._calibrated.statistics, self._keys, findings)

    def _encode_alike(self, folder: str, format: Format, weights: Sequence[Candidate]) -> Iterator[Quantized]:
        return format.encode(weights)


class _Searching(Method):
    name = "search"

    def _encode_alike(self, folder: str, format: Format, weights: Sequence[Candidate]) -> Iterator[Quantized]:
        if not can_search(format.codec):
            raise RefusedError(f"{weights[0].name} is packed as a whole stack, which only method nearest can encode.")
        importances = [self._importance(folder, weight) for weight in weights]
        for weight, search in zip(weights, searches(format.codec, weights, importances), strict=True):
            yield format.holding(weight, self._parts(format, weight, search))

    def _importance(self, folder: str, weight: Candidate) -> Node:
        inputs = weight.shape[0 if weight.role is Role.CONV1D else 1]
        if self._calibrated is None:
            return _all_alike(inputs)
        return self._calibrated.statistics.importance(key_of(folder, weight.name), inputs)

    def _parts(self, format: Format, weight: Candidate, search: Search) -> Parts:
        return *search.parts(), *search.shared


class _Gptq(_Searching):
    """A weight outside the layers, such as the head, only gets the search."""

    name = "gptq"

    def __init__(self, model: Model, work: "GptqWork", activations: bool) -> None:
        reading = replace(model, sources=(work,), local_inputs=())
        super().__init__(Calibrated(work.statistics, reading), activations)
        self._work = work

    def conclude(self, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
        figures, warnings = super().conclude(findings)
        return figures, (*warnings, *self._work.warnings)

    def _parts(self, format: Format, weight: Candidate, search: Search) -> Parts:
        if weight.name not in self._work.reachable:
            return super()._parts(format, weight, search)
        return self._work.add(search, lambda parts: format.holding(weight, parts).decode(weight.dtype))


def make_method(model: Model, scheme: Scheme, accuracy: Accuracy, fake: bool) -> Method:
    name = method_name(accuracy)
    _refuse_senseless(name, scheme, accuracy, fake)
    if name == "gptq":
        return _Gptq(model, _gptq_work(model, accuracy), accuracy.activations)
    kind = _Searching if name == "search" else Method
    return kind(calibrated_from(model, accuracy), accuracy.activations)


def method_name(accuracy: Accuracy) -> str:
    if accuracy.method is None:
        return "nearest" if accuracy.calibration is None else "search"
    name = str(accuracy.method).lower()
    if name not in METHODS:
        raise RefusedError(f"Unknown method {accuracy.method!r}. Choose from: {', '.join(METHODS)}.")
    return name


def _refuse_senseless(name: str, scheme: Scheme, accuracy: Accuracy, fake: bool) -> None:
    give = "Give calibration (--calibration): a file of text like the model's use, or 'builtin'."
    has_calibration = accuracy.calibration is not None
    is_nvfp4 = isinstance(scheme.format.codec, nvfp4.Nvfp4)
    if not isinstance(accuracy.activations, bool):
        raise RefusedError(f"activations: expected True or False, found {accuracy.activations!r}.")
    if accuracy.activations and (fake or not is_nvfp4):
        raise RefusedError("Only quantize with nvfp4 stores input scales. Leave out activations (--activations).")
    if accuracy.activations and not has_calibration:
        raise RefusedError(f"Input scales are measured on data. {give}")
    if name == "nearest" and has_calibration and not accuracy.activations:
        raise RefusedError("Method nearest has no use for a calibration. Leave out one of them.")
    if name != "nearest" and not can_search(scheme.format.codec):
        raise RefusedError(
            f"Here {scheme.name} is only rounded to the nearest. A search, GPTQ and a calibration serve the "
            "matrices of int4, int8, nvfp4 and mxfp4."
        )
    if name == "gptq" and not has_calibration:
        raise RefusedError(f"GPTQ runs the model on data. {give}")
    if name == "search" and not has_calibration and not is_nvfp4:
        raise RefusedError(f"Without data, a search gains nothing in {scheme.name}. {give}")
    if isinstance(accuracy.calibration, Imatrix):
        raise RefusedError(f"An imatrix serves only llama.cpp's types. For {scheme.name}, calibrate on text.")
    refuse_unused_sizes(accuracy)


def refuse_unused_sizes(accuracy: Accuracy) -> None:
    has_data = not isinstance(accuracy.calibration, Calibrated | Imatrix | None)
    if not has_data and (accuracy.samples is not None or accuracy.length is not None):
        raise RefusedError("samples and length say how much of the data to use, and there is no data here.")


def moved_layers_hazards(model: Model, accuracy: Accuracy) -> list[Hazard]:
    """Finds a calibration of the model before or after `keep_layers`. Statistics go by the layers' numbers."""
    given = accuracy.calibration
    if not isinstance(given, Calibrated | Imatrix) or method_name(accuracy) == "gptq":
        return []
    is_imatrix = isinstance(given, Imatrix)
    moves = "" if isinstance(given, Imatrix) else given.statistics.layer_moves
    names = given.entries if isinstance(given, Imatrix) else given.statistics.names
    if moves != model.layer_moves:
        cause = "keep_layers has renumbered the layers of the model or of its calibration, and not alike."
    elif beyond := _layers_beyond(model, names, is_imatrix=is_imatrix):
        cause = f"The calibration has statistics of {some(beyond)}, so the model has lost layers since."
    else:
        return []
    cause += " Each layer may get another's statistics."
    return [Hazard(Risk.STALE_CALIBRATION, cause, "Calibrate the model that is quantized.")]


def _layers_beyond(model: Model, names: Iterable[str], *, is_imatrix: bool) -> list[str]:
    """The layers among these names that come after the last one that the model had when it was opened."""
    component = model.root
    count = read_sizes(component.config or {}).get("num_hidden_layers")
    if count is None:
        return []
    count += multi_token_layer_count(component.config)
    layers = {found[0]: int(found["number"]) for found in map(LAYER.match, names) if found}
    in_decoder = (layer for layer in layers if is_imatrix or DECODER_LAYER.fullmatch(layer))
    opened = (found for found in map(DECODER_LAYER.match, model.source_keys) if found)
    count = max([count, *(int(found[1]) + 1 for found in opened)])
    return [layer.rstrip(".") for layer in in_decoder if layers[layer] >= count]


def calibrated_from(model: Model, accuracy: Accuracy) -> Calibrated | None:
    data = accuracy.calibration
    assert not isinstance(data, Imatrix)
    if data is None or isinstance(data, Calibrated):
        return data
    work = calibrate.calibration_work(model, data, accuracy.samples, accuracy.length)
    return Calibrated(work.statistics, replace(model, sources=(work,), local_inputs=()))


def _gptq_work(model: Model, accuracy: Accuracy) -> "GptqWork":
    data = accuracy.calibration
    if isinstance(data, Calibrated):
        data = data.sequences
    if data is None or isinstance(data, Imatrix):
        raise RefusedError("GPTQ needs the data itself, which a saved calibration does not hold. Give the text.")
    dense, network = calibrate.runnable(model, "GPTQ")
    from lazyckpt.inference.data import tokens_of
    from lazyckpt.inference.gptq.work import GptqWork

    return GptqWork(dense, network, tokens_of(data, dense, network, accuracy.samples, accuracy.length))


@functools.lru_cache(maxsize=64)
def _all_alike(inputs: int) -> Node:
    return constant(np.ones(inputs, np.float32), FLOAT32)


def _with_input_scales(
    folder: str, format: Format, weights: Sequence[Quantized], statistics: InputStatistics
) -> list[Quantized]:
    """Weights that an engine joins read one input, and it keeps one scale for them."""
    scales: dict[str, Node] = {}
    for names in format.codec.scale_sets(weight.name for weight in weights):
        shared = nvfp4.InputScale(names[0], [statistics.amax(key_of(folder, name)) for name in names])
        scales |= dict.fromkeys(names, shared)
    return [replace(weight, companions=((INPUT_GLOBAL_SCALE, scales[weight.name]),)) for weight in weights]

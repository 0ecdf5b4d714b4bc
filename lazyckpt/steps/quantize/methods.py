"""The quantizer's second stage, which chooses scales and codes: the nearest, by a search, or by GPTQ.

docs/accuracy.md compares the methods. Each serves any codec that has the capabilities that it needs.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lazyckpt.errors import RefusedError
from lazyckpt.formats.codecs import nvfp4
from lazyckpt.formats.conventions.compressed_tensors.convention import INPUT_GLOBAL_SCALE
from lazyckpt.formats.importance import Imatrix
from lazyckpt.formats.scheme import Candidate
from lazyckpt.graph.device import Findings
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Codec, Conclusion, Model, Quantized, key_of
from lazyckpt.model.folds import Fold, folds_of
from lazyckpt.model.origins import Origins
from lazyckpt.model.weights import Capability, Importance, Parts
from lazyckpt.steps import calibrate
from lazyckpt.steps.quantize.assignment import Assignment, Chosen
from lazyckpt.steps.quantize.request import Calibrated, Request
from lazyckpt.steps.quantize.statistics import CalibrationSource, StatisticsSource, statistics_source

if TYPE_CHECKING:
    from lazyckpt.inference.gptq.work import GptqWork

METHODS = ("nearest", "search", "gptq")


class Method:
    """A quantization algorithm, which picks scales and codes. This base class is plain round-to-nearest."""

    name = "nearest"

    def __init__(self, statistics: StatisticsSource, input_scales_for: Codec | None) -> None:
        """With `input_scales_for`, each matrix also gets a scale for quantizing its input activations."""
        self.statistics = statistics
        self._input_scales_for = input_scales_for

    @property
    def options(self) -> dict[str, Any]:
        """The quantization method and calibration to record in the output's metadata. Defaults are left out."""
        options: dict[str, Any] = {}
        if self.name != "nearest":
            options["method"] = self.name
        if self.statistics.label is not None:
            options["calibration"] = self.statistics.label
        if self._input_scales_for:
            options["activations"] = True
        return options

    def encode(self, folder: str, chosen: Chosen) -> list[Quantized]:
        """Quantizes a model's chosen matrices, in order. Those of one format go together, as some share scales."""
        formats = list(map(chosen.format_of, chosen.matrices))
        batches: dict[int, tuple[Codec, list[Candidate]]] = {}
        for matrix, format in zip(chosen.matrices, formats, strict=True):
            if id(format) not in batches:  # Hashing a format is slow on a million weights.
                batches[id(format)] = format.codec, []
            batches[id(format)][1].append(matrix)
        encoders = {key: self._encode_batch(folder, *batch) for key, batch in batches.items()}
        pairs = zip(chosen.matrices, formats, strict=True)
        encoded = [format.holding(matrix, next(encoders[id(format)])) for matrix, format in pairs]
        if self._input_scales_for and isinstance(self.statistics, CalibrationSource):
            return _with_input_scales(folder, self._input_scales_for, encoded, self.statistics)
        return encoded

    def conclude(self, findings: Findings) -> Conclusion:
        """Figures and warnings on how well the calibration data covered the weights, once quantizing is done."""
        return self.statistics.conclude(findings)

    def channel_scales(self) -> Mapping[Fold, Node]:
        """The exponents of each fold whose matrices were encoded with scaled channels. Call it after `encode`."""
        return {}

    def _encode_batch(self, folder: str, codec: Codec, matrices: list[Candidate]) -> Iterator[Parts]:
        return codec.encode(matrices)


class _SearchMethod(Method):
    """Quantizes with the scales that leave the least error, weighted by the calibration's statistics."""

    name = "search"

    def _importance(self, folder: str, matrix: Candidate, codec: Codec) -> Importance:
        if Capability.SEARCH not in codec.capabilities:
            raise RefusedError(f"{matrix.name} is packed as a whole stack, which only method nearest can encode.")
        return self.statistics.importance(folder, matrix, codec) if codec.uses_importance else ()

    def _encode_batch(self, folder: str, codec: Codec, matrices: list[Candidate]) -> Iterator[Parts]:
        importances = [self._importance(folder, matrix, codec) for matrix in matrices]
        return codec.search(matrices, importances) if matrices else iter(())


class _GptqMethod(_SearchMethod):
    """Quantizes by GPTQ. A weight that the running model lacks, as in a vision tower, gets what the codec has else."""

    name = "gptq"

    def __init__(self, source: Model, origins: Origins, assignment: Assignment, request: Request) -> None:
        self._work = work = _gptq_work(source, request)
        self._origins = origins
        self._scales_channels = request.scale_channels is not False and not request.activations
        calibrated = Calibrated(work.statistics, replace(source, sources=(work,), local_inputs=()))
        self._source = CalibrationSource(source, origins, calibrated, unmeasured=assignment.unmeasured)
        super().__init__(self._source, assignment.usual_format.codec if request.activations else None)

    @property
    def options(self) -> dict[str, Any]:
        return super().options if self._scales_channels else {**super().options, "scale_channels": False}

    def channel_scales(self) -> Mapping[Fold, Node]:
        return self._work.add_folds(folds_of(self._origins.component)) if self._scales_channels else {}

    def _encode_batch(self, folder: str, codec: Codec, matrices: list[Candidate]) -> Iterator[Parts]:
        by_name = {matrix.name: matrix for matrix in matrices}
        parts: dict[str, Parts] = {}
        for names in codec.scale_sets(by_name) if folder == ROOT else ():
            weights = [(by_name[name], self._origins.of(by_name[name])) for name in names]
            if all(codec.grids(weight) and self._work.reaches(origin) for weight, origin in weights):
                parts |= zip(names, self._work.add(codec, weights), strict=True)
                self._source.count_as_used(name for _, origin in weights for name in origin.shapes)
        others = [matrix for matrix in matrices if matrix.name not in parts]
        can_search = Capability.SEARCH in codec.capabilities
        encoded = super()._encode_batch(folder, codec, others) if can_search else codec.encode(others)
        parts |= zip((matrix.name for matrix in others), encoded, strict=True)
        return (parts[matrix.name] for matrix in matrices)


def _gptq_work(model: Model, request: Request) -> "GptqWork":
    data = request.calibration
    if isinstance(data, Calibrated):
        data = data.sequences
    if data is None or isinstance(data, Imatrix):
        raise RefusedError("GPTQ needs the data itself, which a saved calibration does not hold. Give the text.")
    dense, network = calibrate.runnable(model, "GPTQ")
    from lazyckpt.inference.data import tokens_of
    from lazyckpt.inference.gptq.work import GptqWork

    return GptqWork(model, dense, network, tokens_of(data, dense, network, request.samples, request.length))


def make_method(source: Model, origins: Origins, assignment: Assignment, request: Request) -> Method:
    """Builds the quantization method (nearest, search or GPTQ). Refuses one that the format does not support.

    `source` is the model in transformers' layout, and `origins` says how the assignment's matrices are made of it.
    """
    name = _method_name(request)
    _refuse_beyond_codec(name, assignment, request)
    _refuse_misfit_calibration(name, assignment, request)
    if name == "gptq":
        return _GptqMethod(source, origins, assignment, request)
    if request.scale_channels is not None:
        raise RefusedError("Only method gptq scales channels. Leave out scale_channels.")
    input_scales_for = assignment.usual_format.codec if request.activations else None
    kind = _SearchMethod if name == "search" else Method
    return kind(statistics_source(source, origins, assignment, request), input_scales_for)


def _method_name(request: Request) -> str:
    if request.method is None:
        return "nearest" if request.calibration is None else "search"
    name = str(request.method).lower()
    if name not in METHODS:
        raise RefusedError(f"Unknown method {request.method!r}. Choose from: {', '.join(METHODS)}.")
    return name


def _refuse_beyond_codec(method: str, assignment: Assignment, request: Request) -> None:
    """Refuses a quantization method, or activation scales, that the chosen format does not support."""
    capabilities = assignment.usual_format.codec.capabilities
    needed = {"nearest": Capability.NONE, "search": Capability.SEARCH, "gptq": Capability.GPTQ}[method]
    if Capability.ALWAYS_SEARCHES in capabilities:
        if method == "gptq" and assignment.usual_format.codec.cast_dtype:
            raise RefusedError(
                f"{assignment.name} is a float type, which GPTQ has nothing to gain in. Leave out method."
            )
        if method != "gptq" and (method == "nearest") != (request.calibration is None):
            raise RefusedError(
                f"{assignment.name} always has llama.cpp's own search, weighted if you give a calibration. "
                "Leave out method."
            )
    if not isinstance(request.activations, bool):
        raise RefusedError(f"activations: expected True or False, found {request.activations!r}.")
    if request.activations and (request.fake or Capability.INPUT_SCALES not in capabilities):
        raise RefusedError("Only quantize with nvfp4 stores input scales. Leave out activations (--activations).")
    if needed not in capabilities:
        raise RefusedError(
            f"Here {assignment.name} has no method {method}, and no use for a calibration. A search and GPTQ serve "
            "the matrices of int4, int8, nvfp4, mxfp4, llama.cpp's types and the affine mode."
        )


def _refuse_misfit_calibration(method: str, assignment: Assignment, request: Request) -> None:
    """Refuses a calibration that is missing, unused or of the wrong kind."""
    give = "Give calibration (--calibration): a file of text like the model's use, or 'builtin'."
    given = request.calibration
    if given is None:
        if request.activations:
            raise RefusedError(f"Input scales are measured on data. {give}")
        if method == "gptq":
            raise RefusedError(f"GPTQ runs the model on data. {give}")
        if method == "search" and Capability.SEARCH_WITHOUT_DATA not in assignment.usual_format.codec.capabilities:
            raise RefusedError(f"Without data, a search gains nothing in {assignment.name}. {give}")
    elif method == "nearest" and not request.activations:
        raise RefusedError("Method nearest has no use for a calibration. Leave out one of them.")
    if isinstance(given, Imatrix) and assignment.imatrix_keys is None:
        raise RefusedError(f"An imatrix serves only llama.cpp's types. For {assignment.name}, calibrate on text.")
    has_data = not isinstance(given, Calibrated | Imatrix | None)
    if not has_data and (request.samples is not None or request.length is not None):
        raise RefusedError("samples and length say how much of the data to use, and there is no data here.")


def _with_input_scales(
    folder: str, codec: Codec, weights: Sequence[Quantized], statistics: CalibrationSource
) -> list[Quantized]:
    """Adds each weight's activation scale. Weights that an engine joins read one input, and share one scale."""
    amaxes = {weight.name: statistics.amax(key_of(folder, weight.name)) for weight in weights}
    scales: dict[str, Node] = {}
    for names in codec.scale_sets(amaxes):
        scales |= dict.fromkeys(names, nvfp4.InputScale(names[0], [amaxes[name] for name in names]))
    return [replace(weight, companions=((INPUT_GLOBAL_SCALE, scales[weight.name]),)) for weight in weights]

"""The sources of the input statistics that weigh a search: a calibration, or llama.cpp's imatrix."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest

from lazyckpt.architectures import Role
from lazyckpt.architectures.configs import multi_token_layer_count
from lazyckpt.architectures.drafts import DECODER_LAYER
from lazyckpt.architectures.names import LAYER
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.containers.folder_model import local_file_paths
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.codecs.search import all_ones
from lazyckpt.formats.importance import Imatrix, blended_importance, measured_matrices
from lazyckpt.formats.scheme import Candidate
from lazyckpt.graph.device import Findings
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.views import stacked
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Codec, Conclusion, Model, key_of
from lazyckpt.model.origins import Origins
from lazyckpt.model.weights import Importance
from lazyckpt.steps import calibrate
from lazyckpt.steps.quantize.assignment import Assignment
from lazyckpt.steps.quantize.request import Calibrated, Request

_ALL_ALIKE: Importance = (None,)


class StatisticsSource:
    """Gives the importance of each input channel of a matrix for quantizing. This base class weighs all alike."""

    label: str | None = None
    """What the recipe records as the calibration."""
    reading: Model | None = None
    """The checkpoint that the statistics are read from."""
    is_repeatable = True
    hazards: Sequence[Hazard] = ()

    def importance(self, folder: str, matrix: Candidate, codec: Codec) -> Importance:
        return _ALL_ALIKE

    def warnings(self) -> list[str]:
        """Warnings about matrices that had no statistics. Call it after all have been encoded."""
        return []

    def conclude(self, findings: Findings) -> Conclusion:
        """Figures and warnings about the calibration data's coverage, once the job has run."""
        return {}, ()


class CalibrationSource(StatisticsSource):
    """Activation statistics from lazyckpt's own calibration, measured in this job or read from a file."""

    def __init__(
        self,
        model: Model,
        origins: Origins,
        calibrated: Calibrated,
        hazards: Sequence[Hazard] = (),
        unmeasured: Collection[str] = (),
    ) -> None:
        self._model = model
        self._origins = origins
        self._unmeasured = unmeasured
        self.label = calibrated.statistics.data_digest
        self.reading = replace(calibrated.model, steps=())
        self.is_repeatable = all(step.repeatable for step in calibrated.model.steps)
        self.hazards = hazards
        self._statistics = calibrated.statistics
        self._used: dict[str, None] = {}

    def importance(self, folder: str, matrix: Candidate, codec: Codec) -> Importance:
        key = key_of(folder, matrix.name)
        if key in self._unmeasured:
            return _ALL_ALIKE
        if folder == ROOT and matrix.name in self._origins.rearranged:
            return (self._rearranged(matrix, codec),)
        if self._goes_without(key, matrix):
            return _ALL_ALIKE
        if len(matrix.shape) == 2:
            return codec.importance_from(
                self._vector(key, matrix.shape[:: -1 if matrix.role is Role.CONV1D else 1]), key
            )
        # A stack of experts, which the calibration knows one by one.
        component = self._model.components[folder]
        stack = component.expert_stack(matrix.name)
        if stack is None:
            raise RefusedError(f"A calibration has nothing for {key}. Leave it out with exclude (--exclude).")
        names = measured_matrices(component, matrix.name)
        vectors = (self._vector(key_of(folder, name), stack.matrices[name].shape) for name in names)
        return codec.importance_from(stacked(vectors), key)

    def count_as_used(self, keys: Iterable[str]) -> None:
        """Has the report tell how well the data covered these matrices too."""
        self._used |= dict.fromkeys(key for key in keys if key in self._statistics.positions)

    def _rearranged(self, matrix: Candidate, codec: Codec) -> Node | None:
        """The importance of a weight that was renamed or stacked, from the matrices that it is made of."""
        origin = self._origins.of(matrix)
        found = origin.trace(codec, 0) if len(matrix.shape) <= 3 else None
        if found is None or (found.columns[1:] < found.columns[:-1]).any():  # Its columns are not the inputs, in order.
            return None
        names = list(origin.shapes)
        firsts = [names[position] for position in found.matrices[:: matrix.shape[-2]]]
        if self._goes_without(firsts[0], matrix):
            return None
        vectors = [self._vector(name, origin.shapes[name]) for name in firsts]
        return stacked(vectors) if len(matrix.shape) == 3 else vectors[0]

    def _goes_without(self, key: str, matrix: Candidate) -> bool:
        """Whether a matrix is an embedding or a head that is encoded without importance."""
        is_unmeasured_head = matrix.role is Role.HEAD and key not in self._statistics.positions
        return matrix.role is Role.EMBEDDING or is_unmeasured_head

    def _vector(self, key: str, shape: Shape) -> Node:
        self._used[key] = None
        return self._statistics.importance(key, shape[1])

    def amax(self, key: str) -> Node:
        """The largest absolute input activation that calibration saw for a weight matrix."""
        self._used[key] = None
        return self._statistics.amax(key)

    def conclude(self, findings: Findings) -> Conclusion:
        return calibrate.conclude(self._statistics, self._used, findings)


class _SensitivitySource(CalibrationSource):
    """The statistics for a fit's search: importance blended with sensitivity, which embeddings have too."""

    def importance(self, folder: str, matrix: Candidate, codec: Codec) -> Importance:
        vectors = super().importance(folder, matrix, codec)
        if None not in vectors:
            return vectors
        # The smallest types are never encoded without one.
        return [vector or all_ones(view.shape[-1]) for vector, view in zip_longest(vectors, codec.views(matrix.node))]

    def _goes_without(self, key: str, matrix: Candidate) -> bool:
        return False

    def _vector(self, key: str, shape: Shape) -> Node:
        self.count_as_used([key])
        return blended_importance(self._statistics, key, shape)


class _ImatrixSource(StatisticsSource):
    """Activation statistics from llama.cpp's importance matrix (imatrix), under its own tensor names."""

    label = "imatrix"

    def __init__(self, model: Model, imatrix: Imatrix, assignment: Assignment) -> None:
        assert assignment.imatrix_keys
        sources = (imatrix.source,)
        self.reading = replace(model, steps=(), sources=sources, local_inputs=tuple(local_file_paths(sources)))
        self.hazards = _moved_layers_hazards(model, imatrix)
        self._imatrix = imatrix
        self._keys_of = assignment.imatrix_keys
        self._mix = assignment.name
        self._needed = assignment.need_importance
        self._lacking: list[str] = []
        self._is_used = False

    def importance(self, folder: str, matrix: Candidate, codec: Codec) -> Importance:
        vectors: list[Node | None] = []
        for key in self._keys_of(matrix):
            if key and key.name in self._imatrix.entries:
                self._is_used = True
                vectors.append(self._imatrix.importance(key))
                continue
            if key and key.name in self._needed:
                raise RefusedError(
                    f"{self._mix} needs the importance of {key.name}, and {self._imatrix.source.label} has none. "
                    "Calibrate anew, or quantize that weight to a wider type first."
                )
            vectors.append(None)
            if key and not key.is_optional:
                self._lacking.append(key.name)
        return vectors

    def warnings(self) -> list[str]:
        if not self._lacking:
            return []
        message = f"{self._imatrix.source.label} has nothing for {some(dict.fromkeys(self._lacking))}"
        if not self._is_used:
            raise RefusedError(f"{message}. It was made for another model.")
        return [f"{message}, so all inputs count alike there."]


def statistics_source(model: Model, origins: Origins, assignment: Assignment, request: Request) -> StatisticsSource:
    """The activation statistics for the user's `calibration`: none, an imatrix, a saved file, or text to run."""
    given = request.calibration
    if given is None:
        return StatisticsSource()
    if isinstance(given, Imatrix):
        return _ImatrixSource(model, given, assignment)
    if isinstance(given, Calibrated):
        kind = CalibrationSource if request.fit is None else _SensitivitySource
        return kind(model, origins, given, _moved_layers_hazards(model, given), assignment.unmeasured)
    work = calibrate.calibration_work(model, given, request.samples, request.length)
    calibrated = Calibrated(work.statistics, replace(model, sources=(work,), local_inputs=()))
    return CalibrationSource(model, origins, calibrated, unmeasured=assignment.unmeasured)


def _moved_layers_hazards(model: Model, given: Calibrated | Imatrix) -> list[Hazard]:
    """Returns a hazard if the calibration numbers the layers otherwise than the model does, as after `keep_layers`."""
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


def _layers_beyond(model: Model, names: Collection[str], *, is_imatrix: bool) -> list[str]:
    """The layers that a calibration has statistics for, and that lie beyond the model's last layer."""
    component = model.root
    count = read_sizes(component.config or {}).get("num_hidden_layers")
    if count is None:
        return []
    count += multi_token_layer_count(component.config)
    layers = {found[0]: int(found["number"]) for found in map(LAYER.match, names) if found}
    multi_token = {name.partition("nextn.")[0] for name in names if "nextn." in name}  # A config may not count them.
    in_decoder = (
        layer for layer in layers if layer not in multi_token and (is_imatrix or DECODER_LAYER.fullmatch(layer))
    )
    opened = (found for found in map(DECODER_LAYER.match, model.source_keys) if found)
    count = max([count, *(int(found[1]) + 1 for found in opened)])
    return [layer.rstrip(".") for layer in in_decoder if layers[layer] >= count]

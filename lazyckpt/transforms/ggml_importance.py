"""What weighs the search for ggml's scales: a calibration of ours, or llama.cpp's imatrix."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.architectures.experts import experts_module, leaves_of
from lazyckpt.architectures.record import ExpertLayout
from lazyckpt.containers.folder_model import local_file_paths
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.importance import Imatrix
from lazyckpt.graph.device import Array, Device, Findings
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, extents
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import stacked
from lazyckpt.model import Dense, Model
from lazyckpt.namings.gguf.blueprint import Place
from lazyckpt.namings.gguf.rules import GGUF_EMBEDDING, GGUF_HEAD
from lazyckpt.transforms import calibrate
from lazyckpt.transforms.methods import Accuracy, Calibrated, calibrated_from, method_name, refuse_unused_sizes

_ONCE = constant(np.ones(1, np.float32), FLOAT32)
_LARGEST = 1e20  # Beyond it, the search's sums overflow.


class _Mean(Node):
    """Sums over their count. As in llama.cpp, the inputs of a matrix that no token reached all count alike."""

    __slots__ = ("count", "label", "sums")
    host_only = True

    def __init__(self, sums: Node, count: Node, label: str) -> None:
        self.sums = sums
        self.count = count
        self.label = label
        self.shape = sums.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.sums, self.count

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.sums, region), (self.count, ((0, 1),))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        sums, (count,) = arrays
        out = device.empty(extents(region), FLOAT32)
        out.fill(1)
        if count:
            with np.errstate(all="ignore"):
                np.divide(sums, count, out=out)
        if not 0 <= out.min() <= out.max() <= _LARGEST:
            raise RefusedError(f"{self.label} is NaN, negative or above {_LARGEST:g}. Make the calibration again.")
        return out


class Importance:
    """By itself it has none for any weight."""

    is_given = False
    is_repeatable = True

    def __init__(self) -> None:
        self.options: dict[str, Any] = {}
        """For the recipe."""
        self.reading: Model | None = None
        self.lacking: list[str] = []
        """The tensors that were asked for, and should have had some."""

    def of(self, weight: Dense, place: Place, expert_count: int) -> Sequence[Node | None]:
        """For each of the weight's tensors: a value for each column, or a row of them for each matrix of a stack."""
        return [None] * len(place.tensors)

    def warnings(self) -> list[str]:
        return []

    def conclude(self, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
        return {}, ()


class _FromCalibration(Importance):
    is_given = True

    def __init__(self, calibrated: Calibrated) -> None:
        super().__init__()
        self._statistics = calibrated.statistics
        self._used: list[str] = []
        self.options = {"method": "search", "calibration": calibrated.statistics.data_digest}
        self.reading = replace(calibrated.model, steps=())
        self.is_repeatable = all(step.repeatable for step in calibrated.model.steps)

    def of(self, weight: Dense, place: Place, expert_count: int) -> Sequence[Node | None]:
        is_unmeasured_head = place.tensors == (GGUF_HEAD,) and weight.name not in self._statistics.positions
        if place.tensors == (GGUF_EMBEDDING,) or is_unmeasured_head:
            return [None]
        if len(weight.shape) == 2:
            return place.arrangement.columns(self._vector(weight.name, weight.shape[1]))
        # A stack of experts that have their inputs first. The calibration knows them one by one.
        leaf = leaves_of(weight.name.rpartition(".")[2], ExpertLayout())[0]
        names = (f"{experts_module(weight.name)}.{expert}.{leaf}.weight" for expert in range(expert_count))
        return place.arrangement.columns(stacked(self._vector(name, weight.shape[1]) for name in names))

    def _vector(self, name: str, inputs: int) -> Node:
        self._used.append(name)
        return _Mean(self._statistics.importance(name, inputs), _ONCE, f"The importance of {name}")

    def conclude(self, findings: Findings) -> tuple[Mapping[str, Any], tuple[str, ...]]:
        return calibrate.conclude(self._statistics, self._used, findings)


class _FromImatrix(Importance):
    is_given = True

    def __init__(self, model: Model, imatrix: Imatrix) -> None:
        super().__init__()
        self._imatrix = imatrix
        self._is_used = False
        self.options = {"method": "search", "calibration": "imatrix"}
        sources = (imatrix.source,)
        self.reading = replace(model, steps=(), sources=sources, local_inputs=tuple(local_file_paths(sources)))

    def of(self, weight: Dense, place: Place, expert_count: int) -> Sequence[Node | None]:
        found: list[Node | None] = []
        for name, shape in zip(place.tensors, place.arrangement.shapes(place.shape), strict=True):
            if name == GGUF_EMBEDDING or name not in self._imatrix.entries:
                found.append(None)
                if name not in (GGUF_EMBEDDING, GGUF_HEAD):
                    self.lacking.append(name)
            elif place.expert is not None:
                found.append(self._vector(name, shape[-1], expert_count, place.expert))
            else:
                count = math.prod(shape[:-2])
                vectors = [self._vector(name, shape[-1], count, index) for index in range(count)]
                found.append(stacked(vectors) if len(shape) > 2 else vectors[0])
        return found

    def _vector(self, name: str, columns: int, matrices: int, index: int) -> Node:
        self._is_used = True
        return _Mean(*self._imatrix.sums_and_count(name, columns, matrices, index), f"The importance of {name}")

    def warnings(self) -> list[str]:
        if not self.lacking:
            return []
        message = f"{self._imatrix.source.label} has nothing for {some(dict.fromkeys(self.lacking))}"
        if not self._is_used:
            raise RefusedError(f"{message}. It was made for another model.")
        return [f"{message}, so all inputs count alike there."]


def importance_for(model: Model, accuracy: Accuracy, mix: str) -> Importance:
    method = method_name(accuracy)
    if method == "gptq" or accuracy.activations:
        raise RefusedError(f"{mix} has llama.cpp's own search. Leave out method and activations.")
    if (method == "search") != (accuracy.calibration is not None):
        raise RefusedError(
            f"{mix} always has llama.cpp's own search, weighted if you give a calibration. Leave out method."
        )
    refuse_unused_sizes(accuracy)
    if isinstance(accuracy.calibration, Imatrix):
        return _FromImatrix(model, accuracy.calibration)
    calibrated = calibrated_from(model, accuracy)
    return Importance() if calibrated is None else _FromCalibration(calibrated)

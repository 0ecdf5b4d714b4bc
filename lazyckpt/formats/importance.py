"""Statistics of each matrix's input activations: lazyckpt's calibration file (docs/accuracy.md), and an imatrix."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lazyckpt.errors import RefusedError
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32, INT64, DType
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, whole
from lazyckpt.graph.stored import constant
from lazyckpt.graph.views import sliced, stacked
from lazyckpt.model import Component
from lazyckpt.storage.source import ByteSource

VERSION_KEY = "lazyckpt.calibration"
_WITHOUT_SENSITIVITY, _WITH_SENSITIVITY = "1", "2"
DATA_KEY = "lazyckpt.calibration.data"
LAYERS_KEY = "lazyckpt.calibration.layers"
AMAX = "amax"
TOKENS = "tokens"
FEW_TOKENS = 32
"""The weight, in tokens, with which a layer's statistics are blended into those of each of its experts."""
_ENDING = ".importance"
SENSITIVITY = ".sensitivity"
_ONCE = constant(np.ones(1, np.float32), FLOAT32)
_LARGEST = 1e20  # Beyond it, the sums of llama.cpp's search overflow.


def layout_of(widths: Mapping[str, int]) -> dict[str, tuple[Shape, DType]]:
    """The shape and dtype of each tensor of a calibration file, for matrices with these numbers of inputs."""
    layout: dict[str, tuple[Shape, DType]] = {name + _ENDING: ((width,), FLOAT32) for name, width in widths.items()}
    return layout | {AMAX: ((len(widths),), FLOAT32), TOKENS: ((len(widths),), INT64)}


@dataclass(frozen=True)
class InputStatistics:
    """A calibration: the mean square and the largest magnitude of each matrix's inputs, as lazy tensors."""

    tensors: Mapping[str, Node]
    data_digest: str
    """The digest of the token ids that the statistics were measured on."""
    label: str
    layer_moves: str = ""
    """How `keep_layers` had renumbered the layers of the calibrated model. See `Model.layer_moves`."""

    @classmethod
    def checked(cls, tensors: Mapping[str, Node], metadata: Mapping[str, str], label: str) -> "InputStatistics":
        """The statistics in a calibration file. Refuses a file that is no calibration, or is damaged."""
        version = metadata.get(VERSION_KEY)
        if version is None:
            raise RefusedError(f"{label} is not a calibration. Make one with calibrate (lazyckpt calibrate).")
        if version not in (_WITHOUT_SENSITIVITY, _WITH_SENSITIVITY):
            raise RefusedError(f"{label} is a calibration of version {version}. Upgrade lazyckpt to read it.")
        statistics = cls(tensors, metadata.get(DATA_KEY, ""), label, metadata.get(LAYERS_KEY, ""))
        widths = {name: sum(tensors[name + _ENDING].shape) for name in statistics.names}
        expected = layout_of(widths)
        if version == _WITH_SENSITIVITY:
            expected |= {name: ((sum(tensors[name].shape),), FLOAT32) for name in tensors if name.endswith(SENSITIVITY)}
        if {name: (node.shape, node.dtype) for name, node in tensors.items()} != expected:
            raise RefusedError(f"{label} is damaged: its tensors are not those of a calibration.")
        return statistics

    @property
    def metadata(self) -> dict[str, str]:
        version = _WITH_SENSITIVITY if self.has_sensitivities else _WITHOUT_SENSITIVITY
        metadata = {VERSION_KEY: version, DATA_KEY: self.data_digest}
        if self.layer_moves:
            metadata[LAYERS_KEY] = self.layer_moves
        return metadata

    @cached_property
    def names(self) -> Sequence[str]:
        """The names of the calibrated weight matrices, sorted, which is the order of their stored statistics."""
        return sorted(name.removesuffix(_ENDING) for name in self.tensors if name.endswith(_ENDING))

    @cached_property
    def positions(self) -> Mapping[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def importance(self, name: str, inputs: int | None = None) -> Node:
        """The mean square of each input of a matrix. Refuses one that is missing, or has another width."""
        node = self.tensors.get(name + _ENDING)
        if node is None or (inputs is not None and node.shape != (inputs,)):
            found = "nothing" if node is None else f"{node.shape[0]} inputs, not {inputs},"
            raise RefusedError(
                f"{self.label} has {found} for {name}. Calibrate the model that is quantized, "
                "after any step that renames or reshapes its weights."
            )
        return node

    @cached_property
    def has_sensitivities(self) -> bool:
        return any(name.endswith(SENSITIVITY) for name in self.tensors)

    def sensitivity(self, name: str, shape: Shape) -> tuple[Node, Node]:
        """How much errors matter in each row and each column of a matrix of this `[outputs, inputs]` shape.

        With these two vectors r and c, errors e raise the KL divergence by about `½ Σᵢ rᵢ Σⱼ cⱼ eᵢⱼ² / vᵢ`, where vᵢ is
        the mean square of row i's weights. Both are zeros if no token reached the matrix.
        """
        node = self.tensors.get(name + SENSITIVITY)
        if node is None or node.shape != (sum(shape),):
            raise RefusedError(
                f"{self.label} has no sensitivity for {name}, of shape {list(shape)}. Calibrate the model that is "
                "quantized, after any step that renames or reshapes its weights."
            )
        return sliced(node, [range(shape[0])]), sliced(node, [range(shape[0], sum(shape))])

    def amax(self, name: str) -> Node:
        """The largest magnitude of any input of a matrix, as one value. It is zero if no token reached it."""
        return self._entry(AMAX, name)

    def tokens(self, name: str) -> Node:
        """The number of tokens that reached a matrix, as one value."""
        return self._entry(TOKENS, name)

    def _entry(self, tensor: str, name: str) -> Node:
        self.importance(name)
        position = self.positions[name]
        return sliced(self.tensors[tensor], [range(position, position + 1)])


def measured_matrices(component: Component, name: str) -> list[str]:
    """The names under which a calibration has a weight's inputs: its own, or for a stack, one for each expert."""
    stack = component.expert_stack(name) if name in component.weights else None
    return list(stack.matrices)[:: len(stack.matrices) // stack.experts] if stack else [name]


def blend(importance: HostArray, sensitivity: HostArray) -> HostArray:
    """The weights of a matrix's columns in a fit's search, from their importance and their sensitivity.

    Both come with a mean of one. The sensitivity is what KL depends on, but a few tokens may dominate it.
    """
    return 0.5 * importance + 0.5 * sensitivity


class _Blended(Node):
    __slots__ = ("label", "vectors")
    host_only = True

    def __init__(self, vectors: Sequence[Node], label: str) -> None:
        self.vectors = vectors
        self.label = label
        self.shape = vectors[0].shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.vectors

    @property
    def defining_arguments(self) -> Hashable:
        return self.label

    def needs(self, region: Region) -> Sequence[Need]:
        return [(vector, whole(self.shape)) for vector in self.vectors]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        if not all(0 <= array.min() <= array.max() < np.inf for array in arrays):
            raise RefusedError(f"The calibration of {self.label} is damaged: it holds NaN, infinity or a negative.")
        sensitivity, *importance = (array.astype(np.float64) for array in arrays)
        plain = importance[0] / importance[0].mean() if importance and importance[0].any() else np.ones(self.shape)
        out = device.empty(extents(region), FLOAT32)
        out[...] = blend(plain, sensitivity / sensitivity.mean() if sensitivity.any() else plain)[slice(*region[0])]
        return out


def blended_importance(statistics: InputStatistics, name: str, shape: Shape) -> Node:
    """The `blend` for a matrix of this `[outputs, inputs]` shape. An embedding's importance counts as ones."""
    importance = [statistics.importance(name, shape[1])] if name in statistics.positions else []
    return _Blended((statistics.sensitivity(name, shape)[1], *importance), name)


class MeanImportance(Node):
    """Divides sums of squared inputs by their count. As in llama.cpp, a count of zero weighs all inputs alike."""

    __slots__ = ("count", "label", "sums")
    host_only = True

    def __init__(self, sums: Node, count: Node | None, name: str) -> None:
        self.sums = sums
        self.count = count or _ONCE
        self.label = f"The importance of {name}"
        self.shape = sums.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.sums, self.count

    @property
    def defining_arguments(self) -> Hashable:
        return self.label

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


class ImatrixKey(NamedTuple):
    """Identifies one tensor's entry in llama.cpp's importance matrix file: its name, shape and expert index."""

    name: str
    """The tensor's name in llama.cpp."""
    shape: Shape
    expert: int | None
    """The position of this matrix among the `expert_count` that the entry stacks."""
    expert_count: int
    is_optional: bool
    """Whether an imatrix usually lacks it, as it does the head's."""


@dataclass(frozen=True)
class Imatrix:
    """The importance matrix that llama.cpp's `llama-imatrix` writes."""

    source: ByteSource
    entries: Mapping[str, tuple[Node, Node]]
    """By a tensor's name in llama.cpp: the sums of its squared inputs, and their counts. Both are flat."""

    def importance(self, key: ImatrixKey) -> Node:
        """The mean square of each input column of a tensor, with a row for each matrix if it is a stack."""
        *stack, _, columns = key.shape
        if key.expert is not None:
            return self._mean(key.name, columns, key.expert_count, key.expert)
        count = math.prod(stack)
        vectors = [self._mean(key.name, columns, count, index) for index in range(count)]
        return stacked(vectors) if stack else vectors[0]

    def _mean(self, name: str, columns: int, matrices: int, index: int) -> Node:
        sums, counts = self.entries[name]
        if sums.shape != (matrices * columns,) or counts.shape not in ((1,), (matrices,)):
            raise RefusedError(
                f"{self.source.label} has {sums.shape[0]} values for {name}, which needs {matrices * columns}. "
                "It was made for another model."
            )
        own = index if counts.shape[0] > 1 else 0
        own_sums = sliced(sums, [range(index * columns, (index + 1) * columns)])
        return MeanImportance(own_sums, sliced(counts, [range(own, own + 1)]), name)

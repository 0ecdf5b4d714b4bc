"""Channel scaling: a matrix's columns are multiplied by factors, and whatever writes its inputs is divided by them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lazyckpt.architectures.folding import RULES
from lazyckpt.architectures.names import LAYER
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, extents, whole
from lazyckpt.model.component import Component

STEPS_IN_AN_OCTAVE = 8
LARGEST_EXPONENT = 4 * STEPS_IN_AN_OCTAVE


def factors_of(exponents: HostArray) -> HostArray:
    """The float32 factors that int8 exponents stand for."""
    return np.exp2(exponents.astype(np.float64) / STEPS_IN_AN_OCTAVE).astype(np.float32)


@dataclass(frozen=True)
class Fold:
    """One vector of activations whose channels can be rescaled, by the names of the weights that write and read it."""

    writer: str
    """A norm's weight, or a matrix."""
    rows: range
    """The writer's entries or rows that give the vector, one for each factor."""
    readers: tuple[str, ...]
    bias: str | None = None
    plus_one: bool = False
    """Whether the writer is a norm that multiplies by one plus its weight."""
    head_size: int = 1
    repeats: int = 1
    """The readers take each `head_size` channels this many times in a row, as in grouped-query attention."""

    @property
    def channels(self) -> HostArray:
        """For each column of the readers, the position of its factor."""
        return np.arange(len(self.rows)).reshape(-1, self.head_size).repeat(self.repeats, 0).ravel()


def folds_of(component: Component) -> list[Fold]:
    """The vectors of a model in transformers' layout that its architecture's record allows to rescale."""
    weights = component.weights
    folds = []
    for layer in dict.fromkeys(found[0] for found in map(LAYER.match, weights) if found):
        for rule in RULES.get(component.modules.language_type, ()):
            writer, *readers = (f"{layer}{module}.weight" for module in (rule.writer, *rule.readers))
            if not all(name in weights for name in (writer, *readers)):
                continue
            height, width = weights[writer].shape[0], weights[readers[0]].shape[1]
            head_size = width // read_sizes(component.config or {})["num_attention_heads"] if rule.is_values else 1
            count = min(height, width)
            bias = f"{layer}{rule.writer}.bias"
            details = bias if bias in weights else None, rule.plus_one, head_size, width // count
            folds.append(Fold(writer, range(height - count, height), tuple(readers), *details))
    return folds


class _Divided(Node):
    __slots__ = ("exponents", "rows", "shift", "source")
    host_only = True

    def __init__(self, source: Node, exponents: Node, rows: range, shift: float) -> None:
        self.source = source
        self.exponents = exponents
        self.rows = rows
        self.shift = np.float32(shift)
        self.shape = source.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.exponents

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, region), (self.exponents, whole(self.exponents.shape))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        factors = np.ones(self.shape, np.float32)
        factors[self.rows.start : self.rows.stop] = factors_of(arrays[1])
        factors = factors[slice(*region[0])]
        out = device.empty(extents(region), FLOAT32)
        out[...] = np.where(factors == 1, arrays[0], (arrays[0] + self.shift) / factors - self.shift)
        return out


def divided(vector: Node, name: str, fold: Fold, exponents: Node) -> Node:
    """A fold's norm or bias, of that name, divided by the fold's factors and rounded to its own dtype."""
    shift = fold.plus_one and name == fold.writer
    return cast(_Divided(cast(vector, FLOAT32, name), exponents, fold.rows, shift), vector.dtype, name)

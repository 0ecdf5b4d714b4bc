"""Channel scaling: a matrix's columns are multiplied by factors, and whatever writes its inputs is divided by them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lazyckpt.architectures.folding import RULES, WRAPPERS_WITHOUT_FOLDS, FoldRule
from lazyckpt.architectures.names import LAYER, ancestors_of, ending_of
from lazyckpt.architectures.sizes import is_size, read_sizes
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device, HostArray
from lazyckpt.graph.dtypes import FLOAT32
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, extents, whole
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
    def names(self) -> tuple[str, ...]:
        """The names of all weights that the fold scales."""
        return self.writer, *self.readers, *filter(None, [self.bias])

    def renamed(self, new_name: Callable[[str], str]) -> "Fold":
        readers = tuple(map(new_name, self.readers))
        return replace(self, writer=new_name(self.writer), readers=readers, bias=self.bias and new_name(self.bias))

    @property
    def channels(self) -> HostArray:
        """For each column of the readers, the position of its factor."""
        return np.arange(len(self.rows)).reshape(-1, self.head_size).repeat(self.repeats, 0).ravel()


def folds_of(component: Component, rules: Sequence[FoldRule] | None = None) -> list[Fold]:
    """The vectors of a model's language layers that `rules` allow to rescale: by default, those of its type."""
    modules = component.modules
    if rules is None:
        has_other_code = modules.has_remote_code and modules.model_class != modules.facts.model_class
        is_excluded = has_other_code or modules.model_type in WRAPPERS_WITHOUT_FOLDS
        rules = () if is_excluded else RULES.get(modules.language_type, ())
    rules = [rule for rule in rules if not any(map(component.setting, rule.unless_settings))]
    layers = _language_layers(component) if rules else {}
    found = (_fold(component, layer, parts, rule) for layer, parts in layers.items() for rule in rules)
    naming = component.naming
    return [fold for fold in found if fold and not (naming and naming.changes_any(fold.names))]


def _language_layers(component: Component) -> dict[str, set[str]]:
    """Maps the start of the names in each of the language model's layers to its modules, down to the second level."""
    count = read_sizes(component.config or {}).get("num_hidden_layers", 0)
    layers: dict[str, set[str]] = defaultdict(set)
    for name in component.weights:
        found = LAYER.match(name)
        if found and ending_of(found["stack"]) == "layers" and int(found["number"]) < count:
            layers[found[0]].update(ancestors_of(name[found.end() :])[:2])
    # The record could not tell two lists of layers apart.
    return layers if len(set(map(ending_of, layers))) == len(layers) else {}


def _fold(component: Component, layer: str, modules: set[str], rule: FoldRule) -> Fold | None:
    """Applies a rule to one layer. None if the layer has other weights, or other shapes, than the rule is for."""
    weights = component.weights
    writer, *readers = (f"{layer}{module}.weight" for module in (rule.writer, *rule.readers))
    if not all(name in weights for name in (writer, *readers)) or not modules.isdisjoint(rule.unless_modules):
        return None
    readers += (name for module in rule.optional_readers if (name := f"{layer}{module}.weight") in weights)
    shape, inputs = weights[writer].shape, {weights[name].shape[1:] for name in readers}
    if len(shape) not in (1, 2) or len(inputs) > 1 or len(weights[readers[0]].shape) != 2:
        return None
    height, width = shape[0], weights[readers[0]].shape[1]
    bias = f"{layer}{rule.writer}.bias"
    fold = Fold(writer, range(height - width, height), tuple(readers), bias if bias in weights else None, rule.plus_one)
    if not rule.is_values:
        return fold if width and height in (width, len(shape) * width) else None  # A matrix may hold the gate too.
    heads = component.settings.language.get("num_attention_heads", 0)
    value_heads = component.settings.language.get("num_key_value_heads") or heads
    if not (is_size(heads) and is_size(value_heads)) or not width or width % heads or heads % value_heads:
        return None
    head_size, repeats = width // heads, heads // value_heads
    count = width // repeats
    if height not in (count, width + 2 * count):  # It may hold queries and keys too.
        return None
    return replace(fold, rows=range(height - count, height), head_size=head_size if repeats > 1 else 1, repeats=repeats)


class _RowDivisors(Node):
    """What each row of a fold's writer is divided by: its factor, or one if it gives another vector."""

    __slots__ = ("exponents", "rows")
    host_only = True

    def __init__(self, exponents: Node, rows: range, height: int) -> None:
        self.exponents = exponents
        self.rows = rows
        self.shape = (height,)
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.exponents,)

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.exponents, whole(self.exponents.shape))]

    def scratch(self, region: Region) -> int:
        return 8 * self.nbytes

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        divisors = np.ones(self.shape, np.float32)
        divisors[self.rows.start : self.rows.stop] = factors_of(arrays[0])
        out = device.empty(extents(region), FLOAT32)
        out[...] = divisors[slice(*region[0])]
        return out


class _Divided(Node):
    """`(source + shift) / divisors - shift` in float32, with one divisor for each position along an axis."""

    __slots__ = ("axis", "divisors", "shift", "source")
    host_only = True

    def __init__(self, source: Node, name: str, divisors: Node, axis: int, shift: float = 0) -> None:
        self.source = cast(source, FLOAT32, name)
        self.divisors = divisors
        self.axis = axis
        self.shift = np.float32(shift)
        self.shape = source.shape
        self.dtype = FLOAT32

    @property
    def inputs(self) -> Sequence[Producer]:
        return self.source, self.divisors

    @property
    def grain(self) -> Shape:
        return self.source.grain

    @property
    def variant(self) -> Hashable:
        return self.axis

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, region), (self.divisors, (region[self.axis],))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        values, divisors = arrays
        out = device.empty(extents(region), FLOAT32)
        with np.errstate(all="ignore"):
            if self.shift:  # Adding and subtracting it would round the values that have no factor.
                out[...] = np.where(divisors == 1, values, (values + self.shift) / divisors - self.shift)
            else:
                np.divide(values, divisors.reshape(-1, *[1] * (len(region) - 1 - self.axis)), out=out)
        return out


def divided(vector: Node, name: str, fold: Fold, exponents: Node) -> Node:
    """A fold's norm or bias, of that name, divided by the fold's factors and rounded to its own dtype."""
    divisors = _RowDivisors(exponents, fold.rows, vector.shape[0])
    return cast(_Divided(vector, name, divisors, 0, fold.plus_one and name == fold.writer), vector.dtype, name)


def divided_rows(matrix: Node, name: str, fold: Fold, exponents: Node) -> Node:
    """The matrix that writes a fold's vector, with those rows divided by the fold's factors, in float32."""
    return _Divided(matrix, name, _RowDivisors(exponents, fold.rows, matrix.shape[0]), 0)


def divided_columns(matrix: Node, name: str, divisors: Node) -> Node:
    """A matrix with each column divided by an entry of a float32 vector, in float32."""
    return _Divided(matrix, name, divisors, 1)

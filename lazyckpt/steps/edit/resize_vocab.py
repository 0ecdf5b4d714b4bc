"""`resize_vocab`: cuts tokens off the end of the vocabulary, or adds some whose rows are the mean of the old."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyckpt.architectures.configs import sections, with_stated_setting
from lazyckpt.architectures.sizes import LARGEST_SIZE, is_size
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.device import Array, Device
from lazyckpt.graph.dtypes import DENSE_FLOATS, FLOAT32, FLOAT64
from lazyckpt.graph.node import Need, Node, Producer
from lazyckpt.graph.regions import Region, Shape, ceil_div, extents, whole
from lazyckpt.graph.scratch_array import ScratchArray
from lazyckpt.graph.stages import LargeStatistic
from lazyckpt.graph.views import Unary, concatenate, cut, reshape
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Config, Dense, Model, Step, Weight
from lazyckpt.model.text import TextInterface, as_ids
from lazyckpt.model.vocabulary import tokens_by_id, vocabulary_files
from lazyckpt.steps.edit.language_model import editable_language_model
from lazyckpt.steps.token_rows import TokenRows

_BAND = 128
_PADDING = "pad_token_id"


class _BandSums(Unary):
    """The column sums of each block of 128 rows of a matrix, from which its mean row is computed."""

    __slots__ = ()
    host_only = True

    def __init__(self, source: Node) -> None:
        rows, columns = source.shape
        super().__init__(source, (ceil_div(rows, _BAND), columns), FLOAT64)

    @property
    def grain(self) -> Shape:
        return 1, self.shape[1]

    def needs(self, region: Region) -> Sequence[Need]:
        (start, stop), columns = region
        return [(self.source, ((start * _BAND, min(stop * _BAND, self.source.shape[0])), columns))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), FLOAT64)
        with np.errstate(invalid="ignore"):
            for number, row in enumerate(out):
                np.add.reduce(arrays[0][number * _BAND : (number + 1) * _BAND], axis=0, dtype=np.float64, out=row)
        return out


class _MeanRow(LargeStatistic):
    __slots__ = ("sums",)

    def __init__(self, matrix: Node, name: str) -> None:
        self.sums = _BandSums(matrix if matrix.dtype is FLOAT64 else cast(matrix, FLOAT32, name))
        self.name = f"the mean row of {name}"
        self.shape = (1, matrix.shape[1])
        self.dtype = FLOAT64

    @property
    def inputs(self) -> Sequence[Producer]:
        return (self.sums,)

    @property
    def working_bytes(self) -> int:
        return 3 * self.nbytes

    def reduce_into(self, partials: Sequence[ScratchArray], out: ScratchArray) -> None:
        bands, columns = self.sums.shape
        total = np.zeros(self.shape)
        with np.errstate(invalid="ignore"):
            for band in range(bands):
                total += partials[0].read(((band, band + 1), (0, columns)))
        out.write(whole(self.shape), total / self.sums.source.shape[0])


class _Repeated(Unary):
    """A matrix that repeats one row."""

    __slots__ = ()
    host_only = True

    def needs(self, region: Region) -> Sequence[Need]:
        return [(self.source, ((0, 1), region[1]))]

    def compute(self, region: Region, arrays: Sequence[Array], device: Device) -> Array:
        out = device.empty(extents(region), self.dtype)
        device.copy(out, arrays[0])
        return out


def resize_vocab(model: Model, size: Any) -> Model:
    if not is_size(size):
        raise RefusedError(f"resize_vocab: expected a number of tokens from 1 to {LARGEST_SIZE}, found {size!r}.")
    size = int(size)
    root = editable_language_model(model, "resize_vocab")
    rows = TokenRows(root)
    old = rows.size
    if not old:
        raise RefusedError("resize_vocab: found no embedding of tokens. Use apply and with_config instead.")
    _refuse_unexpected(root, rows, old)

    resized = []
    actions: dict[str, str] = {}
    decoded = []
    for name, axis in rows.axes.items() if size != old else ():
        weight = root.weights[name]
        resized.append(Dense(name, _resized(weight, root, axis, old, size)))
        actions |= dict.fromkeys(weight.tensors(), f"resized from {old} to {size} tokens")
        if not isinstance(weight, Dense):
            decoded.append(name)

    notes: tuple[str, ...] = ()
    if decoded:
        notes = (f"{some(decoded)} was quantized, and is now dense, so that the old rows keep their values.",)
    config = rows.config_for(size, root.config or {})
    hazards: tuple[Hazard, ...] = ()
    if size < old:
        config, hazards = _with_tokens_below(model, config, size)
    step = Step("resize_vocab", {"size": size}, actions, notes=notes, hazards=hazards)
    return model.after(step, {ROOT: root.with_config(config).replacing(resized)})


def _refuse_unexpected(root: Component, rows: TokenRows, old: int) -> None:
    """Refuses a model with a tensor that seems to have an entry for each token, and that would not be resized."""
    keys = {key for name, (key, _) in rows.tables.items() if name in rows.axes}
    if uneven := [name for name, (key, _) in rows.tables.items() if key in keys and name not in rows.axes]:
        raise RefusedError(f"resize_vocab: the embedding has {old} rows, unlike {some(uneven)}. Even them with apply.")
    # Where a size of the layers equals the number of tokens, or a multiple does, shapes tell nothing.
    if any(weight.shape.count(old) for name, weight in root.weights.items() if name.endswith("_proj.weight")):
        return
    stated = [value for section in sections(root.config) for key, value in section.items() if "vocab" not in key]
    others = [name for name, weight in root.weights.items() if old in weight.shape and name not in rows.axes]
    if old not in stated and (unknown := [name for name in others if len(root.weights[name].shape) > 1]):
        raise RefusedError(
            f"resize_vocab: {some(unknown)} seems to have an entry for each token, and is no embedding or head. "
            "Resize the model with apply and with_config."
        )


def _resized(weight: Weight, root: Component, axis: int, old: int, size: int) -> Node:
    node = weight.node if isinstance(weight, Dense) else weight.decode(root.own_dtype())
    if node.dtype not in DENSE_FLOATS:
        raise RefusedError(
            f"resize_vocab: {weight.name} is {node.dtype}, of which no mean can be taken. Cast it first."
        )
    rows = node.shape[axis]
    matrix = reshape(node, (rows, node.nbytes // node.dtype.itemsize // rows))
    columns = matrix.shape[1]
    pieces = [cut(matrix, 0, range(min(old, size)))]
    if size > old:
        mean = cast(_MeanRow(cut(matrix, 0, range(old)), weight.name), node.dtype, weight.name)
        pieces.append(_Repeated(mean, (size - old, columns)))
    pieces.append(cut(matrix, 0, range(old, rows)))  # Some tables have a few rows beyond the tokens.
    joined = concatenate(pieces, 0)
    return reshape(joined, (*node.shape[:axis], joined.shape[0], *node.shape[axis + 1 :]))


def _with_tokens_below(model: Model, config: Config, size: int) -> tuple[Config, tuple[Hazard, ...]]:
    """Clears a `pad_token_id` beyond a vocabulary cut to `size`, and objects if other token ids in use are lost."""
    lost = {}
    for section in sections(config):
        for key, value in section.items():
            if key.endswith(("token_id", "token_index")) and any(number >= size for number in as_ids(value)):
                lost[key] = value
    if lost.pop(_PADDING, None) is not None:  # No embedding could be built with it.
        config = with_stated_setting(config, _PADDING, None)
    users = [f"the config's {key} {value}" for key, value in lost.items()]
    text = TextInterface(model.files)
    users += [f"the stop token {number}" for number in text.stop_ids if number >= size]
    for name in vocabulary_files(text)[:1]:
        users += [f"the tokenizer's {token!r}" for number, token in tokens_by_id(text, name).items() if number >= size]
    if not users:
        return config, ()
    cause = f"resize_vocab: the model would no longer have the ids from {size} up, which {some(users, 5)} needs."
    return config, (Hazard(Risk.TOKENIZER_MISMATCH, cause, "Cut the tokenizer too, or keep more tokens."),)

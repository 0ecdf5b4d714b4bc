"""The ggml types that each tensor of a GGUF may have."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from lazyckpt.containers.gguf.header import padded
from lazyckpt.formats.codecs import ggml_types as types
from lazyckpt.formats.codecs.ggml import NEED_IMPORTANCE, WRITTEN_BLOCKS
from lazyckpt.formats.codecs.ggml_types import GgmlType
from lazyckpt.formats.conventions.gguf import ggml_format
from lazyckpt.formats.ggml_mixes import MIXES, Mix, choose_types
from lazyckpt.graph.dtypes import DType
from lazyckpt.graph.regions import Shape
from lazyckpt.model import ROOT, Model
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.namings.gguf.mix_facts import mix_facts
from lazyckpt.steps.quantize.assignment import Assignment
from lazyckpt.steps.quantize.by_llama_cpp_mix import assign_types, file_weights
from lazyckpt.steps.quantize.fit.menu import FormatOption, Group, Menu, Piece
from lazyckpt.steps.quantize.request import Request

_ANY_TYPES = Mix("gguf", 0, types.Q8_0)
_BY_NAME = {kind.name: kind for kind in types.BY_NUMBER.values()}


class GgufMenu(Menu):
    """Each GGUF tensor is a group. It may have any type that lazyckpt writes, and whose blocks divide its rows."""

    container = "gguf"

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model
        self._request = request
        self._found = found = file_weights(model)
        self._kept_wide = mix_facts(found.architecture, found.keys).kept_at_eight_bits
        self.unmeasured = found.multi_token
        chosen = self._assign(dict.fromkeys(found.matrix_shapes(), types.Q8_0)).chosen[ROOT]
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for matrix in chosen.matrices:
            for view, tensor in enumerate(found.places[matrix.name].tensors):
                pieces[tensor].append(Piece(matrix, chosen.format_of(matrix).codec, view))
        self._shapes = {tensor: shape for tensor, shape in found.matrix_shapes().items() if tensor in pieces}
        self.groups = [self._group(tensor, shape, pieces[tensor]) for tensor, shape in self._shapes.items()]

    def assignment(self, options: Sequence[FormatOption]) -> Assignment:
        kinds = {tensor: _BY_NAME[option.name] for tensor, option in zip(self._shapes, options, strict=True)}
        everything = dict.fromkeys(self._found.matrix_shapes(), types.Q8_0)
        nearest = self._nearest_mix(sum(option.nbytes for option in options))
        return replace(self._assign(everything | kinds), mix=nearest)

    def left_out(self, file_count: int) -> Collection[str]:
        has_projector = file_count > 1
        return self._found.redundant if has_projector else self._found.left_out

    def _assign(self, kinds: Mapping[str, GgmlType]) -> Assignment:
        return assign_types(self._model, self._request, _ANY_TYPES, self._found, kinds)

    def _group(self, tensor: str, shape: Shape, pieces: list[Piece]) -> Group:
        kinds = [kind for kind in WRITTEN_BLOCKS if not shape[-1] % kind.block]
        if any(text in tensor for text in self._kept_wide):
            kinds = [kind for kind in kinds if kind is types.Q8_0]
        if pieces[0].matrix.name in self.unmeasured:
            kinds = [kind for kind in kinds if kind not in NEED_IMPORTANCE]
        kinds += _float_types(pieces[0].matrix.dtype)
        options = [FormatOption(kind.name, ggml_format(Arrangement(), (kind,)), _size(shape, kind)) for kind in kinds]
        return Group(pieces, math.prod(shape), options)

    def _nearest_mix(self, nbytes: int) -> str:
        """The name of llama.cpp's mix that gives the chosen tensors the nearest size, for the file to state."""
        found = self._found
        shapes = found.matrix_shapes()

        def distance(mix: Mix) -> int:
            kinds = choose_types(mix, found.architecture, found.keys, shapes, has_importance=True)
            return abs(sum(_size(shape, kinds[tensor][1]) for tensor, shape in self._shapes.items()) - nbytes)

        return min(
            (mix for mix in MIXES.values() if mix.usual.layout and mix.usual is not types.MXFP4), key=distance
        ).name


def _float_types(dtype: DType) -> list[GgmlType]:
    """The float types that are worth offering for weights of this dtype."""
    return [types.BY_DTYPE[dtype]] if dtype.itemsize == 2 else [types.F16, types.F32]


def _size(shape: Shape, kind: GgmlType) -> int:
    return padded(math.prod(shape) // kind.block * kind.size)


MENU = GgufMenu

"""The menu of a family whose formats are schemes for a folder of safetensors, such as int4 in several group sizes."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.scheme import Candidate, Scheme
from lazyckpt.model import ROOT, Format, Model
from lazyckpt.steps.quantize.assignment import Assignment, Chosen
from lazyckpt.steps.quantize.by_scheme import assign_scheme
from lazyckpt.steps.quantize.fit.menu import FormatOption, Group, Menu, Piece
from lazyckpt.steps.quantize.request import Request

_DENSE = "dense"
_ENTRY_BYTES = 72  # About what a tensor takes in a header, apart from its weight's name.


class SchemeMenu(Menu):
    """Offers several schemes for the matrices that the one which fits most would quantize."""

    most_fitting: Scheme
    """The scheme that holds every matrix that any of the others does."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model
        self._family = request.format
        self._base = base = assign_scheme(model, self.most_fitting, request)
        if others := [folder for folder in base.chosen if folder != ROOT]:
            raise RefusedError(f"fit serves only the language model, and include names weights in {some(others)}/.")
        self._chosen = chosen = base.chosen[ROOT]
        self._stack_of = {name: stack.name for stack in chosen.stacks for name in stack.matrices}
        self._formats = {name: scheme.for_component(model.root).format for name, scheme in self._schemes().items()}
        self._sizes: dict[object, tuple[int, int]] = {}
        self.groups = [self._group(matrices) for matrices in self._partition()]

    @abstractmethod
    def _schemes(self) -> Mapping[str, Scheme]:
        """The schemes on offer, by the names that the plan gives them."""

    def _joined(self, names: Sequence[str]) -> Iterable[Sequence[str]]:
        """Sets of these stored weights that must share a format. The sets may overlap."""
        return (joined for loader in self._base.loaders for joined in loader.joined_sets(self._model.root, names))

    def _offered(self, matrices: Sequence[Candidate], formats: dict[str, Format]) -> Mapping[str, Format | None]:
        """Narrows the formats that can hold a group of matrices. None stands for leaving them dense."""
        is_cut_from_stacks = any(matrix.name in self._stack_of for matrix in matrices)
        return formats if is_cut_from_stacks else {**formats, _DENSE: None}

    def assignment(self, options: Sequence[FormatOption]) -> Assignment:
        pairs = zip(self.groups, options, strict=True)
        option_of = {piece.matrix.name: option for group, option in pairs for piece in group.pieces}
        formats = {name: option.format for name, option in option_of.items() if option.format}
        matrices = [matrix for matrix in self._chosen.matrices if matrix.name in formats]
        return replace(
            self._base,
            name=self._family,
            options={},
            chosen={ROOT: Chosen(matrices, lambda matrix: formats[matrix.name], self._chosen.stacks)},
            actions={self._stack_of.get(name, name): f"quantized to {option_of[name].name}" for name in formats},
            left_alone=self._base.left_alone
            | {name: "the size has room for it dense" for name in option_of if name not in formats},
        )

    def _partition(self) -> list[list[Candidate]]:
        """The matrices in the smallest groups that keep each joined set, and each stack of experts, together."""
        stored = {matrix.name: self._stack_of.get(matrix.name, matrix.name) for matrix in self._chosen.matrices}
        leaders = {name: name for name in stored.values()}

        def leader(name: str) -> str:
            while leaders[name] != name:
                name = leaders[name]
            return name

        for first, *others in self._joined(list(leaders)):
            for other in others:
                leaders[leader(other)] = leader(first)
        groups: dict[str, list[Candidate]] = {}
        for matrix in self._chosen.matrices:
            groups.setdefault(leader(stored[matrix.name]), []).append(matrix)
        return list(groups.values())

    def _group(self, matrices: list[Candidate]) -> Group:
        # One matrix stands for its like in all other experts.
        kinds = list({(matrix.shape, *matrix.name.split(".")[-2:]): matrix for matrix in reversed(matrices)}.values())
        formats = {name: format for name, format in self._formats.items() if self._holds(format, kinds)}
        options = [
            FormatOption(name, format, sum(self._nbytes(matrix, name, format) for matrix in matrices))
            for name, format in self._offered(kinds, formats).items()
        ]
        pieces = [Piece(matrix, self._chosen.format_of(matrix).codec) for matrix in matrices]
        return Group(pieces, sum(math.prod(matrix.shape) for matrix in matrices), options)

    def _holds(self, format: Format, matrices: Sequence[Candidate]) -> bool:
        if any(format.codec.obstacle(matrix.shape) for matrix in matrices):
            return False
        loaders = [loader for loader in self._base.loaders if loader.reads_format(format)]
        return not any(loader.obstacle(self._model.root, matrix, format) for loader in loaders for matrix in matrices)

    def _nbytes(self, matrix: Candidate, name: str, format: Format | None) -> int:
        key = name, matrix.shape, matrix.dtype
        if key not in self._sizes:
            tensors = (next(format.encode([matrix])) if format else matrix).tensors()
            self._sizes[key] = sum(node.nbytes for node in tensors.values()), len(tensors)
        nbytes, count = self._sizes[key]
        return nbytes + count * (len(matrix.name) + _ENTRY_BYTES)

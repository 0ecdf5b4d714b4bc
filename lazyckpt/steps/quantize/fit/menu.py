"""What a fit chooses from: the groups of weights that must share a format, and the formats that each may have."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazyckpt.formats.scheme import Candidate
from lazyckpt.model import Codec, Format, Model
from lazyckpt.steps.quantize.assignment import Assignment
from lazyckpt.steps.quantize.request import Request


class FormatOption(NamedTuple):
    """One format that a group of weights may have."""

    name: str
    format: Format | None
    """The format of a plain matrix of the group's rows. None leaves them as they are."""
    nbytes: int
    """What the whole group then takes in the files."""


class Piece(NamedTuple):
    """One tensor that is encoded: a matrix, a stack of them, or one of the views that a codec makes of either."""

    matrix: Candidate
    codec: Codec
    view: int = 0


@dataclass
class Group:
    """Weights that get one format, because a file stores them as one tensor, or a loader joins them."""

    pieces: list[Piece]
    count: int
    """The number of their elements."""
    options: Sequence[FormatOption]

    def bits(self, option: FormatOption) -> float:
        return 8 * option.nbytes / self.count


class Menu(ABC):
    """The choices that one family of formats offers for a model. Building it reads no weight."""

    container = "safetensors"
    groups: Sequence[Group]
    unmeasured: Collection[str] = ()
    """The matrices that a calibration does not run."""

    @abstractmethod
    def __init__(self, model: Model, request: Request) -> None: ...

    @abstractmethod
    def assignment(self, options: Sequence[FormatOption]) -> Assignment:
        """Gives each group its option."""

    def left_out(self, file_count: int) -> Collection[str]:
        """The model's weights that are in none of the output's files, if it has this many without being split."""
        return ()

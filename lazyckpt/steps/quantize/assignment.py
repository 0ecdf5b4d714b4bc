"""The results of the quantizer's first stage, which gives each matrix a format and reads no weight."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.formats.importance import ImatrixKey
from lazyckpt.formats.scheme import Candidate
from lazyckpt.hazards import Hazard
from lazyckpt.loaders import Loader
from lazyckpt.model import Format, Weight
from lazyckpt.namings.expert_stacks import Stack


@dataclass
class Chosen:
    """The weight matrices of one model that are to be quantized, and the quantization format of each."""

    matrices: list[Candidate]
    """Fused experts are here one by one."""
    format_of: Callable[[Candidate], Format]
    stacks: Sequence[Stack]
    """The fused experts that some of the matrices were cut from."""
    repacked: Sequence[Weight] = ()
    """Weights that were quantized already, and that move into the new format without loss."""
    keeps_order: bool = False
    """Whether quantized weights keep their positions in the checkpoint. Otherwise they follow the dense ones."""


@dataclass(kw_only=True)
class Assignment:
    """Which weights of a model get which format, and what the plan says about it."""

    name: str
    """The format or mix, as users call it."""
    options: dict[str, Any] = field(default_factory=dict)
    """The format's options, with those that were left open settled."""
    usual_format: Format
    """The format of most matrices. Its codec decides which methods can be asked for."""
    chosen: dict[str, Chosen]
    """By folder."""
    nbytes: int
    """The dense size of the chosen matrices."""
    actions: dict[str, str]
    left_alone: dict[str, str]
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    mostly_dense: Sequence[Hazard] = ()
    """The hazard that more of what was asked for stays dense than is quantized, if it does."""
    loaders: Sequence[Loader] = ()
    """The loaders that may be given the saved folder."""
    target: str | None = None
    """The loader that the user named for that folder."""
    mix: str | None = None
    """The name of llama.cpp's mix, for the file to state."""
    imatrix_keys: Callable[[Candidate], Sequence[ImatrixKey | None]] | None = None
    """Where an imatrix keeps the importance of each tensor of a matrix. None if an imatrix cannot serve."""
    need_importance: Collection[str] = ()
    """The tensors, by llama.cpp's names, that are refused if the imatrix lacks them."""
    unmeasured: Collection[str] = ()
    """The matrices that a calibration does not run, such as those of multi-token layers. Their inputs count alike."""

"""The arguments of `quantize` and `fake_quantize`, as the user gave them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazyckpt.formats.importance import Imatrix, InputStatistics
from lazyckpt.inference import Data
from lazyckpt.model import Model


@dataclass(frozen=True)
class Calibrated:
    """Activation statistics for quantizing, either read from a saved file or yet to be measured on `sequences`."""

    statistics: InputStatistics
    model: Model
    """The checkpoint that the statistics are read from."""
    sequences: Sequence[Sequence[int]] | None = None


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `quantize` or `fake_quantize`: the format, the weights, and the method."""

    format: str
    options: Mapping[str, Any]
    """The format's own, such as `group_size`."""
    include: list[str] | None
    exclude: list[str] | None
    method: str | None
    calibration: Calibrated | Imatrix | Data | None
    samples: int | None
    length: int | None
    activations: bool = False
    target: str | None = None
    fake: bool = False
    """Whether the weights are decoded again, so that no loader has to read the format."""

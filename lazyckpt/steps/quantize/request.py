"""The arguments of `quantize` and `fake_quantize`, as the user gave them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lazyckpt.formats.importance import Imatrix, InputStatistics
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.steps.patterns import Patterns, as_list


@dataclass(frozen=True)
class Calibrated:
    """Activation statistics for quantizing, either read from a saved file or yet to be measured on `sequences`."""

    statistics: InputStatistics
    model: Model
    """The checkpoint that the statistics are read from."""
    sequences: Sequence[Sequence[int]] | None = None


@dataclass(frozen=True)
class Accuracy:
    """The options that choose the quantization method and its calibration."""

    method: str | None
    calibration: Calibrated | Imatrix | Data | None
    activations: bool
    samples: int | None
    length: int | None


class Request:
    """One call of `quantize` or `fake_quantize`."""

    def __init__(
        self,
        format: str,
        options: Mapping[str, Any],
        include: Patterns,
        exclude: Patterns,
        accuracy: Accuracy,
        *,
        target: str | None = None,
        fake: bool = False,
    ) -> None:
        self.format = format
        self.options = options
        """The format's own, such as `group_size`."""
        self.include = as_list(include, "include")
        self.exclude = as_list(exclude, "exclude")
        self.accuracy = accuracy
        self.target = target
        self.fake = fake
        """Whether the weights are decoded again, so that no loader has to read the format."""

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
    with_sensitivities: "Calibrated | None" = None
    """For statistics that are yet to be measured: the same from a run that also goes backward, and takes longer."""

    @property
    def is_measured(self) -> bool:
        """Whether the statistics can be read without running the model."""
        return all(source.is_available for source in self.model.sources)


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
    scale_channels: bool | None = None
    """Whether GPTQ may rescale channels. By default it does, where the architecture allows."""
    fake: bool = False
    """Whether the weights are decoded again, so that no loader has to read the format."""
    fit: float | str | None = None
    """The size that the weight files must fit, in bytes or as text."""

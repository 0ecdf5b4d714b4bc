"""`diff`: what differs between two checkpoints, A and B, in weights, settings and text. It judges nothing."""

import os

from lazyckpt.engine.budget import Limits
from lazyckpt.engine.progress import Progress, stage
from lazyckpt.model import Model
from lazyckpt.reading.comparison import measure_pairs
from lazyckpt.reading.diff import configuration, picture
from lazyckpt.reading.diff.heat_map import HeatMap
from lazyckpt.reading.diff.result import Diff


def diff(a: Model, b: Model, plot: str | os.PathLike[str] | None, limits: Limits, progress: Progress) -> Diff:
    """Compares two models as `verify` does, and sums the differences by layer and module."""
    settings = configuration.differing_settings(a, b)
    text = configuration.differing_text(a, b)
    tokens = configuration.differing_tokens(a, b, limits)
    measured = measure_pairs(a, b, limits, progress, reserved=0 if plot is None else picture.DRAWING_BYTES)
    result = Diff(measured, HeatMap.all_of(measured), settings, text, tokens, configuration.not_compared(a, b))
    if plot is not None:
        with stage("Drawing"):
            result.plot(plot)
    return result

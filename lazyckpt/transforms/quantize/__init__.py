"""The quantizer behind `quantize` and `fake_quantize`.

`step` runs the pipeline. An `Assigner` (`assignment`) gives each matrix a format, and a `Method` (`methods`) encodes
the matrices, weighted by a source of `statistics`.
"""

from lazyckpt.transforms.quantize.request import Accuracy, Calibrated, Request
from lazyckpt.transforms.quantize.step import quantize

__all__ = ["Accuracy", "Calibrated", "Request", "quantize"]

"""The quantizer behind `quantize` and `fake_quantize`.

`step` runs the pipeline. `by_scheme` or `by_llama_cpp_mix` gives each matrix a format, and a `Method` encodes
the matrices, weighted by a source of `statistics`.
"""

from lazyckpt.steps.quantize.request import Calibrated, Request
from lazyckpt.steps.quantize.step import quantize

__all__ = ["Calibrated", "Request", "quantize"]

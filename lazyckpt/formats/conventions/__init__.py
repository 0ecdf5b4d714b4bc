"""How each ecosystem names a weight's tensors and describes them in a config.

A module has a `Convention`, and a `detect` that finds its weights in a `Listing`. It lists in `PART_ENDINGS` what,
other than `.weight...`, may follow a module's name in those tensors.
"""

from collections.abc import Callable, Iterable

from lazyckpt.formats.conventions import auto_round, bitsandbytes, deepseek, fp8_scales, gptq_awq, mlx, modelopt, openai
from lazyckpt.formats.conventions.compressed_tensors import floats, integers
from lazyckpt.formats.listing import Listing
from lazyckpt.model import Quantized

DETECTORS: tuple[Callable[[Listing], Iterable[Quantized]], ...] = (
    auto_round.detect,
    bitsandbytes.detect,
    integers.detect,
    fp8_scales.detect,
    gptq_awq.detect,
    openai.detect,
    deepseek.detect,
    floats.detect,
    modelopt.detect,
    mlx.detect,
)
PART_ENDINGS = (
    *bitsandbytes.PART_ENDINGS,
    *fp8_scales.PART_ENDINGS,
    *gptq_awq.PART_ENDINGS,
    *openai.PART_ENDINGS,
    *mlx.PART_ENDINGS,
)

"""What vLLM's GPU kernels and tensor parallelism demand of a format. This is read from its source, and was not run."""

import math
from collections.abc import Iterable, Iterator

from lazyckpt.architectures.experts import is_expert
from lazyckpt.architectures.names import SPLIT_BY_INPUTS
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.formats.codecs import mxfp4, nvfp4
from lazyckpt.formats.codecs.fp8 import Fp8
from lazyckpt.formats.codecs.integer import Integers
from lazyckpt.formats.conventions.compressed_tensors.groups import METHOD
from lazyckpt.graph.dtypes import FLOAT16
from lazyckpt.loaders.loader import Outcome, Problem
from lazyckpt.model import Codec, Component, Quantized, Weight

_GPU_COUNTS = (8, 4, 2, 1)
_MARLIN_GROUPS = (None, 32, 64, 128)
_FAST_BLOCK = (128, 128)
_FINEST_EXPERT_BLOCK = 32  # vLLM cuts the FP8 blocks of experts down to this, where a GPU's share needs it.


def problems(component: Component) -> Iterator[Problem]:
    """Finds group sizes and dtypes that vLLM's GPU kernels cannot run, or run slowly."""
    formats = {id(weight.format): weight.format for weight in component.quantized.values()}.values()
    codecs = [format.codec for format in formats if format.convention.method in (METHOD, "fp8")]
    if groups := [codec.group for codec in codecs if isinstance(codec, Integers) and codec.group not in _MARLIN_GROUPS]:
        yield Problem(
            Outcome.FAILS,
            f"On a GPU, vLLM's Marlin kernels take groups of 32, 64, 128 or a whole row, and not of {groups[0]}. "
            "For vLLM, choose one of those with group_size (--group-size).",
        )
    if any(isinstance(codec, mxfp4.Mxfp4) for codec in codecs):
        yield from _mxfp4_problems(component)
    if any(isinstance(codec, Fp8) and codec.block not in (None, _FAST_BLOCK) for codec in codecs):
        cause = "vLLM's fast FP8 kernels, CUTLASS and DeepGEMM, need blocks of 128, so it runs this model more slowly."
        yield Problem(Outcome.LOADS, cause, is_remark=True)
    if codecs and (remark := remark_on_gpus(component)):
        yield Problem(Outcome.LOADS, remark, is_remark=True)


def _mxfp4_problems(component: Component) -> Iterator[Problem]:
    if component.own_dtype() is FLOAT16:
        yield Problem(
            Outcome.FAILS,
            "vLLM's Marlin kernel for mxfp4 takes only bfloat16, and this model is float16. "
            'Call cast("bfloat16") (--cast bfloat16) before quantize.',
        )
    cause = "On Blackwell GPUs, vLLM rounds the activations of mxfp4 to four bits too, which evaluate does not measure."
    yield Problem(Outcome.LOADS, cause, is_remark=True)


def remark_on_gpus(component: Component) -> str | None:
    """A note on how many GPUs vLLM's tensor parallelism can use, if quantization groups limit that. Else None."""
    split = split_by_inputs(component.quantized.values())
    limit = most_gpus(component, ((weight, weight.format.codec) for weight in split if isinstance(weight, Quantized)))
    if limit == most_gpus(component, ()):
        return None
    reach = "runs this model on only one GPU" if limit == 1 else f"splits this model over up to {limit} GPUs"
    return f"With tensor parallelism, vLLM {reach}, since no group of inputs that shares a scale may span two GPUs."


def split_by_inputs(weights: Iterable[Weight]) -> list[Weight]:
    """Picks the row-parallel weights, such as `o_proj` and `down_proj`. Of a layer's experts, only the first."""
    named = (weight for weight in weights if weight.name.endswith(SPLIT_BY_INPUTS) and len(weight.shape) == 2)
    return [weight for weight in named if ".experts." not in weight.name or ".experts.0." in weight.name]


def most_gpus(component: Component, split: Iterable[tuple[Weight, Codec]]) -> int:
    """The most GPUs, up to eight, over which attention heads and these weights' groups divide evenly."""
    groups = (weight.shape[1] // group for weight, codec in split if (group := _group_of(weight, codec)))
    shares = math.gcd(read_sizes(component.config or {}).get("num_attention_heads", 0), *groups)
    return next(count for count in _GPU_COUNTS if shares % count == 0)


def _group_of(weight: Weight, codec: Codec) -> int | None:
    """The number of a weight's input columns that share one scale. None if a whole row does."""
    if isinstance(codec, Integers):
        return codec.group
    if isinstance(codec, Fp8) and codec.block:
        return math.gcd(codec.block[1], _FINEST_EXPERT_BLOCK) if is_expert(weight.name) else codec.block[1]
    if isinstance(codec, nvfp4.Nvfp4):
        return nvfp4.GROUP
    return mxfp4.GROUP if isinstance(codec, mxfp4.Mxfp4) else None

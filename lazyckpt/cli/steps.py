"""The steps of `convert`. A new one is an entry in `STEPS`.

Steps run in the order written, and an option binds to the step before it.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lazyckpt import Checkpoint


@dataclass(frozen=True)
class OptionFlag:
    """A flag that sets one keyword of a step. Several steps may share it."""

    flag: str
    keyword: str
    placeholder: str | None
    """What stands for the value in the help. A switch has none."""
    summary: str
    convert: Callable[[str], Any] = str
    repeatable: bool = False
    """Whether it gathers a list of values."""


@dataclass(frozen=True)
class StepFlag:
    """A flag that calls one method of `Checkpoint`, with its value as the argument."""

    flag: str
    method: str
    placeholder: str | None
    """What stands for the value in the help, if it takes one."""
    summary: str
    options: tuple[OptionFlag, ...] = ()
    adds_up: bool = False
    """Whether neighbouring uses make one call with all their values."""


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.replace("x", ",").split(",")]


def _block_size(text: str) -> int | list[int]:
    sizes = _numbers(text)
    return sizes[0] if len(sizes) == 1 else sizes


_DTYPE = OptionFlag("--dtype", "dtype", "DTYPE", "the dtype of the step's result")
_CHOICE_OF_WEIGHTS = (
    OptionFlag("--include", "include", "PATTERN", "convert these instead of the default choice", repeatable=True),
    OptionFlag("--exclude", "exclude", "PATTERN", "leave these alone", repeatable=True),
)
_FORMAT_OPTIONS = (
    OptionFlag("--bits", "bits", "N", "mlx: the bits of each code (default: 4)", int),
    OptionFlag("--group-size", "group_size", "N", "int4, int8, mlx: weights for each scale", int),
    OptionFlag("--asymmetric", "asymmetric", None, "int4, int8: store a zero point for each group"),
    OptionFlag("--block-size", "block_size", "N[xM]", "fp8-block, nf4: the size of a block", _block_size),
    OptionFlag("--double-quant", "double_quant", None, "nf4: quantize the scales too"),
)
DATA_HELP = "a text file, JSON Lines with text or messages, a JSON list of lists of token ids, or builtin"
AMOUNT_OF_DATA = (
    OptionFlag("--samples", "samples", "N", "how many sequences of the data to use (default: 64)", int),
    OptionFlag("--length", "length", "N", "the most tokens in each (default: 512)", int),
)
_ACCURACY = (
    OptionFlag("--method", "method", "METHOD", "nearest, search (the default given a calibration) or gptq"),
    OptionFlag("--calibration", "calibration", "DATA", f"{DATA_HELP}; or a file from calibrate"),
    *AMOUNT_OF_DATA,
)
_ACTIVATIONS = OptionFlag("--activations", "activations", None, "nvfp4: also write input scales, for W4A4")
_TARGET = OptionFlag("--target", "target", "LOADER", "write for vllm or transformers, and refuse what it would misread")
_LORA_OPTIONS = (
    OptionFlag("--lora-strength", "strength", "X", "multiply the adapter's own scaling (default: 1)", float),
    OptionFlag("--lora-scaling", "scaling", "X", "override the adapter's own scaling", float),
    OptionFlag("--lora-expert-order", "expert_order", "ORDER", "of fused experts: rank_major or grouped_by_expert"),
)
_DRAFT_OPTIONS = (
    OptionFlag("--draft-weights", "weights", "HEAD", "attach this trained head instead of a new one"),
    OptionFlag("--draft-layout", "layout", "LAYOUT", "subfolder (the default), modelopt, or alone"),
    OptionFlag("--draft-vocab", "draft_vocab", "N|FILE", "keep the first N token ids, or those in a JSON list"),
    OptionFlag("--draft-aux-layers", "aux_layers", "A,B,C", "the base layers that feed the head", _numbers),
    OptionFlag("--draft-verifier", "verifier", "NAME", "the base's name or path, for the head's config"),
    OptionFlag("--draft-seed", "seed", "N", "seeds the new weights (default: 0)", int),
)

STEPS = (
    StepFlag(
        "--quantize",
        "quantize",
        "FORMAT",
        "encode the linear weights: fp8, fp8-block, fp8-grok, mxfp4, nvfp4, nf4, int8, int4; for GGUF, q4_k_m and such",
        options=(*_CHOICE_OF_WEIGHTS, *_FORMAT_OPTIONS, *_ACCURACY, _ACTIVATIONS, _TARGET),
    ),
    StepFlag(
        "--dequantize",
        "dequantize",
        None,
        "detect each weight's format and decode it",
        options=(*_CHOICE_OF_WEIGHTS, _DTYPE),
    ),
    StepFlag(
        "--fake-quantize",
        "fake_quantize",
        "FORMAT",
        "encode and decode again, keeping names and dtypes; also nf4-nemo",
        options=(*_CHOICE_OF_WEIGHTS, *_FORMAT_OPTIONS, *_ACCURACY),
    ),
    StepFlag(
        "--lora",
        "lora_merge",
        "ADAPTER",
        "merge an adapter from a folder, a file or the Hub",
        options=(*_LORA_OPTIONS, _DTYPE),
    ),
    StepFlag(
        "--draft-head",
        "add_draft_head",
        "ALGORITHM",
        "add a speculative-decoding head: eagle3",
        options=(*_DRAFT_OPTIONS, _DTYPE),
    ),
    StepFlag("--cast", "cast", "DTYPE", "convert every dense float tensor: bfloat16, float16, float32"),
    # One after the other, two selections would leave nothing.
    StepFlag("--select", "select", "PATTERN", "keep only matching tensors; repeat it to keep more", adds_up=True),
    StepFlag("--drop", "drop", "PATTERN", "remove matching tensors"),
)


@dataclass
class _Call:
    """A step as the command line asks for it."""

    step: StepFlag
    values: list[str] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)


def add_step_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(calls=())
    steps = parser.add_argument_group("steps, run in the order written")
    for step in STEPS:
        steps.add_argument(step.flag, action=_AddStep, help=step.summary, **_settings(step))

    options = parser.add_argument_group("options of the step before them")
    for option in dict.fromkeys(option for step in STEPS for option in step.options):
        summary = f"{option.summary}; repeatable" if option.repeatable else option.summary
        options.add_argument(option.flag, action=_BindOption, type=option.convert, help=summary, **_settings(option))


def apply_steps(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> "Checkpoint":
    for call in arguments.calls:
        method = getattr(checkpoint, call.step.method)
        checkpoint = method(*call.values, **call.keywords)
    return checkpoint


def _settings(declaration: StepFlag | OptionFlag) -> dict[str, Any]:
    """For `add_argument`. The action finds its declaration as `const`, and changes only `calls`."""
    return {
        "dest": "calls",
        "const": declaration,
        "metavar": declaration.placeholder,
        "nargs": None if declaration.placeholder else 0,
    }


class _AddStep(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        step: StepFlag = self.const
        follows_itself = namespace.calls and namespace.calls[-1].step is step
        if not (step.adds_up and follows_itself):
            namespace.calls = (*namespace.calls, _Call(step))
        if step.placeholder:
            namespace.calls[-1].values.append(value)


class _BindOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        option: OptionFlag = self.const
        if not namespace.calls or option not in namespace.calls[-1].step.options:
            owners = " or ".join(step.flag for step in STEPS if option in step.options)
            parser.error(f"{flag} must come after the step it belongs to: {owners}")
        call: _Call = namespace.calls[-1]
        if option.repeatable:
            call.keywords.setdefault(option.keyword, []).append(value)
        elif option.keyword in call.keywords:
            parser.error(f"{flag} is given twice for one {call.step.flag}")
        else:
            call.keywords[option.keyword] = value if option.placeholder else True

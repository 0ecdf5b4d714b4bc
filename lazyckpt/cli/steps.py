"""The steps of `convert`. A new one is an entry in `STEPS`.

Steps run in the order written, and an option binds to the step before it.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lazyckpt import RefusedError
from lazyckpt.cli import values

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
    in_pairs: bool = False
    """Whether those are keys with their values, which make one mapping."""
    required: bool = False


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
    convert: Callable[[str], Any] = str
    in_pairs: bool = False
    """Whether those values are keys with their values, which make one mapping."""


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
_METHOD = OptionFlag(
    "--method",
    "method",
    "METHOD",
    "quantize: nearest, search (the default given a calibration) or gptq; "
    "merge: linear (the default), slerp, task_arithmetic, ties, dare_linear or dare_ties",
)
_ACCURACY = (
    _METHOD,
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


def _by_pattern(keyword: str, placeholder: str, summary: str) -> OptionFlag:
    convert = values.numbers_by_pattern
    return OptionFlag(f"--{keyword}", keyword, f"[PATTERN=]{placeholder}", summary, convert, True, in_pairs=True)


_MERGE_OPTIONS = (
    _METHOD,
    _by_pattern("weights", "A,B", "each model's weight, that of SRC first (default: 1)"),
    OptionFlag("--base", "base", "BASE", "the model from which the others were tuned"),
    _by_pattern("density", "X", "ties, dare: the share of each difference to keep (default: 1)"),
    _by_pattern("t", "X", "slerp: 0 gives SRC, and 1 the other model (default: 0.5)"),
    OptionFlag("--seed", "seed", "N", "dare: seeds what is kept (default: 0)", int),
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
    StepFlag(
        "--rename",
        "rename",
        "OLD=NEW",
        "rename a tensor or a module; an empty NEW takes a prefix off",
        adds_up=True,
        convert=values.renaming,
        in_pairs=True,
    ),
    StepFlag(
        "--set",
        "with_config",
        "KEY=VALUE",
        "change the config; the key may be dotted, and the value is JSON or else text",
        adds_up=True,
        convert=values.setting,
        in_pairs=True,
    ),
    StepFlag(
        "--layers",
        "keep_layers",
        "0-11,20-23",
        "keep these layers, in this order; they may repeat",
        convert=values.layer_numbers,
    ),
    StepFlag("--text-only", "text_only", None, "keep only the language model of a multimodal one"),
    StepFlag("--resize-vocab", "resize_vocab", "N", "cut tokens off, or add some with the mean row", convert=int),
    StepFlag(
        "--merge",
        "merge",
        "OTHER",
        "merge with another model; repeat it for more",
        options=_MERGE_OPTIONS,
        adds_up=True,
    ),
    StepFlag(
        "--extract-lora",
        "extract_lora",
        "BASE",
        "write the difference from BASE as a PEFT adapter",
        options=(OptionFlag("--rank", "rank", "N", "the rank of the adapter", int, required=True),),
    ),
)


@dataclass
class _Call:
    """A step as the command line asks for it."""

    step: StepFlag
    values: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)

    def on(self, checkpoint: "Checkpoint") -> "Checkpoint":
        keywords = dict(self.keywords)
        for option in self.step.options:
            if option.required and option.keyword not in keywords:
                raise RefusedError(f"{self.step.flag} needs {option.flag} {option.placeholder} after it.")
            if option.in_pairs and option.keyword in keywords:
                keywords[option.keyword] = dict(keywords[option.keyword])
        arguments = [dict(self.values)] if self.step.in_pairs else self.values
        result: Checkpoint = getattr(checkpoint, self.step.method)(*arguments, **keywords)
        return result


def add_step_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(calls=())
    steps = parser.add_argument_group("steps, run in the order written")
    for step in STEPS:
        steps.add_argument(step.flag, action=_AddStep, type=step.convert, help=step.summary, **_settings(step))

    options = parser.add_argument_group("options of the step before them")
    for option in dict.fromkeys(option for step in STEPS for option in step.options):
        summary = f"{option.summary}; repeatable" if option.repeatable else option.summary
        options.add_argument(option.flag, action=_BindOption, type=option.convert, help=summary, **_settings(option))


def apply_steps(checkpoint: "Checkpoint", arguments: argparse.Namespace) -> "Checkpoint":
    for call in arguments.calls:
        checkpoint = call.on(checkpoint)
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
        if step.in_pairs and (key := values.repeated_key(namespace.calls[-1].values)):
            parser.error(f"{flag} is given twice for {key}")


class _BindOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, flag: str | None = None) -> None:
        option: OptionFlag = self.const
        if not namespace.calls or option not in namespace.calls[-1].step.options:
            owners = " or ".join(step.flag for step in STEPS if option in step.options)
            parser.error(f"{flag} must come after the step it belongs to: {owners}")
        call: _Call = namespace.calls[-1]
        if option.repeatable:
            call.keywords.setdefault(option.keyword, []).append(value)
            if option.in_pairs and (key := values.repeated_key(call.keywords[option.keyword])):
                parser.error(f"{flag} is given twice for {key} in one {call.step.flag}")
        elif option.keyword in call.keywords:
            parser.error(f"{flag} is given twice for one {call.step.flag}")
        else:
            call.keywords[option.keyword] = value if option.placeholder else True

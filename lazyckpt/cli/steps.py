"""The steps of `convert`, and the options that bind to each. A new one is an entry in `GROUPS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lazyckpt.cli import values


@dataclass(frozen=True)
class OptionFlag:
    """A command-line flag, such as `--group-size`, that sets one keyword argument of the transform before it."""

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
    switches_to: bool = True
    """The argument that a flag without a value gives."""
    if_misplaced: str = ""
    """Advice for a user who gives it without its step."""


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


@dataclass(frozen=True)
class StepGroup:
    """A section of `lazyckpt convert --help`: related step flags, with examples."""

    title: str
    examples: tuple[str, ...]
    steps: tuple[StepFlag, ...]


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
    OptionFlag("--mode", "mode", "MODE", "mlx: affine (the default), mxfp4, nvfp4 or mxfp8"),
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
    "how to quantize: nearest, search or gptq (default: nearest without a calibration, gptq to fit a size with text, "
    "and otherwise search)",
)
_ACCURACY = (
    _METHOD,
    OptionFlag("--calibration", "calibration", "DATA", f"{DATA_HELP}; or a file from calibrate, or an imatrix"),
    *AMOUNT_OF_DATA,
)
_ACTIVATIONS = OptionFlag("--activations", "activations", None, "nvfp4: also write input scales, for W4A4")
_NO_SCALING = OptionFlag(
    "--no-scale-channels", "scale_channels", None, "gptq: keep the channels' scales, for adapters", switches_to=False
)
_FIT = OptionFlag(
    "--fit",
    "fit",
    "SIZE",
    "gguf, mlx, compressed-tensors: choose the best formats within 16GB, say, or 4.5bpw",
    if_misplaced="For example: --quantize gguf --fit 16GB --calibration builtin",
)
_TARGET = OptionFlag(
    "--target",
    "target",
    "LOADER",
    "write for vllm or transformers, and refuse what it would misread",
    if_misplaced="An unquantized model needs no --target. To see whether vLLM will load the result, run: "
    "lazyckpt check DST --target vllm",
)
_ROUNDING = OptionFlag(
    "--rounding", "rounding", "HOW", "stochastic (the default), which keeps a light delta, or nearest"
)
_LORA_OPTIONS = (
    OptionFlag("--lora-strength", "strength", "X", "multiply the adapter's own scaling (default: 1)", float),
    OptionFlag("--lora-scaling", "scaling", "X", "override the adapter's own scaling", float),
    OptionFlag("--lora-expert-order", "expert_order", "ORDER", "of fused experts: rank_major or grouped_by_expert"),
    OptionFlag("--lora-trained-on", "trained_on", "BASE", "if GPTQ scaled the channels: original or scaled"),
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
    return OptionFlag(
        f"--{keyword.rstrip('_')}",
        keyword,
        f"[PATTERN=]{placeholder}",
        summary,
        convert,
        repeatable=True,
        in_pairs=True,
    )


_MERGE_OPTIONS = (
    _METHOD,
    _by_pattern("weights", "A,B", "each model's weight, that of SRC first (default: 1)"),
    OptionFlag("--base", "base", "BASE", "the model from which the others were tuned"),
    _by_pattern("density", "X", "ties, dare, della: the share of each difference to keep (default: 1)"),
    _by_pattern("t", "X", "slerp: 0 gives SRC, and 1 the other model (default: 0.5)"),
    _by_pattern("epsilon", "X", "della: how far an element's rank moves its chance to stay (default: 0.15)"),
    _by_pattern("lambda_", "X", "multiplies the merged difference from the base (default: 1)"),
    OptionFlag("--normalize", "normalize", None, "divide by the weights' sum, as linear, ties and della do"),
    OptionFlag("--no-normalize", "normalize", None, "do not divide by the weights' sum", switches_to=False),
    OptionFlag("--rescale", "rescale", None, "restore each sparse difference's size, as dare and della do"),
    OptionFlag("--no-rescale", "rescale", None, "do not restore each sparse difference's size", switches_to=False),
    OptionFlag("--filter-wise", "filter_wise", None, "model_stock: a ratio for each row, and not each tensor"),
    OptionFlag("--seed", "seed", "N", "dare, della: seeds what is kept (default: 0)", int),
    _ROUNDING,
)

GROUPS = (
    StepGroup(
        "quantizing",
        (
            "--quantize fp8 --target vllm",
            "--quantize int4 --method gptq --calibration chats.jsonl",
            "--quantize q4_k_m    (DST is a .gguf file)",
            "--quantize gguf --fit 16GB --calibration chats.jsonl",
            "--dequantize --dtype bfloat16",
        ),
        (
            StepFlag(
                "--quantize",
                "quantize",
                "FORMAT",
                "encode weights: fp8, fp8-block, fp8-grok, mxfp4, nvfp4, nf4, int8, int4, mlx, or q4_k_m and such; "
                "with --fit: gguf, mlx or compressed-tensors",
                options=(*_CHOICE_OF_WEIGHTS, *_FORMAT_OPTIONS, _FIT, *_ACCURACY, _ACTIVATIONS, _NO_SCALING, _TARGET),
            ),
            StepFlag(
                "--fake-quantize",
                "fake_quantize",
                "FORMAT",
                "encode and decode again, keeping names and dtypes; also nf4-nemo",
                options=(*_CHOICE_OF_WEIGHTS, *_FORMAT_OPTIONS, *_ACCURACY),
            ),
            StepFlag(
                "--dequantize",
                "dequantize",
                None,
                "detect each weight's format and decode it",
                options=(*_CHOICE_OF_WEIGHTS, _DTYPE),
            ),
        ),
    ),
    StepGroup(
        "adapters",
        ("--lora me/adapter --lora-strength 0.8", "--extract-lora org/base --rank 16"),
        (
            StepFlag(
                "--lora",
                "lora_merge",
                "ADAPTER",
                "merge an adapter from a folder, a file or the Hub",
                options=(*_LORA_OPTIONS, _DTYPE, _ROUNDING),
            ),
            StepFlag(
                "--extract-lora",
                "extract_lora",
                "BASE",
                "write the difference from BASE as a PEFT adapter",
                options=(OptionFlag("--rank", "rank", "N", "the rank of the adapter", int, required=True),),
            ),
        ),
    ),
    StepGroup(
        "merging",
        ("--merge org/other --weights 0.3,0.7", "--merge org/other --method ties --base org/base --density 0.5"),
        (
            StepFlag(
                "--merge",
                "merge",
                "OTHER",
                "merge with another model; repeat it for more. Here --method is linear (the default), slerp, "
                "task_arithmetic, ties, dare_linear, dare_ties, della, della_linear or model_stock",
                options=_MERGE_OPTIONS,
                adds_up=True,
            ),
        ),
    ),
    StepGroup(
        "editing",
        ("--layers 0-11,20-23 --set max_position_embeddings=8192", "--rename module.= --cast bfloat16"),
        (
            StepFlag("--cast", "cast", "DTYPE", "convert every dense float tensor: bfloat16, float16, float32"),
            # One after the other, two selections would leave nothing.
            StepFlag(
                "--select", "select", "PATTERN", "keep only matching tensors; repeat it to keep more", adds_up=True
            ),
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
            StepFlag(
                "--resize-vocab", "resize_vocab", "N", "cut tokens off, or add some with the mean row", convert=int
            ),
        ),
    ),
    StepGroup(
        "draft heads",
        ("--draft-head eagle3 --draft-vocab 32000",),
        (
            StepFlag(
                "--draft-head",
                "add_draft_head",
                "ALGORITHM",
                "add a speculative-decoding head: eagle3",
                options=(*_DRAFT_OPTIONS, _DTYPE),
            ),
        ),
    ),
)
STEPS = tuple(step for group in GROUPS for step in group.steps)

VARIANTS = StepFlag(
    "--variants",
    "release",
    "A,B",
    "the builds to make: formats such as q8_0 or fp8, or a family and a size, such as mlx@4bpw",
    options=(*_ACCURACY, _TARGET),
    adds_up=True,
)
"""The last step of `lazyckpt release`."""
RELEASE_GROUPS = (StepGroup("the variants", ("--variants q4_k_m,fp8 --calibration chats.jsonl",), (VARIANTS,)), *GROUPS)

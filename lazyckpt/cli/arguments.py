"""The command's flags. Steps are recorded in the order written, and a step's options bind to the step before."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.version import __version__

_FORMATS = "fp8, fp8-block, fp8-grok, mxfp4, nvfp4, nf4, int8, int4"
_QUANTIZING = ("quantize", "fake_quantize")
_CHOOSING = (*_QUANTIZING, "dequantize")

_CONVERT_EXAMPLES = """\
examples:
  lazyckpt convert HuggingFaceTB/SmolLM2-135M-Instruct out --quantize fp8
  lazyckpt convert model-fp8 model-bf16 --dequantize --dtype bfloat16 --max-memory 256MiB
  lazyckpt convert org/base hf://me/tuned --dequantize --lora me/adapter --quantize nvfp4 --exclude 'layers.0'

A PATTERN is a glob, or re: and a regular expression. It names a tensor or a module, whole or by its
trailing dotted parts (q_proj). A SIZE is written like 5GB or 256MiB.

exit status: 0 done, 1 failed, 2 refused, 130 interrupted. Run the same command again to resume it."""


@dataclass
class StepRequest:
    """A call to one method of `Checkpoint`."""

    method: str
    flag: str
    arguments: list[Any]
    options: dict[str, Any] = field(default_factory=dict)


class _AddStep(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        steps = namespace.steps = list(namespace.steps)
        arguments = values if isinstance(values, list) else [values]
        if self.const == "select" and steps and steps[-1].method == "select":
            steps[-1].arguments += arguments  # One after another, two selections would leave nothing.
        else:
            steps.append(StepRequest(self.const, self.option_strings[0], arguments))


class _BindOption(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, flag: str | None = None) -> None:
        name, owners, owner_flags = self.const
        if not namespace.steps or namespace.steps[-1].method not in owners:
            parser.error(f"{flag} must come after the step it belongs to: {' or '.join(owner_flags)}")
        options = namespace.steps[-1].options
        if name in ("include", "exclude"):
            options.setdefault(name, []).append(values)
        elif name in options:
            parser.error(f"{flag} is given twice for one {namespace.steps[-1].flag}")
        else:
            options[name] = True if self.nargs == 0 else values


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.replace("x", ",").split(",")]


def _block_size(text: str) -> int | list[int]:
    sizes = _numbers(text)
    return sizes[0] if len(sizes) == 1 else sizes


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lazyckpt",
        description="Convert model checkpoints far larger than this machine.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lazyckpt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, usage: str, epilog: str | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            usage=f"lazyckpt {name} {usage}",
            prog=f"lazyckpt {name}",
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        sub.add_argument("source", metavar="SRC", help="a folder, a file, org/name or hf://org/name@revision/subfolder")
        sub.add_argument("--revision", help="the branch, tag or commit of SRC on the Hub")
        sub.add_argument("--subfolder", help="open this folder within SRC")
        sub.add_argument("--token", help="a Hub token (default: HF_TOKEN, or the stored login)")
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        return sub

    convert = command(
        "convert",
        "transform a checkpoint and write the result",
        "SRC DST [steps] [options]",
        _CONVERT_EXAMPLES,
    )
    convert.add_argument(
        "destination",
        metavar="DST",
        help="a folder, a .safetensors, .nemo or .zarr path, or hf://org/name[@branch]",
    )
    _add_steps(convert)
    _add_output_options(convert)
    _add_resource_options(convert)

    command("inspect", "describe a checkpoint from its headers", "SRC [options]")

    verify = command(
        "verify",
        "compare two checkpoints, decoded, or check one against its recorded checksums",
        "SRC [REFERENCE] [options]",
        "exit status: 0 they agree, 1 they differ, 2 refused.",
    )
    verify.add_argument("reference", metavar="REFERENCE", nargs="?", help="the checkpoint to compare SRC with")
    verify.add_argument(
        "--min-cosine", type=float, default=0.98, metavar="X", help="fail a tensor below this (default: 0.98)"
    )
    _add_running_options(verify)
    return parser


def _add_steps(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(steps=[])
    steps, flags = parser.add_argument_group("steps, run in the order written"), {}

    def step(flag: str, method: str, metavar: str | None, summary: str) -> None:
        flags[method] = flag
        steps.add_argument(
            flag, action=_AddStep, const=method, nargs=None if metavar else 0, metavar=metavar, help=summary
        )

    step("--quantize", "quantize", "FORMAT", f"encode the linear weights: {_FORMATS}")
    step("--dequantize", "dequantize", None, "detect each weight's format and decode it")
    step(
        "--fake-quantize",
        "fake_quantize",
        "FORMAT",
        "encode and decode again, keeping names and dtypes; also nf4-nemo",
    )
    step("--lora", "lora_merge", "ADAPTER", "merge an adapter from a folder, a file or the Hub")
    step("--draft-head", "add_draft_head", "ALGORITHM", "add a speculative-decoding head: eagle3")
    step("--cast", "cast", "DTYPE", "convert every dense float tensor: bfloat16, float16, float32")
    step("--select", "select", "PATTERN", "keep only matching tensors; repeat it to keep more")
    step("--drop", "drop", "PATTERN", "remove matching tensors")
    bound = parser.add_argument_group("options of the step before them")

    def option(
        flag: str,
        name: str,
        owners: Sequence[str],
        metavar: str | None,
        summary: str,
        kind: Callable[[str], Any] = str,
    ) -> None:
        how: dict[str, Any] = {"metavar": metavar, "type": kind} if metavar else {"nargs": 0}
        bound.add_argument(
            flag,
            action=_BindOption,
            const=(name, owners, [flags[owner] for owner in owners]),
            help=summary,
            **how,
        )

    option(
        "--include",
        "include",
        _CHOOSING,
        "PATTERN",
        "convert these instead of the default choice; repeatable",
    )
    option("--exclude", "exclude", _CHOOSING, "PATTERN", "leave these alone; repeatable")
    option(
        "--dtype", "dtype", ("dequantize", "lora_merge", "add_draft_head"), "DTYPE", "the dtype of the step's result"
    )
    option("--group-size", "group_size", _QUANTIZING, "N", "int4, int8: weights for each scale", int)
    option("--asymmetric", "asymmetric", _QUANTIZING, None, "int4, int8: store a zero point for each group")
    option("--block-size", "block_size", _QUANTIZING, "N[xM]", "fp8-block, nf4: the size of a block", _block_size)
    option("--double-quant", "double_quant", _QUANTIZING, None, "nf4: quantize the scales too")
    option("--lora-scaling", "scaling", ("lora_merge",), "X", "override the adapter's own scaling", float)
    head = ("add_draft_head",)
    option("--draft-weights", "weights", head, "HEAD", "attach this trained head instead of a new one")
    option("--draft-layout", "layout", head, "LAYOUT", "subfolder (the default), modelopt, or alone")
    option(
        "--draft-vocab",
        "draft_vocab",
        head,
        "N|FILE",
        "reduce the vocabulary to the first N ids, or those in a JSON list",
    )
    option(
        "--draft-aux-layers",
        "aux_layers",
        head,
        "A,B,C",
        "the base layers whose outputs feed the head",
        _numbers,
    )
    option("--draft-verifier", "verifier", head, "NAME", "the base's name or path, as the head's config gives it")
    option("--draft-seed", "seed", head, "N", "seeds the new weights (default: 0)", int)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    output = parser.add_argument_group("output")
    output.add_argument(
        "--max-shard-size", default="5GB", metavar="SIZE", help="the largest weight file (default: 5GB)"
    )
    output.add_argument("--container", metavar="NAME", help="safetensors, nemo or zarr (default: by the name of DST)")
    output.add_argument("--compression", metavar="CODEC", help="zarr only: zstd or blosc (default: none)")
    output.add_argument(
        "--overwrite", action="store_true", help="replace a checkpoint at DST, once the new one is whole"
    )
    output.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    output.add_argument(
        "--private",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether a new Hub repo is private (default: yes)",
    )
    output.add_argument(
        "--create-pr", action="store_true", help="open a pull request instead of committing to the branch"
    )
    output.add_argument("--commit-message", metavar="TEXT", help="the message of the Hub commit")


def _add_resource_options(parser: argparse.ArgumentParser) -> None:
    resources = parser.add_argument_group("resources")
    _add_running_options(resources)
    resources.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, or cuda:0,1")
    resources.add_argument("--max-device-memory", metavar="SIZE", help="cap on each GPU's memory")
    resources.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")


def _add_running_options(group: Any) -> None:
    group.add_argument(
        "--max-memory", metavar="SIZE", help="cap on the whole process's memory (default: fits the machine)"
    )
    group.add_argument(
        "--threads", type=int, metavar="N", help="the most threads that compute (default: one for each core)"
    )
    group.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: on a terminal)",
    )

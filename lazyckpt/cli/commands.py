"""The commands, and the parser that is built from them. A new one is a subclass of `Command`, listed in `COMMANDS`.

They reach the library as `lazyckpt.Name` when they run, since that is what loads NumPy.
"""

import argparse
from abc import ABC, abstractmethod
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from typing import Any, get_args

import lazyckpt
from lazyckpt import RunOptions, __version__
from lazyckpt.cli.chain import add_step_flags
from lazyckpt.cli.printing import print_result, saying_what_happens
from lazyckpt.cli.steps import AMOUNT_OF_DATA, DATA_HELP, GROUPS, RELEASE_GROUPS, VARIANTS

DONE = 0
FAILED = 1
REFUSED = 2
INTERRUPTED = 130
# Every command has its own --token, and `main` decides whether the process is the command's.
_WITHOUT_FLAG = ("token", "whole_process")


class Command(ABC):
    """One command: its help, its arguments and what it does."""

    name: str
    summary: str
    usage: str
    epilog: str | None = None
    resumes = False
    """Whether running it again continues an interrupted run."""

    def add_arguments(self, parser: ArgumentParser) -> None:  # noqa: B027
        """Adds the command's own arguments, beyond the source and `--json`, which every command has."""

    @abstractmethod
    def run(self, arguments: Namespace) -> int:
        """Runs the command and prints its result. Returns the exit status."""


class Convert(Command):
    """`lazyckpt convert`: runs a chain of steps, and saves the result."""

    name = "convert"
    summary = "transform a checkpoint and write the result"
    usage = "SRC DST [steps] [options]"
    epilog = """\
examples:
  lazyckpt convert HuggingFaceTB/SmolLM2-135M-Instruct out --quantize fp8
  lazyckpt convert model-fp8 model-bf16 --dequantize --dtype bfloat16 --max-memory 256MiB
  lazyckpt convert org/base hf://me/tuned --dequantize --lora me/adapter --quantize nvfp4 --exclude 'layers.0'

Steps run in the order written, and an option belongs to the step before it.
A PATTERN is a glob, or re: and a regular expression. It names a tensor or a module, whole or by its
trailing dotted parts (q_proj). A SIZE is written like 5GB or 256MiB. --max-memory bounds the whole
process.

exit status: 0 done, 1 failed, 2 refused, 130 interrupted. Run the same command again to resume it."""
    resumes = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "destination",
            metavar="DST",
            help="a folder, a .safetensors, .gguf, .nemo or .zarr path or URL, or hf://org/name[@branch]",
        )
        parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
        add_step_flags(parser, GROUPS)
        _add_option_flags(parser, lazyckpt.SaveOptions)

    def run(self, arguments: Namespace) -> int:
        options = given_options(arguments, lazyckpt.SaveOptions)
        with nullcontext() if arguments.dry_run else saying_what_happens():
            checkpoint = _open_chain(arguments)
            finish = checkpoint.explain if arguments.dry_run else checkpoint.save
            result = finish(arguments.destination, **options)
        print_result(result, as_json=arguments.json)
        return DONE


class MakeRelease(Command):
    """`lazyckpt release`: makes, measures and describes a family of builds."""

    name = "release"
    summary = "make several builds from one read of a model, measure them, and write their cards"
    usage = "SRC DST [steps] --variants A,B [options]"
    epilog = """\
example:
  lazyckpt release org/model 'hf://me/model-{variant}' --variants q8_0,gguf@4.5bpw,mlx@4bpw,fp8 \\
      --calibration chats.jsonl --data held-out.txt

The steps, such as --lora, apply to all variants. Run it again to resume it, or with another variant to add that."""
    resumes = True

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "destination",
            metavar="DST",
            help="a folder, URL or hf://org/name; {variant} in it stands for GGUF or a variant's name",
        )
        parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
        parser.add_argument("--data", metavar="DATA", help=f"measure each build on this: {DATA_HELP}")
        for amount in AMOUNT_OF_DATA:
            meaning = f"for --data, as {amount.flag} is for --calibration: {amount.summary}"
            parser.add_argument(f"--data-{amount.flag.lstrip('-')}", metavar="N", type=int, help=meaning)
        add_step_flags(parser, RELEASE_GROUPS)
        _add_option_flags(parser, lazyckpt.SaveOptions, for_release=True)

    def run(self, arguments: Namespace) -> int:
        steps = [call.step for call in arguments.calls]
        if steps.count(VARIANTS) != 1 or steps[-1] is not VARIANTS:
            raise lazyckpt.RefusedError("Give --variants once, after any steps, as in --variants q4_k_m,fp8.")
        options = given_options(arguments, lazyckpt.SaveOptions) | arguments.calls[-1].keywords
        options |= {"data_samples": arguments.data_samples, "data_length": arguments.data_length}
        variants = ",".join(arguments.calls[-1].values)
        with nullcontext() if arguments.dry_run else saying_what_happens():
            checkpoint = _open_chain(arguments)
            destination, data = arguments.destination, arguments.data
            result = checkpoint.release(destination, variants, data=data, dry_run=arguments.dry_run, **options)
        print_result(result, as_json=arguments.json)
        return DONE


class Inspect(Command):
    """`lazyckpt inspect`: describes a checkpoint."""

    name = "inspect"
    summary = "describe a checkpoint from its headers"
    usage = "SRC [options]"

    def run(self, arguments: Namespace) -> int:
        print_result(_open_source(arguments).describe(), as_json=arguments.json)
        return DONE


class CheckLoading(Command):
    """`lazyckpt check`: tells what each loader will do with a checkpoint."""

    name = "check"
    summary = "tell from headers whether weights and config agree, and what each loader will do"
    usage = "SRC [options]"
    epilog = "exit status: 0 it is sound, 1 weights and config disagree or every loader goes wrong, 2 refused."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--target", metavar="LOADER", help="judge only by vllm, transformers, llama.cpp or mlx-lm")

    def run(self, arguments: Namespace) -> int:
        result = _open_source(arguments).check(target=arguments.target)
        print_result(result, as_json=arguments.json)
        return DONE if result.ok else FAILED


class Verify(Command):
    """`lazyckpt verify`: compares two checkpoints, or one with its checksums."""

    name = "verify"
    summary = "compare two checkpoints, decoded, or check one against its recorded checksums"
    usage = "SRC [REFERENCE] [options]"
    epilog = "exit status: 0 they agree, 1 they differ, 2 refused."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "reference",
            metavar="REFERENCE",
            nargs="?",
            help="the checkpoint to compare SRC with",
        )
        parser.add_argument(
            "--min-cosine",
            type=float,
            metavar="X",
            help="fail a tensor below this (default: 0.98, and less for one that is coarsely rounded)",
        )
        parser.add_argument(
            "--max-error",
            type=float,
            metavar="X",
            help="also fail a tensor whose relative error is larger; 0 asks for equal values",
        )
        _add_option_flags(parser, lazyckpt.RunOptions)

    def run(self, arguments: Namespace) -> int:
        options = given_options(arguments, lazyckpt.RunOptions)
        result: lazyckpt.Audit | lazyckpt.Comparison
        given = {"min_cosine": arguments.min_cosine, "max_error": arguments.max_error}
        bounds = {name: value for name, value in given.items() if value is not None}
        if arguments.reference is None:
            if arguments.max_error is not None:
                raise lazyckpt.RefusedError("--max-error needs a REFERENCE to compare with.")
            if arguments.like is not None:
                raise lazyckpt.RefusedError("--like needs a REFERENCE to compare with.")
            result = lazyckpt.verify_checksums(arguments.source, **_source_options(arguments), **options)
        else:
            source = _open_source(arguments)
            result = source.verify(arguments.reference, **bounds, **options)
        print_result(result, as_json=arguments.json)
        return DONE if result.ok else FAILED


class Calibrate(Command):
    """`lazyckpt calibrate`: saves the statistics of each matrix's inputs."""

    name = "calibrate"
    summary = "run the model on some text, and save what quantize needs to choose better scales"
    usage = "SRC OUT --data DATA [options]"
    epilog = """\
example:
  lazyckpt calibrate org/model importance.safetensors --data chats.jsonl
  lazyckpt convert org/model out --quantize int4 --calibration importance.safetensors"""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("destination", metavar="OUT", help="a .safetensors file, or a .gguf one for an imatrix")
        parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
        parser.add_argument("--overwrite", action="store_true", help="replace OUT, once the new one is whole")
        _add_data_flags(parser)

    def run(self, arguments: Namespace) -> int:
        options = given_options(arguments, lazyckpt.SaveOptions)
        with saying_what_happens():
            source = _open_source(arguments)
            calibration = source.calibrate(arguments.data, samples=arguments.samples, length=arguments.length)
            action = calibration.explain if arguments.dry_run else calibration.save
            result = action(arguments.destination, **options)
        print_result(result, as_json=arguments.json)
        return DONE


class Evaluate(Command):
    """`lazyckpt evaluate`: measures models' KL divergence from a reference."""

    name = "evaluate"
    summary = "measure how far models' predictions are from a reference's, one layer at a time"
    usage = "SRC [SRC ...] REFERENCE --data DATA [options]"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "others",
            metavar="REFERENCE",
            nargs="+",
            help="any further SRC, and last the checkpoint that they were made from, which runs once",
        )
        _add_data_flags(parser)

    def run(self, arguments: Namespace) -> int:
        options = given_options(arguments, lazyckpt.RunOptions)
        options |= {name: getattr(arguments, name) for name in ("samples", "length", "device", "max_device_memory")}
        sources: list[str] = [arguments.source, *arguments.others[:-1]]
        reference = arguments.others[-1]
        result: lazyckpt.Evaluation | lazyckpt.Evaluations[str]
        with saying_what_happens():
            if len(sources) == 1:
                result = _open_source(arguments).evaluate(reference, arguments.data, **options)
            else:
                # A plain location is left for the library to open in its turn, which takes less memory.
                has_flags = arguments.like or arguments.revision or arguments.subfolder
                candidates = {
                    each: _open(each, arguments) if has_flags or _is_recipe(each) else each for each in sources
                }
                result = lazyckpt.evaluate_all(candidates, reference, arguments.data, token=arguments.token, **options)
        print_result(result, as_json=arguments.json)
        return DONE


class ShowDiff(Command):
    """`lazyckpt diff`: shows what differs between two checkpoints."""

    name = "diff"
    summary = "show what differs between two checkpoints, by layer and module, and in settings and tokens"
    usage = "SRC OTHER [--plot FILE] [options]"
    epilog = "The result calls SRC A, and OTHER B.\n\nexit status: 0 they were compared, whatever differs, 2 refused."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("other", metavar="OTHER", help="the checkpoint that differences are relative to")
        parser.add_argument("--plot", metavar="FILE", help="also save the heat map as a .png, .svg or .pdf file")
        _add_option_flags(parser, lazyckpt.RunOptions)

    def run(self, arguments: Namespace) -> int:
        options = given_options(arguments, lazyckpt.RunOptions)
        result = _open_source(arguments).diff(arguments.other, plot=arguments.plot, **options)
        print_result(result, as_json=arguments.json, in_color=lambda: result.to_text(color=True))
        return DONE


COMMANDS = (Convert(), MakeRelease(), Inspect(), CheckLoading(), Verify(), ShowDiff(), Calibrate(), Evaluate())


def _open_chain(arguments: Namespace) -> "lazyckpt.Checkpoint":
    """Opens the source, and applies the steps that the flags name. `--variants` is left to `release`."""
    checkpoint = _open_source(arguments)
    for call in arguments.calls:
        if call.step is not VARIANTS:
            checkpoint = call.on(checkpoint)  # Under one name, so that each earlier index is freed.
    return checkpoint


def _add_data_flags(parser: ArgumentParser) -> None:
    """Adds the flags of a command that runs the model: the data, how much of it, and the device."""
    parser.add_argument("--data", required=True, metavar="DATA", help=DATA_HELP)
    for option in AMOUNT_OF_DATA:
        parser.add_argument(option.flag, type=option.convert, metavar=option.placeholder, help=option.summary)
    parser.add_argument(
        "--device", default="auto", metavar="DEVICE", help="auto, cpu, mps, cuda or cuda:1 (default: auto)"
    )
    parser.add_argument("--max-device-memory", metavar="SIZE", help="the cap on the GPU's memory")
    _add_option_flags(parser, lazyckpt.RunOptions)


def _source_options(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("revision", "subfolder", "token")}


def _open_source(arguments: Namespace) -> "lazyckpt.Checkpoint":
    if (options := _recipe_options(arguments)) and not _is_recipe(arguments.source):
        raise lazyckpt.RefusedError(f"--recipe-{min(options)} needs a mergekit recipe as SRC, a .yml or .yaml file.")
    return _open(arguments.source, arguments)


def _open(source: str, arguments: Namespace) -> "lazyckpt.Checkpoint":
    if _is_recipe(source):
        if flags := [f"--{name}" for name in ("like", "revision", "subfolder") if getattr(arguments, name)]:
            raise lazyckpt.RefusedError(f"{flags[0]} does not go with a recipe, which names its own models.")
        return lazyckpt.Checkpoint.from_recipe(source, token=arguments.token, **_recipe_options(arguments))
    return lazyckpt.Checkpoint.open(source, like=arguments.like, **_source_options(arguments))


def _recipe_options(arguments: Namespace) -> dict[str, Any]:
    given = {"seed": arguments.recipe_seed, "rounding": arguments.recipe_rounding}
    return {name: value for name, value in given.items() if value is not None}


def _is_recipe(source: str) -> bool:
    return source.lower().endswith((".yml", ".yaml"))


def build_parser() -> argparse.ArgumentParser:
    """Builds the argparse parser of `lazyckpt`. Its result holds the chosen `Command` as `command`."""
    parser = argparse.ArgumentParser(
        prog="lazyckpt",
        description="Convert model checkpoints far larger than this machine.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lazyckpt {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        subparser = subparsers.add_parser(
            command.name,
            prog=f"lazyckpt {command.name}",
            usage=f"%(prog)s {command.usage}",
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=command.epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(command=command)
        _add_shared_arguments(subparser)
        command.add_arguments(subparser)
    return parser


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that every command has: the source, how to open it, and `--json`."""
    parser.add_argument(
        "source",
        metavar="SRC",
        help="a folder, a file, a URL, org/name, hf://org/name@revision/subfolder, or a mergekit recipe.yml",
    )
    parser.add_argument("--revision", help="the branch, tag or commit of SRC on the Hub")
    parser.add_argument("--subfolder", help="open this folder within SRC")
    parser.add_argument("--like", metavar="BASE", help="give a training run this model's config, side files and names")
    parser.add_argument("--recipe-seed", metavar="N", type=int, help="seeds a recipe's dare or della (default: 0)")
    parser.add_argument("--recipe-rounding", metavar="HOW", help="a recipe's: nearest (the default) or stochastic")
    parser.add_argument("--token", help="a Hub token (default: HF_TOKEN, or the stored login)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_option_flags(
    parser: argparse.ArgumentParser, declared: type[RunOptions], *, for_release: bool = False
) -> None:
    """Adds a flag for each field of `SaveOptions` or `RunOptions`. One not given stays unset, so its default holds."""
    group = parser.add_argument_group("options of the run", argument_default=argparse.SUPPRESS)
    for name, annotation in declared.__annotations__.items():
        value_type, option = get_args(annotation)
        if name in _WITHOUT_FLAG or (for_release and not option.for_release):
            continue
        flag = "--" + name.replace("_", "-")
        if option.repeatable:
            group.add_argument(flag, action="append", metavar=option.placeholder, help=f"{option.summary}; repeatable")
        elif option.placeholder:
            convert = int if value_type == int | None else str
            default = f" (default: {option.default})" if option.default else ""
            group.add_argument(flag, type=convert, metavar=option.placeholder, help=option.summary + default)
        elif option.default is False:
            group.add_argument(flag, action="store_true", help=option.summary)
        else:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=option.summary)


def given_options(arguments: argparse.Namespace, declared: type[RunOptions]) -> dict[str, Any]:
    """The options of `SaveOptions` or `RunOptions` that were set on the command line, as keyword arguments."""
    return {name: value for name, value in vars(arguments).items() if name in declared.__annotations__}

"""The options of `save`, `explain` and `verify`: the one place that gives their types and defaults.

The methods' signatures and the command's flags are made from these declarations. The command reads
them before NumPy starts, so this module imports nothing heavy.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, TypeVar, cast, get_args

from lazyckpt.engine.progress import Progress
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Allow


@dataclass(frozen=True)
class Option:
    """The default and help text of one option, from which its Python keyword and command-line flag are made."""

    default: Any
    summary: str
    placeholder: str | None = None
    """The name of the value in the command's help, such as `SIZE`. A switch has none."""
    repeatable: bool = False
    """Whether the flag may be given several times, to make a list."""
    filled_in: bool = True
    """False if giving the default means more than leaving the option out, so that `with_defaults` must not add it."""
    for_release: bool = True
    """False for an option of `save` that `release` refuses, and has no flag for."""


DEFAULT_SHARD_SIZE = "5GB"
DEFAULT_COSINE = 0.98


class RunOptions(TypedDict, total=False):
    """The options shared by operations that read all weights, such as `save` and `verify`."""

    max_memory: Annotated[
        int | str | None,
        Option(None, "the cap on memory (default: half of what is free, up to 2GiB)", "SIZE"),
    ]
    whole_process: Annotated[
        bool,
        Option(default=False, summary="count what the process already holds against max_memory"),
    ]
    threads: Annotated[
        int | None,
        Option(None, "the most threads that compute (default: one for each core)", "N"),
    ]
    progress: Annotated[
        Progress,
        Option(None, "show a progress bar (default: on a terminal)"),
    ]
    allow: Annotated[
        Allow,
        Option(None, "go ahead despite the hazard of this name, which a refusal gives", "NAME", repeatable=True),
    ]


class VerifyOptions(RunOptions, total=False):
    """The options of `verify`."""

    min_cosine: Annotated[
        float,
        Option(DEFAULT_COSINE, "the least cosine that a tensor passes with", "COSINE", filled_in=False),
    ]


class SaveOptions(RunOptions, total=False):
    """The options of `save` and `explain`."""

    device: Annotated[
        str,
        Option("auto", "auto, cpu, mps, cuda, or cuda:0,1", "DEVICE"),
    ]
    max_device_memory: Annotated[
        int | str | None,
        Option(None, "the cap on each GPU's memory", "SIZE"),
    ]
    scheduler: Annotated[
        Any,
        Option(None, "run on this Dask cluster", "ADDRESS", for_release=False),
    ]
    max_shard_size: Annotated[
        int | str,
        Option(DEFAULT_SHARD_SIZE, "the largest weight file; without it, a GGUF is not split", "SIZE", filled_in=False),
    ]
    container: Annotated[
        str | None,
        Option(None, "safetensors, nemo, zarr or gguf (default: by the destination's name)", "NAME", for_release=False),
    ]
    compression: Annotated[
        str | None,
        Option(None, "zarr only: zstd or blosc (default: none)", "CODEC", for_release=False),
    ]
    pre_tokenizer: Annotated[
        str | None,
        Option(None, "GGUF only: llama.cpp's name for how the tokenizer splits text (default: by its rules)", "NAME"),
    ]
    copy: Annotated[
        str | Iterable[str] | None,
        Option(
            None, "also copy the source's files that match (default: only a model's own)", "PATTERN", repeatable=True
        ),
    ]
    overwrite: Annotated[
        bool,
        Option(default=False, summary="replace a checkpoint at the destination, once the new one is whole"),
    ]
    token: Annotated[
        str | bool | None,
        Option(None, "a Hub token (default: the one that opened the checkpoint)", "TOKEN"),
    ]
    private: Annotated[
        bool,
        Option(
            default=True, summary="keep a new Hub repo private, and private inputs out of a public one (default: yes)"
        ),
    ]
    create_pr: Annotated[
        bool,
        Option(default=False, summary="open a pull request instead of committing to the branch", for_release=False),
    ]
    commit_message: Annotated[
        str | None,
        Option(None, "the message of the Hub commit", "TEXT"),
    ]


Options = TypeVar("Options", bound=RunOptions)
Function = TypeVar("Function", bound=Callable[..., Any])


class _UnknownOptionError(RefusedError, TypeError):
    """The refusal of an unknown option. It is also a TypeError, as Python raises for an unknown keyword."""


def with_defaults(declared: type[Options], given: Options, caller: str) -> Options:
    """Fills in the default of each option that was not given. Refuses an unknown option."""
    defaults = {name: option.default for name, _, option in _declarations(declared) if option.filled_in}
    if unknown := given.keys() - declared.__annotations__.keys():
        raise _UnknownOptionError(f"{caller} has no option {some(sorted(unknown))}.")
    return cast(Options, {**defaults, **given})


def not_for_release() -> list[str]:
    """The names of the options of `save` that `release` refuses."""
    return [name for name, _, option in _declarations(SaveOptions) if not option.for_release]


def lists_options(declared: type[RunOptions]) -> Callable[[Function], Function]:
    """Makes `help` and `inspect.signature` show each keyword in place of a last `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        lines = [inspect.getdoc(function) or "", "", "Options:"]
        for name, value_type, option in _declarations(declared):
            keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
            parameters.append(keyword.replace(default=option.default, annotation=value_type))
            lines.append(f"    {name}: {option.summary}")
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def _declarations(declared: type[RunOptions]) -> Iterator[tuple[str, Any, Option]]:
    """Yields the name, type, and default with help text of each option that a TypedDict of options declares."""
    for name, annotation in declared.__annotations__.items():
        value_type, option = get_args(annotation)
        yield name, value_type, option

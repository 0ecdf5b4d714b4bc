"""Makes a flag of each option that `SaveOptions` or `RunOptions` declares."""

import argparse
from typing import Any, get_args

from lazyckpt import RunOptions

# Every command has its own --token, and `main` decides whether the process is the command's.
_WITHOUT_FLAG = ("token", "whole_process")


def add_option_flags(parser: argparse.ArgumentParser, declared: type[RunOptions]) -> None:
    """Adds a flag for each declared option. One that is not given stays unset, so that the library's default holds."""
    group = parser.add_argument_group("options of the run", argument_default=argparse.SUPPRESS)
    for name, annotation in declared.__annotations__.items():
        if name in _WITHOUT_FLAG:
            continue
        flag = "--" + name.replace("_", "-")
        value_type, option = get_args(annotation)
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

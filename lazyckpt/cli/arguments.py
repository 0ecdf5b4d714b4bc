"""Builds the parser from the table of commands."""

import argparse

from lazyckpt import __version__
from lazyckpt.cli.commands import COMMANDS


def build_parser() -> argparse.ArgumentParser:
    """A parser whose result holds the chosen `Command` as `command`."""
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
        help="a folder, a file, a URL, org/name or hf://org/name@revision/subfolder",
    )
    parser.add_argument("--revision", help="the branch, tag or commit of SRC on the Hub")
    parser.add_argument("--subfolder", help="open this folder within SRC")
    parser.add_argument("--like", metavar="BASE", help="give a training run this model's config, side files and names")
    parser.add_argument("--token", help="a Hub token (default: HF_TOKEN, or the stored login)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

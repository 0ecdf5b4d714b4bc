"""The command is a program like any other: it knows only what `lazyckpt` exports."""

import ast
import inspect
import subprocess
import sys

import pytest

import lazyckpt
from benchmarks.measure import ROOT, checkout_environment
from lazyckpt import Checkpoint
from lazyckpt.cli.commands import build_parser, given_options
from lazyckpt.cli.steps import STEPS

FILES = sorted((ROOT / "lazyckpt" / "cli").glob("*.py"))


def names_reached(tree):
    """The dotted name of all that a module imports, or takes from the name `lazyckpt`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                assert level == 0
                yield from (f"{module}.{alias.name}" for alias in aliases)
            case ast.Attribute(value=ast.Name(id="lazyckpt"), attr=name):
                yield f"lazyckpt.{name}"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_the_command_uses_only_exported_names(file):
    tree = ast.parse(file.read_text())
    reached = {name.split(".")[1] for name in names_reached(tree) if name.startswith("lazyckpt.")}
    assert reached <= {"cli", *lazyckpt.__all__}
    attributes = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    assert [name for name in attributes if name.startswith("_") and not name.endswith("__")] == []


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.flag)
def test_a_step_calls_a_public_method_that_takes_its_options(step):
    assert not step.method.startswith("_")
    values = ["value"] if step.placeholder else []
    keywords = {option.keyword: None for option in step.options}
    inspect.signature(getattr(Checkpoint, step.method)).bind("self", *values, **keywords)


def test_flags_become_the_options_of_save_and_leave_the_rest_to_its_defaults():
    flags = "--threads 3 --max-memory 1GB --no-private --overwrite --token secret"
    arguments = build_parser().parse_args(["convert", "in", "out", *flags.split()])
    assert given_options(arguments, lazyckpt.SaveOptions) == {
        "threads": 3,
        "max_memory": "1GB",
        "private": False,
        "overwrite": True,
        "token": "secret",
    }


def test_the_flags_are_parsed_before_numpy_starts():
    program = "import sys, lazyckpt.cli; lazyckpt.cli.build_parser(); print('numpy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], env=checkout_environment(), text=True)
    assert output == "False\n"

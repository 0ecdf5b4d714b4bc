"""Turns flags into a chain of calls. Steps run in the order written, and an option binds to the step before it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lazyckpt import RefusedError
from lazyckpt.cli import values
from lazyckpt.cli.steps import OptionFlag, StepFlag, StepGroup

if TYPE_CHECKING:
    from lazyckpt import Checkpoint


@dataclass
class _Call:
    """One transform from the command line, such as `--quantize fp8`, with the option flags that follow it."""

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


def add_step_flags(parser: argparse.ArgumentParser, groups: Sequence[StepGroup]) -> None:
    parser.set_defaults(calls=(), known_steps=[step for group in groups for step in group.steps])
    listed: set[OptionFlag] = set()
    for group in groups:
        options = dict.fromkeys(option for step in group.steps for option in step.options)
        lines = [f"example: {example}" for example in group.examples]
        if shared := [option.flag for option in options if option in listed]:
            lines.append(f"also takes {', '.join(shared)}, as above")
        section = parser.add_argument_group(f"steps for {group.title}", "\n".join(lines))
        for step in group.steps:
            section.add_argument(step.flag, action=_AddStep, type=step.convert, help=step.summary, **_settings(step))
        for option in options:
            if option not in listed:
                section.add_argument(
                    option.flag, action=_BindOption, type=option.convert, help=_help(option), **_settings(option)
                )
        listed.update(options)


def _help(option: OptionFlag) -> str:
    return f"{option.summary}; repeatable" if option.repeatable else option.summary


def _settings(declaration: StepFlag | OptionFlag) -> dict[str, Any]:
    """The keywords for argparse's `add_argument` that a transform's flag and its option flags have in common."""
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
            owners = " or ".join(step.flag for step in namespace.known_steps if option in step.options)
            parser.error(f"{flag} must come after the step it belongs to: {owners}. {option.if_misplaced}".rstrip())
        call: _Call = namespace.calls[-1]
        if option.repeatable:
            call.keywords.setdefault(option.keyword, []).append(value)
            if option.in_pairs and (key := values.repeated_key(call.keywords[option.keyword])):
                parser.error(f"{flag} is given twice for {key} in one {call.step.flag}")
        elif option.keyword in call.keywords:
            parser.error(f"{flag} is given twice for one {call.step.flag}")
        else:
            call.keywords[option.keyword] = value if option.placeholder else option.switches_to

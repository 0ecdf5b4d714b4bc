"""How transformers gets from the names in a file to the names in its model."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


class Operation(StrEnum):
    """What transformers does to a checkpoint tensor as it loads it: rename, split, join, stack or rearrange."""

    RENAME = "rename"
    OR_RENAME = "or rename"
    """Only in rules: an alternative to the renaming before it. Of a run of alternatives, at most one applies."""
    SPLIT = "split"
    """Its rows are shared out among the targets."""
    JOIN = "join"
    """Its rows and those of other tensors make up the target."""
    STACK = "stack"
    """It is one expert's matrix, and goes into a stack of all the layer's."""
    REARRANGE = "rearrange"
    """Anything else, such as a transpose or a permutation."""


class Loaded(NamedTuple):
    """What transformers makes of a stored tensor on loading: the parameters that it goes into, and how."""

    names: tuple[str, ...]
    """Several only if the tensor is split."""
    operation: Operation
    takes_weight_alone: bool = False
    """Whether the operation is defined for `.weight`, and not for each tensor of the module."""
    rule: "Rule | None" = None
    """The rule that does more than rename it."""


@dataclass(frozen=True)
class Rule:
    """One entry of transformers' `conversion_mapping`."""

    operation: Operation
    scope: str
    """The part of the model that the rule is for, as a prefix of names. `pattern` is searched for in the rest."""
    pattern: str
    targets: tuple[str, ...]
    r"""What takes the place of the match. `\1` stands for its first group."""

    @property
    def only_renames(self) -> bool:
        return self.operation in (Operation.RENAME, Operation.OR_RENAME)

    @property
    def takes_weight_alone(self) -> bool:
        return self.pattern.endswith(r".weight\b")

    def applied(self, name: str, base: str) -> tuple[str, ...] | None:
        """Applies a transformers conversion rule to a tensor name, or None. `base` is a prefix such as `model.`."""
        start = next((start for start in self._starts(base) if name.startswith(start)), None)
        if start is None:
            return None
        rest = name.removeprefix(start)
        found = re.search(self.pattern, rest)
        if found is None:
            return None
        group = (found[1] or "") if found.re.groups else ""
        return tuple(start + rest.replace(found[0], target.replace(r"\1", group), 1) for target in self.targets)

    def _starts(self, base: str) -> tuple[str, ...]:
        if self.scope == WHOLE_MODEL:
            return ("",)
        return base + self.scope, self.scope


WHOLE_MODEL = "*"
"""The scope of a rule that sees names whole. An empty scope is that of the base model."""


def converted(name: str, rules: Sequence[Rule], base: str) -> Loaded:
    """Predicts which parameters transformers loads a stored tensor into, by applying its conversion rules.

    Every renaming applies in turn, and then the first matching rule that splits, joins, stacks or rearranges.
    """
    renamed = None
    for rule in rules:
        is_due = rule.operation is Operation.RENAME or (rule.operation is Operation.OR_RENAME and not renamed)
        if is_due and (renamed := rule.applied(name, base)):
            name = renamed[0]
    for rule in rules:
        if not rule.only_renames and (names := rule.applied(name, base)):
            return Loaded(names, rule.operation, rule.takes_weight_alone, rule)
    return Loaded((name,), Operation.RENAME)


def parse_rules(rows: Iterable[Sequence[str]]) -> list[Rule]:
    """Parses transformers' weight conversion rules from JSON rows of operation, scope, pattern and targets."""
    return [Rule(Operation(operation), scope, pattern, tuple(targets)) for operation, scope, pattern, *targets in rows]

"""The `config_groups` of a config: which settings apply to which modules."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lazyckpt.architectures.names import ending_of
from lazyckpt.errors import RefusedError
from lazyckpt.formats.conventions.skip_lists import PATTERN_MARK, all_endings, matches, names_in
from lazyckpt.model import Config

METHOD = "compressed-tensors"

_NUMBER = re.compile(r"\b\d+\b")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?![^.])")
_ANY_NUMBER = "\0"


class Groups:
    """The `config_groups` of a quantization config, which compressed-tensors and ModelOpt have."""

    def __init__(self, entry: Config) -> None:
        self._entry = entry
        listed = entry.get("config_groups")
        listed = listed if isinstance(listed, dict) else {}
        self.by_name: dict[str, dict[str, Any]] = {
            name: group for name, group in listed.items() if isinstance(group, dict)
        }
        self._with_weights = [name for name, group in self.by_name.items() if isinstance(group.get("weights"), dict)]

    def covering(self, module: str) -> str | None:
        """The name of the config group that applies to a module: by exact name, else by pattern, else by class."""
        if len(self._with_weights) == 1:
            return self._with_weights[0]
        if module in self._by_target:
            return self._by_target[module]
        target = next((pattern for pattern in self._patterns if matches(module, pattern)), "Linear")
        return self._by_target.get(target)

    def weight_settings(self, module: str) -> Config:
        """The weight quantization settings (`weights`) of a module's config group. Empty if it has none."""
        if self._entry.get("quant_method") == METHOD and self._entry.get("transform_config"):
            raise RefusedError("The weights were rotated (transform_config), which lazyckpt cannot undo.")
        name = self.covering(module)
        settings: Config = {} if name is None else self.by_name[name]["weights"]
        return settings

    def settings(self, name: str) -> Config:
        """One entry of `config_groups`, without its `targets`, and with its `format` filled in."""
        group = self.by_name[name]
        format = str(group.get("format") or self._entry.get("format"))
        return {key: value for key, value in group.items() if key != "targets"} | {"format": format}

    @cached_property
    def _by_target(self) -> dict[str, str]:
        return {target: name for name in self._with_weights for target in names_in(self.by_name[name], "targets")}

    @cached_property
    def _patterns(self) -> list[str]:
        return sorted(target for target in self._by_target if target.startswith(PATTERN_MARK))


def targets_for(groups: Sequence[Sequence[str]]) -> list[list[str]]:
    """Builds the `targets` of each compressed-tensors config group: patterns that match only its own modules.

    A pattern has wildcards for layer and expert numbers if that stays unambiguous, else only for experts, else none.
    """
    if len(groups) == 1:
        return [["Linear"]]
    owners: dict[str, set[int]] = {}
    for number, modules in enumerate(groups):
        for module in modules:
            for ending in all_endings(module):
                for spelling in _spellings(ending):
                    owners.setdefault(spelling, set()).add(number)

    def target(module: str) -> str:
        for spelling in _spellings(module):
            if len(owners[spelling]) == 1:
                return rf"{PATTERN_MARK}(.*\.)?{re.escape(spelling)}$".replace(_ANY_NUMBER, r"\d+")
        return module

    return [list(dict.fromkeys(map(target, modules))) for modules in groups]


def _spellings(module: str) -> list[str]:
    """Three forms of a module's name: all numbers as wildcards, only the expert's number, and none."""
    ending = ending_of(module)
    return [_NUMBER.sub(_ANY_NUMBER, ending), _EXPERT_NUMBER.sub(_ANY_NUMBER, ending), ending]

"""Reads typed values from a parsed YAML recipe, and names the key when one is wrong."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.steps.merge.options import LARGEST_NUMBER

_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1", "1.0"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0", "0.0"), False)


@dataclass(frozen=True)
class RecipeEntry:
    """A value in a recipe, with its place, such as `models[0].parameters`. A number or a switch may be in quotes."""

    value: Any
    place: str = ""

    @property
    def is_given(self) -> bool:
        return self.value is not None

    def refusal(self, problem: str) -> RefusedError:
        return RefusedError(f"{self.place:.200}: {problem}")

    def unexpected(self, expected: str) -> RefusedError:
        return self.refusal(f"expected {expected}, found {repr(self.value)[:100] if self.is_given else 'nothing'}.")

    def __getitem__(self, key: str) -> "RecipeEntry":
        return RecipeEntry(self.value.get(key), f"{self.place}.{key}" if self.place else key)

    def mapping(self, keys: Collection[str] | None = None) -> dict[str, "RecipeEntry"]:
        """The entries of a mapping. Refuses any key but `keys`, unless its value is null."""
        if not isinstance(self.value, dict):
            raise self.unexpected("keys with their values")
        for key, value in self.value.items():
            if keys is not None and key not in keys and value is not None:
                raise self[key].refusal(f"lazyckpt does not follow this key. Here it reads {', '.join(keys)}.")
        return {key: self[key] for key in self.value}

    def items(self) -> list["RecipeEntry"]:
        """The entries of a list that is not empty."""
        if not isinstance(self.value, list) or not self.value:
            raise self.unexpected("a list")
        return [RecipeEntry(item, f"{self.place}[{number}]") for number, item in enumerate(self.value)]

    def text(self) -> str:
        if not isinstance(self.value, str) or not self.value:
            raise self.unexpected("text")
        if any("\ud800" <= character <= "\udfff" or character == "\0" for character in self.value):
            raise self.unexpected("valid Unicode without a null character")
        return self.value

    def number(self) -> float:
        value = self.value
        if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
            value = float(value)
        if type(value) not in (int, float) or not abs(value) < LARGEST_NUMBER:
            raise self.unexpected("a finite number")
        return float(value)

    def whole_number(self, most: int) -> int:
        number = self.number()
        if not number.is_integer() or not 0 <= number <= most:
            raise self.unexpected(f"a whole number from 0 to {most}")
        return int(number)

    def switch(self) -> bool:
        spelling = str(self.value).strip().lower()
        if spelling not in _SWITCHES:
            raise self.unexpected("true or false")
        return _SWITCHES[spelling]

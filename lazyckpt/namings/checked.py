"""Settings whose values are checked as they are read."""

from collections.abc import Mapping
from typing import Any

from lazyckpt.errors import RefusedError

_LARGEST_COUNT = 2**31 - 1
_LARGEST_FLOAT = 1e38


class Settings(dict[str, Any]):
    """A dict of a config's settings or a file's metadata, whose getters refuse a value of the wrong type or range."""

    label = "the config"

    def count(self, name: str, least: int = 1, most: int = _LARGEST_COUNT) -> int:
        value = self.get(name)
        if type(value) is not int or not least <= value <= most:
            raise self.unexpected(name, f"a whole number from {least} to {most}")
        return value

    def number(self, name: str) -> float:
        value: Any = self.get(name)
        if type(value) not in (int, float) or not 1 / _LARGEST_FLOAT < value < _LARGEST_FLOAT:
            raise self.unexpected(name, "a positive number")
        return float(value)

    def checked(self, name: str, kind: type) -> Any:
        """The value of a setting of the type `kind`: `int`, `float` or `bool`."""
        if kind is int:
            return self.count(name, least=0)
        if kind is float:
            return self.number(name)
        if type(self.get(name)) is not bool:
            raise self.unexpected(name, "true or false")
        return self[name]

    def unexpected(self, name: str, expected: str) -> RefusedError:
        """The error to raise for a setting that is missing, or not what was `expected`."""
        found = f"{self[name]!r:.60}" if name in self else "nothing"
        return RefusedError(f"{name} in {self.label}: expected {expected}, found {found}.")

    @classmethod
    def of(cls, values: Mapping[str, Any], label: str) -> "Settings":
        settings = cls(values)
        settings.label = label
        return settings

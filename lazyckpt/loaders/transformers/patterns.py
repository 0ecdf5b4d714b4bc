"""How transformers matches a module against a list of those to leave dense."""

import contextlib
import re
from collections.abc import Iterable

_ONLY_A_NAME = re.compile(r"[\w.]*")


def is_listed(module: str, entries: Iterable[str]) -> bool:
    """Whether transformers' skip list covers a module: an entry is a suffix, or a pattern for its leading parts."""
    return any(module.endswith(entry) or _leads(entry, module) for entry in entries)


def _leads(entry: str, module: str) -> bool:
    if _ONLY_A_NAME.fullmatch(entry):  # Lists are long, and compiling each name would be slow.
        return module.startswith(entry if entry.endswith(".") else f"{entry}.")
    with contextlib.suppress(re.error):
        return re.match(rf"(?:{entry})(?:(?<=\.)|(?=\.|$))", module) is not None
    return False

"""Byte counts as people write and read them."""

import re
from fractions import Fraction

from lazyckpt.errors import RefusedError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: int | float | str, what: str) -> int:
    """Parses a size into bytes: `5GB` counts in thousands, `5GiB` in 1024s, and a bare number is bytes."""
    size = 0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.replace("_", ""))):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e30:
        size = int(value)
    if size <= 0:
        raise RefusedError(f"{what}: expected a positive size such as 5GB, 256MiB or 1000000, found {value!r}.")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_memory(size: int) -> str:
    """Formats bytes as whole MiB, rounded up, in a form that `parse_size` reads back."""
    return f"{-(-size // MIB)}MiB"

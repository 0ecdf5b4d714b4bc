"""How each system spells paths: their length, their case, and the names that Windows does not allow.

See https://learn.microsoft.com/windows/win32/fileio/naming-a-file.
"""

import os
import re
from pathlib import Path

from lazyckpt.storage.system import host

_EXTENDED = "\\\\?\\"
# Windows stops at 248 characters for a folder, and a staging folder beside an output adds to that.
_LONGEST_PLAIN = 200
# Not compiled here, since only Windows needs them.
_DEVICE = r"(?i)(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[1-9¹²³]) *(\..*)?"
_FORBIDDEN = r'[<>:"|?*\\\x00-\x1f]'


def extended_path(path: Path) -> Path:
    r"""A path beneath which Windows' limit of 260 characters does not apply: `\\?\C:\...`. Elsewhere, the same path."""
    if not host.WINDOWS:
        return path
    absolute = os.path.abspath(path)
    if absolute.startswith((_EXTENDED, "\\\\.\\")):
        return Path(absolute)
    return Path(f"{_EXTENDED}UNC{absolute[1:]}" if absolute.startswith("\\\\") else _EXTENDED + absolute)


def usable_path(path: Path) -> Path:
    """The path as it is, which reads better in messages, or its `extended_path` if it is too long without."""
    return extended_path(path) if host.WINDOWS and len(os.path.abspath(path)) > _LONGEST_PLAIN else path


def real_path(path: Path) -> Path:
    """An absolute path without links, in one spelling whatever its length, so that two can be compared."""
    return Path(os.path.realpath(extended_path(path)))


def folded(name: str) -> str:
    """Case-folds and Unicode-normalizes a file name, as a Mac's disk does before it compares two."""
    if name.isascii():
        return name.lower()
    import unicodedata

    return unicodedata.normalize("NFD", name).casefold()


def comparable_parts(path: Path) -> tuple[str, ...]:
    """The parts of a path's `real_path`, in one case on the systems whose disks usually ignore it."""
    parts = real_path(path).parts
    return tuple(map(folded, parts)) if host.WINDOWS or host.MACOS else parts


def name_fault(relative_path: str) -> str | None:
    """Why this system cannot have a file of this path, whose parts are joined by `/`. None if it can."""
    for name in relative_path.split("/") if host.WINDOWS else ():
        if found := re.search(_FORBIDDEN, name):
            return f"Windows allows no {found[0]!r} in a name"
        if re.fullmatch(_DEVICE, name):
            return f"Windows takes {name} for a device"
        if name.endswith((".", " ")) and name not in (".", ".."):
            return "Windows drops a dot or a space at the end of a name"
    return None


def path_of_file_url(url: str) -> str:
    """The path in a `file://` URL, which on Windows begins with its drive."""
    path = url.removeprefix("file://")
    return path[1:] if host.WINDOWS and re.match(r"/[A-Za-z]:", path) else path

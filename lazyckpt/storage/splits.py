"""How a GGUF's files are named: `m.gguf` splits into `m-00001-of-00003.gguf` and so on, beside `mmproj-m.gguf`."""

import re

ENDING = ".gguf"
_PROJECTOR = "mmproj"
_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def names(name: str, count: int) -> list[str]:
    if count == 1:
        return [name]
    return [f"{name.removesuffix(ENDING)}-{number:05d}-of-{count:05d}{ENDING}" for number in range(1, count + 1)]


def whole_name(name: str) -> str:
    """The name of a GGUF without its split number, as `m.gguf` for `m-00001-of-00003.gguf`."""
    split = _SPLIT.fullmatch(name)
    return split["stem"] + ENDING if split else name


def projector_name(name: str) -> str:
    """The name of the file that holds the vision tower of a GGUF, given the name of the GGUF or of a split."""
    return f"{_PROJECTOR}-{whole_name(name)}"


def is_projector(name: str) -> bool:
    """Whether a file's name marks it as a vision tower's GGUF, wherever its publisher put the word `mmproj`."""
    return name.endswith(ENDING) and _PROJECTOR in name.lower()


def count_in(name: str) -> int | None:
    split = _SPLIT.fullmatch(name)
    return int(split["count"]) if split else None

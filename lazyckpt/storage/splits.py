"""How a GGUF's files are named: `m.gguf` splits into `m-00001-of-00003.gguf` and so on, beside `mmproj-m.gguf`."""

import re
from collections.abc import Callable, Collection, Iterable

from lazyckpt.errors import RefusedError, some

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


def refuse_wrong_pair(output: Collection[str], list_folder: Callable[[], Iterable[str]], label: str) -> None:
    """Refuses to write the GGUF files `output` where an older `mmproj` or model file would pair with them by name.

    That file is never deleted, since it may be the only copy of a vision tower.
    """
    model = whole_name(next(iter(output), ""))
    if not model.endswith(ENDING):
        return
    others = sorted(set(list_folder()).difference(output))
    if projector_name(model) in output:
        strays = [name for name in others if whole_name(name) == model]
    else:
        strays = [name for name in others if name == projector_name(model)]
    if strays:
        raise RefusedError(
            f"{some(strays)} lies beside {label}, and this job would not replace it. A model and a vision tower from "
            "different jobs would then pass for a pair. Move or delete it, or give the output another name."
        )

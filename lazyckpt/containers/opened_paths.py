"""Tells whether a loader would have opened a local path that was taken out of a config."""

import re
from collections.abc import Collection, Iterable

from lazyckpt.storage.source import ByteSource

_OTHER_MODEL = re.compile(
    r"(.*[._])?(vision_tower|backbone|(vision|audio|text|speech)_(encoder|tower|model_id)|audio_tokenizer_name_or_path)"
)
# The loader gives these new values, whatever the config says.
_SET_ON_LOADING = ("_name_or_path", "name_or_path", "cache_dir")


def opened_settings(keys: Collection[str], code: Iterable[ByteSource] = ()) -> list[str]:
    """Picks the config `keys` whose values are opened as paths on loading: `vision_tower`, or any that `code` reads."""
    keys = [key for key in keys if key.rpartition(".")[2] not in _SET_ON_LOADING]
    text = "\n".join(file.read(0, file.size).decode(errors="replace") for file in code) if keys else ""
    return [key for key in keys if _OTHER_MODEL.fullmatch(key) or reads_setting(text, key.rpartition(".")[2])]


def reads_setting(code: str, name: str) -> bool:
    """Whether Python source `code` seems to read the config field `name`, as `config.name` or in quotes."""
    name = re.escape(name)
    return re.search(rf"""(config|cfg)\.{name}\b|["']{name}["']""", code) is not None

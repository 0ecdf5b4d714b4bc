"""A model's text interface: its tokenizer, chat template and stop tokens, whichever files hold them."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from lazyckpt.architectures.configs import Config, language_setting
from lazyckpt.errors import RefusedError
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

TOKENIZER_JSON = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATES = (TEMPLATE, PROCESSOR_TEMPLATE)
NAMED_TEMPLATES = "additional_chat_templates/"
VOCABULARIES = (
    *(TOKENIZER_JSON, "vocab.json", "vocab.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model", "tiktoken.model"),
)
USUAL_FILES = (
    *VOCABULARIES,
    *TEMPLATES,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS_MAP,
    ADDED_TOKENS,
    GENERATION_CONFIG,
    "merges.txt",
)
_OTHER_FILES = re.compile(rf"{NAMED_TEMPLATES}[^/]+\.jinja|tokenizer\.model\.v\w+|tokenization_\w+\.py|[^/]+\.tiktoken")
STOP_KEY = "eos_token_id"

_ADDED_TOKENS_KEY = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_MOST_READ = 4 * MIB  # Of a tokenizer.json, whose added tokens come first, or of a template.


def is_text_file(path: str) -> bool:
    """Whether a file belongs to the tokenizer, the chat template or the generation config."""
    return path in USUAL_FILES or _OTHER_FILES.fullmatch(path) is not None


def pooling_path(paths: Iterable[str]) -> str | None:
    """Finds a sentence-transformers model's pooling config, such as `1_Pooling/config.json`, among file paths."""
    return next((path for path in paths if path.endswith("_Pooling/config.json")), None)


def as_ids(value: object) -> list[int]:
    """The token ids of a setting that holds one, a list of them, or null."""
    return [number for number in (value if isinstance(value, list) else [value]) if type(number) is int]


class TextInterface:
    """Reads a checkpoint's tokenizer files, chat template and stop tokens, each file only when it is needed."""

    def __init__(self, files: Mapping[str, ByteSource], config: Config | None = None) -> None:
        self.files = {path: file for path, file in files.items() if is_text_file(path)}
        self.config = config
        self._all_files = files

    def _object(self, name: str) -> dict[str, Any]:
        return read_object(self._all_files[name]) if name in self._all_files else {}

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self._object(TOKENIZER_CONFIG)

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._object(GENERATION_CONFIG)

    def special(self, role: str) -> str | None:
        """The text of a special token, by its role, such as `eos_token`."""
        token = self.tokenizer_config.get(role) or self._object(SPECIAL_TOKENS_MAP).get(role)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    @property
    def extra_specials(self) -> list[str]:
        """The texts of the special tokens that have no usual role, such as `additional_special_tokens`."""
        settings = self._object(SPECIAL_TOKENS_MAP) | self.tokenizer_config
        listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        tokens = listed.values() if isinstance(listed, dict) else listed
        return [token["content"] if isinstance(token, dict) else token for token in tokens]

    def configured_ids(self, role: str) -> list[int]:
        """The ids that the model's config gives a special token, by its role, such as `eos_token`."""
        return as_ids(language_setting(self.config, f"{role}_id"))

    @property
    def has_template_file(self) -> bool:
        return any(name in self.files for name in TEMPLATES)

    @cached_property
    def template(self) -> object:
        """The raw chat template, for comparing models: from `chat_template.jinja`, or else from the JSON configs."""
        return _start_of(self.files[TEMPLATE]) if TEMPLATE in self.files else self._stated_template

    @property
    def _stated_template(self) -> Any:
        stated = self.tokenizer_config.get("chat_template") or self._object(PROCESSOR_TEMPLATE).get("chat_template")
        return stated or self._object("processor_config.json").get("chat_template")

    def included_template(self, path: str) -> str | None:
        """The text of a `.jinja` file that a chat template includes, or None if the checkpoint lacks it."""
        file = self._all_files.get(path.removeprefix("./"))
        return _read_template(file) if file is not None and path.endswith(".jinja") else None

    @property
    def templates(self) -> dict[str, Any]:
        """Every chat template by name, as transformers reads them. The usual one is called `default`."""
        names = {path: path.removeprefix(NAMED_TEMPLATES) for path in self.files if path.startswith(NAMED_TEMPLATES)}
        if TEMPLATE in self.files:
            names[TEMPLATE] = "default"
        if names:
            return {name.removesuffix(".jinja"): _read_template(self.files[path]) for path, name in names.items()}
        stated = self._stated_template or []
        if isinstance(stated, dict):
            return dict(stated)
        return {"default": stated} if isinstance(stated, str) else {one["name"]: one["template"] for one in stated}

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end generation in transformers: the generation config's, which wins, or else the config's."""
        return as_ids(self.generation_config.get(STOP_KEY)) or self.configured_ids("eos_token")

    @property
    def all_stop_ids(self) -> list[int]:
        """The end-of-sequence token ids of `generation_config.json` and `config.json` together."""
        return list(dict.fromkeys([*self.stop_ids, *self.configured_ids("eos_token")]))

    @property
    def added_tokens(self) -> dict[int, Mapping[str, Any]]:
        """The tokens of `added_tokens.json` and of `added_tokens_decoder`, by id. Raises on a malformed entry."""
        listed = {number: {"content": text} for text, number in self._object(ADDED_TOKENS).items()}
        decoder = self.tokenizer_config.get("added_tokens_decoder") or {}
        return listed | {int(number): token for number, token in decoder.items()}

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each added token. Special tokens are among them."""
        ids = self._object(ADDED_TOKENS)
        decoder = self.tokenizer_config.get("added_tokens_decoder")
        for number, token in decoder.items() if isinstance(decoder, dict) else ():
            if isinstance(token, dict) and re.fullmatch(r"[0-9]{1,9}", number):
                ids[str(token.get("content"))] = int(number)
        for token in self.listed_tokens():
            if isinstance(token, dict):
                ids[str(token.get("content"))] = token.get("id")
        return {text: number for text, number in ids.items() if type(number) is int}

    def listed_tokens(self) -> list[Any]:
        """The added tokens of tokenizer.json. Only its start is read, as all of it may not fit the memory cap."""
        text = _start_of(self.files[TOKENIZER_JSON]) if TOKENIZER_JSON in self.files else ""
        found = _ADDED_TOKENS_KEY.search(text)
        try:
            return json.JSONDecoder().raw_decode(text, found.end())[0] if found else []
        except (ValueError, RecursionError):  # An id that is needed and not found is a hazard.
            return []


def _start_of(file: ByteSource) -> str:
    return file.read(0, min(file.size, _MOST_READ)).decode("utf-8-sig", errors="replace")


def _read_template(file: ByteSource) -> str:
    if file.size > _MOST_READ:
        raise RefusedError(f"{file.label} is longer than a chat template may be, which is 4 MiB.")
    try:
        text = file.read(0, file.size).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RefusedError(f"{file.label} is not UTF-8. Save it again in that encoding.") from None
    return re.sub(r"\r\n?", "\n", text)  # As Python reads it for transformers.


def shared_length(first: str, second: str) -> int:
    """How many characters two texts begin with alike."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  # These are no paths.


def same_content(first: ByteSource | None, second: ByteSource) -> bool:
    if first is None or first.size != second.size:
        return False
    spans = ((start, min(MIB, first.size - start)) for start in range(0, first.size, MIB))
    return all(first.read(*span) == second.read(*span) for span in spans)

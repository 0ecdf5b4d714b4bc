"""A checkpoint's own tokenizer and chat template, as transformers runs them."""

import json
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lazyckpt.errors import RefusedError
from lazyckpt.inference import private
from lazyckpt.inference.data_forms import Chat, with_decoded_arguments
from lazyckpt.loaders.transformers.meta import offline_and_quiet, vetted
from lazyckpt.model import Model
from lazyckpt.model.configs import with_quantization_config
from lazyckpt.model.text import shared_length

_MARKER = "Is this text shown"
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|tekken\.json|vocab\.\w+|[^/\\:]+\.model")
_TOKENIZER_FILE = re.compile(
    rf"{_VOCABULARY_FILE.pattern}|(tokenizer_config|merges|special_tokens_map|added_tokens|chat_template)\.\w+"
)


class Rendered(NamedTuple):
    """A calibration sample as plain text, after any chat template has been applied."""

    text: str
    is_chat: bool = False
    is_templated: bool = False
    """Whether a chat template made the text, and so has put the start token before it."""
    preamble: int = 0
    """How many leading characters are boilerplate, such as a system prompt and descriptions of tools."""


def has_tokenizer(model: Model) -> bool:
    return any(map(_VOCABULARY_FILE.fullmatch, model.files))


class Tokenizing:
    """Renders and tokenizes samples. It loads the tokenizer only when a text first needs it."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    @cached_property
    def start(self) -> list[int]:
        """The start token, if the tokenizer puts one before a text."""
        first: int = self._tokenizer("a").input_ids[0]
        return [first] if first in self._tokenizer.all_special_ids and self.ids("a")[:1] != [first] else []

    def ids_after_start(self, text: str) -> list[int]:
        """A text's token ids, without the start token that a chat template may have rendered."""
        ids = self.ids(text)
        return ids[1:] if ids[:1] == self.start else ids

    def rendered(self, sample: str | Chat, place: str) -> Rendered:
        if isinstance(sample, str):
            rendered = Rendered(sample)
        elif self._tokenizer.chat_template:
            rendered = self._through_template(sample, place)
        elif sample.needs_template:
            raise RefusedError(f"{place} has messages, but the model has no chat template. Give it as text.")
        else:
            rendered = Rendered("\n\n".join(message["content"] for message in sample.messages), is_chat=True)
        if _HALF_CHARACTER.search(rendered.text):
            raise RefusedError(f"{place} holds half of a character (a lone surrogate). Repair or remove it.")
        return rendered

    def _through_template(self, chat: Chat, place: str) -> Rendered:
        """Renders a chat with the tokenizer's template, trying message contents as strings and as lists of parts.

        A trial with a marker in place of the texts shows whether the template prints them, and where the first one
        begins. Tool call arguments are tried as objects, and last as JSON text.
        """
        marked = [each if each["role"] == "system" else {**each, "content": _MARKER} for each in chat.messages]
        cause = "it leaves their text out"
        for form in (_as_texts, _as_parts, list):
            try:  # transformers renders the template in Jinja's sandbox.
                text, trial = (
                    self._tokenizer.apply_chat_template(form(messages), tools=chat.tools, tokenize=False)
                    for messages in (chat.messages, marked)
                )
            except Exception as error:  # A template may raise anything.
                cause = str(error) if form is _as_texts else cause
                continue
            if _MARKER in trial or marked == chat.messages:
                return Rendered(text, is_chat=True, is_templated=True, preamble=shared_length(text, trial))
        raise RefusedError(f"{place}: the model's chat template refuses these messages ({cause}).")

    @cached_property
    def _tokenizer(self) -> Any:
        model = self._model
        if not has_tokenizer(model):
            raise RefusedError("The checkpoint has no tokenizer to read text with. Give lists of token ids instead.")
        with tempfile.TemporaryDirectory() as folder, offline_and_quiet():
            for name, file in model.files.items():
                if _TOKENIZER_FILE.fullmatch(name):
                    Path(folder, name).write_bytes(file.read(0, file.size))
            config = vetted(with_quantization_config(model.root.config or {}, {}))
            Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
            try:
                return private.transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # Each kind of tokenizer fails in its own way.
                cause = str(error).strip().partition("\n")[0]
                raise RefusedError(f"The checkpoint's tokenizer does not load ({cause}). Give token ids.") from error


def _as_texts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [with_decoded_arguments(message) for message in messages]


def _as_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in _as_texts(messages)]

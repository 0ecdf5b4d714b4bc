"""The forms in which datasets hold a text, a chat or token ids: OpenAI's, ShareGPT, Alpaca, prompt and completion."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from lazyckpt.architectures.sizes import is_whole
from lazyckpt.errors import RefusedError, some

_CHAT_KEYS = ("messages", "conversations", "conversation", "contents")
_QUESTION_KEYS = ("instruction", "prompt", "question")
_CONTEXT_KEYS = ("input", "context")
_ANSWER_KEYS = ("completion", "output", "response", "answer", "chosen")
_SYSTEM_KEYS = ("system", "system_prompt")
KEYS = frozenset(
    (
        "text",
        "input_ids",
        "attention_mask",
        "tools",
        *_CHAT_KEYS,
        *_QUESTION_KEYS,
        *_CONTEXT_KEYS,
        *_ANSWER_KEYS,
        *_SYSTEM_KEYS,
    )
)
"""Every key of a record that is read."""

_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    "observation": "tool",
}
_TOOL_ROLES = ("tool", "ipython", "function")


@dataclass(frozen=True)
class Chat:
    """Messages as chat templates take them: each has a `role`, and its `content` is one text or a tool's result."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    needs_template: bool = True
    """False for a question and its answer, which a model without a template can read as plain text."""


Sample: TypeAlias = str | Chat | list[int]


def sample_of(value: Any, place: str) -> Sample:
    """Extracts the text, chat or token ids from one dataset row. `place` is its file and line, for error messages."""
    value = _plain(value)
    if isinstance(value, Mapping):
        record = {key: _plain(item) for key, item in value.items() if item is not None}
        is_blank = "text" in value and KEYS.isdisjoint(record)  # A table has null for an empty text.
        return "" if is_blank else _sample_of_object(record, place)
    if isinstance(value, str):
        return value
    if _is_messages(value):
        return Chat([_message(each, place) for each in value])
    if isinstance(value, list) and all(map(is_whole, value)):
        return [int(number) for number in value]
    raise _unknown_form(place, f"{value!r:.40}")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, tuple | range) else value


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(message, Mapping) for message in value)


def _first(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _unknown_form(place: str, found: str) -> RefusedError:
    return RefusedError(
        f"{place}: expected a text, a list of token ids, or an object with `text`, `messages`, `conversations`, "
        f"`input_ids`, `instruction` and `output`, or `prompt` and `completion`. Found {found}."
    )


def _sample_of_object(record: Mapping[str, Any], place: str) -> Sample:
    if _is_messages(turns := _decoded(_first(record, _CHAT_KEYS))):
        return _chat(record, turns, place)
    if isinstance(text := record.get("text"), str):
        return text
    if isinstance(ids := record.get("input_ids"), list) and isinstance(ids := sample_of(ids, place), list):
        mask = record.get("attention_mask")
        is_padded = isinstance(mask, list) and len(mask) == len(ids)
        return [token for token, is_real in zip(ids, mask or (), strict=True) if is_real] if is_padded else ids

    question, answer = _first(record, _QUESTION_KEYS), _first(record, _ANSWER_KEYS)
    if _is_messages(answer):
        # Some datasets repeat the prompt's messages in the answer.
        is_apart = _is_messages(question) and answer[: len(question)] != question
        return _chat(record, [*question, *answer] if is_apart else answer, place)
    if not isinstance(question, str) or not isinstance(answer, str):
        raise _unknown_form(place, f"the keys {some(map(str, record), 8)}")
    if "prompt" in record and "completion" in record:  # Trainers join these two as they are.
        return question + answer
    context = _first(record, _CONTEXT_KEYS)
    asked = f"{question}\n\n{context}" if context and isinstance(context, str) else question
    turns = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    return Chat(_chat(record, turns, place).messages, needs_template=False)


def _decoded(value: Any) -> Any:
    """Parses a value that is JSON text, as tables often hold nested values."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _chat(record: Mapping[str, Any], turns: Sequence[Mapping[str, Any]], place: str) -> Chat:
    messages = [_message(turn, place) for turn in turns]
    system = _first(record, _SYSTEM_KEYS)
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    tools = _decoded(record.get("tools")) or None
    if tools is not None and not isinstance(tools, list):
        raise RefusedError(f"{place}: expected `tools` to be a list of their descriptions.")
    return Chat(messages, tools)


def _message(turn: Mapping[str, Any], place: str) -> dict[str, Any]:
    role, content = _first(turn, _ROLE_KEYS), _first(turn, _CONTENT_KEYS)
    # In Parquet each message has every key that any has.
    rest = {key: value for key, value in turn.items() if value is not None and key not in (*_ROLE_KEYS, *_CONTENT_KEYS)}
    calls = _decoded(rest.get("tool_calls"))
    if not isinstance(role, str) or (content is None and not calls):
        raise RefusedError(f"{place}: each message needs a `role` and its `content`. Found {some(map(str, turn), 8)}.")
    if isinstance(calls, list):
        rest["tool_calls"] = calls
    role = _ROLES.get(role.lower(), role.lower())
    is_result = role in _TOOL_ROLES and not _has_text(content)
    return {"role": role, "content": content if is_result else _text_of(content or "", place), **rest}


def _has_text(content: Any) -> bool:
    parts = content if isinstance(content, list) else [content]
    return content is None or isinstance(content, str) or any(isinstance(p, Mapping) and "text" in p for p in parts)


def with_decoded_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """The message with the arguments of its tool calls as objects. OpenAI's form has them as JSON text."""
    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(_decoded_call, calls))} if isinstance(calls, list) else message


def _decoded_call(call: Any) -> Any:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "arguments" not in function:
        return call
    return {**call, "function": {**function, "arguments": _decoded(function["arguments"])}}


def _text_of(content: Any, place: str) -> str:
    """Joins the text of a chat message's `content`, which may be a list of parts. Images and audio are dropped."""
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if isinstance(part, Mapping) else part
        if isinstance(text, str):
            texts.append(text)
        elif not isinstance(part, Mapping) or part.get("type") in (None, "text"):
            raise RefusedError(f"{place}: expected a message's content to be text, or parts with `text`: {part!r:.60}.")
    return "\n".join(texts)

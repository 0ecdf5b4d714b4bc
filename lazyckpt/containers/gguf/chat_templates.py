"""The `tokenizer.chat_template*` keys of a GGUF, from a checkpoint's chat templates."""

import re
from typing import Any

from lazyckpt.containers.gguf.header import Strings
from lazyckpt.errors import RefusedError
from lazyckpt.model.text import TextInterface

CHAT_TEMPLATE = "tokenizer.chat_template"

_INCLUDE = re.compile(r"""\{#.*?(?:#\}|\Z)|\{%([-+]?)\s*+include\s*+(['"])([^'"]{1,255})\2\s*+([-+]?)%\}""", re.DOTALL)
_MOST_INCLUDES = 16


def template_keys(text: TextInterface) -> dict[str, Any]:
    """A GGUF's keys for each chat template, with the files that it includes written into it."""
    stated = text.templates
    if not all(isinstance(template, str) for template in stated.values()):
        raise TypeError("a chat template is not text")
    templates = {name: _with_includes(template, text, []) for name, template in stated.items()}
    keys: dict[str, Any] = {CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): template for name, template in templates.items()}
    if named:
        keys[f"{CHAT_TEMPLATE}s"] = Strings.of(named)
    return keys | {f"{CHAT_TEMPLATE}.{name}": template for name, template in named.items()}


def _with_includes(template: str, text: TextInterface, included: list[str]) -> str:
    """Replaces each `{% include %}` by the file that it names, since llama.cpp has no files to read."""

    def content(tag: re.Match[str]) -> str:
        before, _, path, after = tag.groups()
        if path is None:  # A comment.
            return tag[0]
        included.append(path)
        if len(included) > _MOST_INCLUDES:
            raise RefusedError(f"A chat template includes itself, or more than {_MOST_INCLUDES} files.")
        body = text.included_template(path)
        if body is None:
            raise RefusedError(f"The chat template includes {path!r}. Put that .jinja file beside the weights.")
        body = _with_includes(body, text, included).removesuffix("\n")
        # These tags strip the spaces around them as the one that they replace did. The comment keeps a first newline.
        return f"{{%{before} if true %}}{{# #}}\n{body}{{% endif {after}%}}"

    return _INCLUDE.sub(content, template)

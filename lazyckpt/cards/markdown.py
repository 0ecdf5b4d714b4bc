"""Builds Markdown in which users' text stays text. See https://spec.commonmark.org/ for code spans and fences."""

import json
import re
from collections.abc import Iterable, Sequence
from urllib.parse import quote

from lazyckpt.errors import printable

# Words that no renderer takes for markup or for a link, such as q4_k_m or Llama-3.2-1B.
_HARMLESS = re.compile(r"[A-Za-z0-9]+(([-_ ]|(?<=\d)\.(?=\d))[A-Za-z0-9]+)*")


def code(text: str) -> str:
    """A code span that shows `text` on one line."""
    text = printable(text) or " "
    ticks = _backticks_around(text, least=1)
    padding = " " if text.strip(" ") and {text[0], text[-1]} & {"`", " "} else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def words(text: str) -> str:
    """Shows `text` as ordinary words if it is harmless, and otherwise as a code span."""
    return text if _HARMLESS.fullmatch(text) else code(text)


def link(markdown: str, parts: Sequence[str], site: str = ".") -> str:
    """A link to the path that has these parts. It is relative unless `site` is given."""
    path = "/".join(quote(part, safe="", errors="replace") for part in parts if part)
    return f"[{markdown}]({site}/{path})"


def code_block(text: str, language: str) -> str:
    fence = _backticks_around(text, least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: Sequence[str] = ()) -> str:
    """A table of cells in Markdown. The columns named in `numbers` are aligned to the right."""
    rule = ["--:" if name in numbers else "---" for name in header]
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in (header, rule, *rows))


def json_for_comment(value: object) -> str:
    """One line of JSON that cannot end the HTML comment around it."""
    text = json.dumps(value, separators=(",", ":"))
    return text.replace("<", r"\u003c").replace(">", r"\u003e").replace("--", r"\u002d\u002d")


def _cell(markdown: str) -> str:
    # Renderers disagree on whether a bar after two backslashes ends the cell, so that one is spelled as its code.
    return markdown.replace("\\|", r"\\x7c").replace("|", r"\|")


def _backticks_around(text: str, *, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))

"""Keeps the user name, the password and the signed query of a URL out of messages."""

import re
from urllib.parse import unquote

_HOST_AND_PORT = re.compile(r"[^:@]*:\d+|\[[^\]]*\](:\d+)?")
_SEPARATORS = re.compile(r"[/:@?&=#+%]")
_SHORTEST_SECRET = 4  # Hiding shorter pieces would garble the text around them.


def split_credentials(url: str) -> tuple[str, str, str, str]:
    """Splits a URL into its scheme with `://`, its login, its host and path, and its query.

    A password that was not percent-encoded may hold `/`, `?` or `@`, where `urlsplit` would end it.
    """
    start = url.find("://") + len("://")
    scheme, rest = url[:start], url[start:]
    authority = rest.partition("/")[0]
    login = ""
    if "@" in authority or (":" in authority and not _HOST_AND_PORT.fullmatch(authority.partition("?")[0])):
        query_start = rest.find("?", max(0, rest.find("@")))
        end = rest.rfind("@", 0, query_start if query_start >= 0 else None)
        login, rest = rest[: max(0, end)], rest[end + 1 :]
    location, _, query = rest.partition("?")
    return scheme, login, location, query


def without_credentials(location: object) -> str:
    """A path as it is, or a URL without its login and query."""
    text = str(location)
    if "://" not in text:
        return text
    *outer, innermost = re.split(r"::(?=\w+://)", text)  # fsspec chains URLs in this way.
    scheme, _, path, _ = split_credentials(innermost)
    return "::".join([*map(without_credentials, outer), scheme + path])


def hide_credentials(text: str, url: str) -> str:
    """Removes every piece of the login and query of `url` from a library's error message."""
    _, login, _, query = split_credentials(url)
    text = text.replace(url, without_credentials(url))
    pieces = {form for secret in (login, query) for form in (secret, *_SEPARATORS.split(secret))}
    pieces |= set(map(unquote, pieces))
    for piece in sorted(pieces, key=len, reverse=True):
        if len(piece) >= _SHORTEST_SECRET:
            text = re.sub(re.escape(piece), "***", text, flags=re.IGNORECASE)  # A host's name comes in lower case.
    return text

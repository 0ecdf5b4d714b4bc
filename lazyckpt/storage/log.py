"""A job's log messages. The command prints them all, and Python's default handler prints the warnings."""

import logging

from lazyckpt.errors import printable

_LOGGER = logging.getLogger("lazyckpt")


def inform(message: str) -> None:
    _LOGGER.info(printable(message))


def warn(message: str) -> None:
    """Logs a warning about something that costs the user time: a wait, or work that is done again."""
    _LOGGER.warning(printable(message))

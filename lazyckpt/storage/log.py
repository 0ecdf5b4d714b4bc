"""What a job says while it runs. The command prints all of it, and Python's default prints the warnings."""

import logging

from lazyckpt.errors import printable

_LOGGER = logging.getLogger("lazyckpt")


def inform(message: str) -> None:
    _LOGGER.info(printable(message))


def warn(message: str) -> None:
    """For what costs the user time: a wait, or work that is done again."""
    _LOGGER.warning(printable(message))

"""What lazyckpt raises and warns. A message names the file or tensor, the cause and the way out."""

import contextlib
import importlib
import shlex
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


EXTRAS = {
    "torch": ["torch>=2.11"],
    "calibrate": ["torch>=2.11", "transformers>=5.27,<6", "ijson>=3.3", "pyarrow>=15", "matplotlib>=3.8"],
    "gpu": ["torch>=2.11", "triton>=3.6"],
    "zarr": ["zarr>=3.1", "fsspec>=2025.1"],
    "s3": ["s3fs>=2025.1"],
    "gcs": ["gcsfs>=2025.1"],
    "plot": ["matplotlib>=3.8"],
    "dask": ["dask[array,distributed]>=2025.1"],
}
"""As in pyproject.toml."""


class LazyCkptError(Exception):
    """The base of every error that lazyckpt raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RefusedError(LazyCkptError):
    """Raised when the options or the input files are invalid or unsupported, so that retrying cannot help."""


class JobError(LazyCkptError):
    """Reading, computing or writing failed. The same job may succeed when run again, and then resumes."""


class LazyCkptWarning(UserWarning):
    """The warning category for a result that is as requested, but may not be what the user wanted."""

    def __str__(self) -> str:
        return printable(super().__str__())


def some(names: Iterable[str], limit: int = 3) -> str:
    """Joins the first `limit` names for a message, as in `a, b, c and 5 more`."""
    remaining = iter(names)
    shown = ", ".join(islice(remaining, limit))
    more = sum(1 for _ in remaining)
    return f"{shown} and {more} more" if more else shown


@contextlib.contextmanager
def prefixed_errors(label: str) -> Iterator[None]:
    """Starts the message of any error in the block with `label`, which tells one of several models from the others."""
    try:
        yield
    except LazyCkptError as error:
        if not str(error).startswith(label):
            error.args = (f"{label}: {error}",)
        raise


def install_command(extra: str) -> str:
    """The pip command that installs an extra's packages, which works however lazyckpt itself was installed."""
    return f"pip install {' '.join(map(shlex.quote, EXTRAS[extra]))}"


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RefusedError(
            f"{purpose} needs {module}, which could not be imported ({error}). "
            f"Install it with: {install_command(extra)}"
        ) from error

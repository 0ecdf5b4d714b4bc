"""Tells an embedding model of sentence-transformers by its files."""

from collections.abc import Iterable


def pooling_path(paths: Iterable[str]) -> str | None:
    """The config of the module that pools the tokens' vectors into one, such as `1_Pooling/config.json`."""
    return next((path for path in paths if path.endswith("_Pooling/config.json")), None)

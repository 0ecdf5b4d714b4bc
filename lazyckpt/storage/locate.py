"""Turns what a user names as a source into a folder of files."""

import os
import re
from pathlib import Path

from lazyckpt.errors import RefusedError
from lazyckpt.storage.addresses import is_on_hub, is_url, local_path, without_file_scheme
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.local.reading import locate_on_disk

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    *,
    token: str | bool | None = None,
) -> tuple[Folder, str | None]:
    """Opens a path, URL or Hub address. Returns its folder, and the file's name if one file was named.

    A named index brings its whole folder with it; any other named file stands alone.
    """
    if is_url(source):
        from lazyckpt.storage.remote.opening import locate_at_url

        return locate_at_url(str(source), revision, subfolder)
    source = without_file_scheme(source)
    if not is_on_hub(source):
        path = local_path(source, "source")
        if _exists(path):
            if revision is not None:
                raise RefusedError(f"{path} is a local path, so it has no revision {revision!r}.")
            return locate_on_disk(path / subfolder if subfolder else path)
        if not (isinstance(source, str) and _REPO_ID.fullmatch(source)):
            raise RefusedError(
                f"{without_credentials(source)} does not exist. Name a folder, a file, or a Hub repo as org/name."
            )

    from lazyckpt.storage.hub.reading import locate_on_hub

    return locate_on_hub(str(source), revision, subfolder, token=token)


def _exists(path: Path) -> bool:
    """Whether a path exists. Refuses one that cannot be checked, so that a local name never goes to the Hub."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from error
    return True

"""Turns what a user names as a source into a folder of files."""

import os
import re
from pathlib import Path

from lazyckpt.errors import RefusedError
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.folder import STAGING_SUFFIX, Folder, LocalFolder
from lazyckpt.storage.url import is_url, locate_at_url, without_file_scheme

HUB_SCHEME = "hf://"
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def is_on_hub(location: object) -> bool:
    return isinstance(location, str) and location.startswith(HUB_SCHEME)


def local_path(location: str | os.PathLike[str], what: str) -> Path:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in os.fspath(location):
        raise RefusedError(f"{what}: expected a path or a Hub address, found {location!r}.")
    return Path(os.path.expanduser(location))


def locate(
    source: str | os.PathLike[str],
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
) -> tuple[Folder, str | None]:
    """The folder that holds the source, and the file in it if a file was named.

    A named index brings its whole folder with it; any other named file stands alone.
    """
    if is_url(source):
        return locate_at_url(str(source), revision, subfolder, is_index)
    source = without_file_scheme(source)
    if not is_on_hub(source):
        path = local_path(source, "source")
        if _exists(path):
            if revision is not None:
                raise RefusedError(f"{path} is a local path, so it has no revision {revision!r}.")
            try:
                return _locate_on_disk(path / subfolder if subfolder else path)
            except OSError as error:
                raise RefusedError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
        if not (isinstance(source, str) and _REPO_ID.fullmatch(source)):
            raise RefusedError(
                f"{without_credentials(source)} does not exist. Name a folder, a file, or a Hub repo as org/name."
            )

    from lazyckpt.storage.hub.reading import locate_on_hub

    return locate_on_hub(str(source), revision, subfolder, token)


def _exists(path: Path) -> bool:
    """Refuses a path that cannot be looked at. It may be there, so its name must not go to the Hub."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise RefusedError(f"Cannot read {path}: {error.strerror}.") from error
    return True


def _locate_on_disk(path: Path) -> tuple[Folder, str | None]:
    if not path.is_dir():
        return LocalFolder(path.parent, None if is_index(path.name) else [path.name]), path.name
    if os.path.lexists(path / STAGING_SUFFIX / "old"):
        raise RefusedError(f"{path} was being replaced when its job stopped. Run that job again to finish.")
    if (path / "snapshots").is_dir() and (path / "refs").is_dir():
        raise RefusedError(f"{path} is a Hub cache entry. Open one folder under snapshots/, or the repo id.")
    return LocalFolder(path), None


def is_index(name: str) -> bool:
    return ".index." in name and name.endswith(".json")

"""Opens a URL with the client that suits its scheme."""

from collections.abc import Mapping

from lazyckpt.errors import RefusedError
from lazyckpt.storage.addresses import is_on_s3, is_on_web
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.folder import MAX_FILES, STAGING_SUFFIX, Folder, is_index
from lazyckpt.storage.remote.s3 import S3Client
from lazyckpt.storage.remote.url import UNFINISHED, FileInfo, UrlClient, UrlFolder


def open_client(url: str, *, around_file: bool = False) -> UrlClient:
    """Opens a client for the folder at a URL. With `around_file`, the URL names a file in that folder."""
    if is_on_s3(url):
        return S3Client(url, around_file=around_file)
    return UrlClient(url, around_file=around_file)


def locate_at_url(url: str, revision: str | None, subfolder: str | None) -> tuple[Folder, str | None]:
    """Opens a checkpoint at a URL, such as s3://. Returns its folder, and the file's name if the URL names a file."""
    if revision is not None:
        raise RefusedError(f"{without_credentials(url)} is not on the Hub, so it has no revision {revision!r}.")
    if is_on_web(url):
        from lazyckpt.storage.remote.web import locate_on_web

        return locate_on_web(url, subfolder)
    if subfolder:
        url = f"{url.rstrip('/')}/{subfolder}"
    client = open_client(url)
    listing = client.listing()
    if not listing:
        client.refuse_missing_bucket()
        raise RefusedError(f"{client.label} holds nothing.")
    if list(listing) != [""]:
        listing.pop("", None)
        return _whole_folder(client, listing), None

    client = open_client(url, around_file=True)
    name = client.file_name
    if is_index(name):
        return _whole_folder(client, client.listing()), name
    # Some servers give a file, but no list of its folder.
    return UrlFolder(client, {name: listing[""], **client.listing(deep=False)}, [name]), name


def _whole_folder(client: UrlClient, listing: Mapping[str, FileInfo]) -> UrlFolder:
    if len(listing) > MAX_FILES:
        raise RefusedError(f"{client.label} holds more than {MAX_FILES} files. Is this a checkpoint?")
    if outside := [name for name in listing if {"", ".", ".."} & set(name.split("/"))]:
        raise RefusedError(f"{client.label} lists the file {outside[0]!r}, whose path leaves the folder.")
    if f"{STAGING_SUFFIX}/{UNFINISHED}" in listing:
        raise RefusedError(f"{client.label} is the unfinished output of a job. Run that job again to finish it.")
    return UrlFolder(client, listing)

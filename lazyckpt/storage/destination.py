"""Where the user wants an output, and which store that is."""

import os
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import system
from lazyckpt.storage.addresses import (
    HubAddress,
    is_on_hub,
    is_on_s3,
    is_on_web,
    is_url,
    local_path,
    without_file_scheme,
)
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.store import Ability, Store

# The first whose test accepts a location is its store. Each is imported only when it is chosen.
_STORES: list[tuple[Callable[[object], bool], str]] = [
    (is_on_hub, "lazyckpt.storage.hub.store:HubStore"),
    (is_on_s3, "lazyckpt.storage.remote.s3_store:S3Store"),
    (is_url, "lazyckpt.storage.remote.url_store:UrlStore"),
    (lambda location: True, "lazyckpt.storage.local.store:LocalStore"),
]


@dataclass(frozen=True)
class Destination:
    """The path, URL or Hub address to save to, with options such as `overwrite` and `token`."""

    location: str | os.PathLike[str]
    overwrite: bool = False
    token: str | bool | None = field(default=None, repr=False)
    private: bool = True
    create_pr: bool = False
    commit_message: str | None = None

    def __post_init__(self) -> None:
        if not self.on_hub and (self.create_pr or self.commit_message):
            raise RefusedError(
                f"create_pr and commit_message are for the Hub, but {self.label} does not start with hf://."
            )
        if is_on_web(self.location):
            raise RefusedError(f"{self.label} can only be read. Write to a disk, an object store, or hf://org/name.")

    @property
    def label(self) -> str:
        """The location without credentials, for messages."""
        return without_credentials(self.location)

    @property
    def on_hub(self) -> bool:
        return is_on_hub(self.location)

    @property
    def name(self) -> str:
        """The last part of the destination's path. On the Hub it is empty for the top level of a repo."""
        if self.on_hub:
            return PurePosixPath(HubAddress.parse(str(self.location)).path).name
        return local_path(self.label if is_url(self.location) else self.location, "destination").name

    def holds(self, other: "Destination") -> bool:
        """Whether another destination is this one or lies in it, however they are spelled."""
        own = self._parts()
        return other._parts()[: len(own)] == own

    def _parts(self) -> tuple[str, ...]:
        if self.on_hub:
            address = HubAddress.parse(str(self.location))
            return address.repo.lower(), address.revision or "main", *PurePosixPath(address.path).parts
        if is_url(self.location):
            return PurePosixPath(self.label).parts
        return system.comparable_parts(local_path(without_file_scheme(self.location), "destination"))

    def offers(self, ability: Ability) -> bool:
        return ability not in self._store_class().lacks

    def _store_class(self) -> Any:
        return pkgutil.resolve_name(next(name for accepts, name in _STORES if accepts(self.location)))

    def open_store(self, needs: Iterable[Ability], *, single_file: bool) -> Store:
        """Opens the local, URL or Hub backend to write to. Refuses one that lacks a feature that the format `needs`."""
        store_class = self._store_class()
        for ability in needs:
            if ability in store_class.lacks:
                raise RefusedError(store_class.lacks[ability])
        store: Store = store_class(self, single_file=single_file)
        return store

"""The options of `save`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SaveOptions:
    max_shard_size: int
    max_memory: int | None = None
    threads: int | None = None
    device: str = "auto"
    max_device_memory: int | None = None
    container: str | None = None
    compression: str | None = None
    overwrite: bool = False
    scheduler: Any = None
    token: str | bool | None = field(default=None, repr=False)
    private: bool = True
    create_pr: bool = False
    commit_message: str | None = None
    whole_process: bool = False

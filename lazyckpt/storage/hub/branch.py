"""What a branch holds at a destination, and which of that is the model that an output replaces."""

import base64
import contextlib
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from posixpath import basename, dirname
from typing import Any

from lazyckpt.errors import RefusedError
from lazyckpt.storage import splits
from lazyckpt.storage.filenames import WEIGHTS
from lazyckpt.storage.hub.client import Entry, HubClient, MissingRepoError, MissingRevisionError
from lazyckpt.storage.hub.reading import HubFile, HubFolder, Snapshot
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.sink import Receipt

_MANIFEST = "lazyckpt.json"
_PIPELINE = "model_index.json"
_TEMPLATES = "additional_chat_templates"
# Left beside other weights, these would change how a loader reads them, or which tokenizer it takes.
_BELONGS_TO_WEIGHTS = re.compile(
    r"(\w+_)?config\.json|(params|lazyckpt|model_index|tokenizer|tekken|added_tokens|special_tokens_map)\.json"
    r"|channel_scaling\.json"
    r"|vocab\.(json|txt)|merges\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.json|.*\.jinja"
)
_DOCUMENTATION = re.compile(r".*\.md|([^/]*[-_])?(LICEN[CS]E|NOTICE|COPYING)[^/]*|\.gitattributes", re.IGNORECASE)


def is_documentation(path: str) -> bool:
    """Whether a file is a card, a licence or `.gitattributes`, which can change without changing the model."""
    return bool(_DOCUMENTATION.fullmatch(basename(path)))


def _is_gguf(output: Collection[str]) -> bool:
    """Whether the output is GGUF files, with at most a card and licences beside them."""
    files = [path for path in output if path.endswith(splits.ENDING)]
    return bool(files) and not any(WEIGHTS.fullmatch(path) or path == _MANIFEST for path in output)


class Tree:
    """The listing of a Hub repo's destination folder at one commit, for comparing with a job's output paths."""

    def __init__(self, client: HubClient, commit: str | None, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self.commit = commit
        """The commit's hash. None if the repo does not exist."""
        listing = client.list_files(commit) if commit else {}
        self.files: Mapping[str, Entry] = {
            path.removeprefix(prefix): entry for path, entry in listing.items() if path.startswith(prefix)
        }

    def as_folder(self) -> HubFolder:
        entries = {self._prefix + path: entry for path, entry in self.files.items()}
        return HubFolder(Snapshot(self._client, self.commit or ""), self._prefix.rstrip("/"), entries)

    def weights(self, output: Collection[str]) -> list[str]:
        """The weight files already in the Hub repo that uploading the paths `output` would replace or delete."""
        return sorted(path for path in self.model_files(output) if WEIGHTS.fullmatch(path) or _is_gguf(output))

    def model_files(self, output: Collection[str]) -> set[str]:
        """The existing weights, configs and tokenizer files of the model that the output would replace."""
        if _is_gguf(output):
            return self.files.keys() & {path for path in output if path.endswith(splits.ENDING)}
        folders = {"", _TEMPLATES, *self._own_subfolders}
        folders.update(dirname(path) for path in output if WEIGHTS.fullmatch(path))
        return {
            path
            for path in self.files
            if dirname(path) in folders and (WEIGHTS.fullmatch(path) or _BELONGS_TO_WEIGHTS.fullmatch(basename(path)))
        }

    def stale(self, output: Collection[str]) -> list[str]:
        """The files of the old model that the output does not replace, and that are therefore deleted."""
        if not self.weights(output):
            return []
        return sorted(self.model_files(output).difference(output))

    def lacking(self, receipts: Iterable[Receipt]) -> list[Receipt]:
        """Picks the output files that this Hub commit does not have, or has with other content."""
        return [receipt for receipt in receipts if not _is_same(receipt, self.files.get(receipt.path))]

    def differing_documentation(self, receipts: Iterable[Receipt]) -> list[str]:
        """The paths of the output's model cards and licences that this commit has with different content."""
        paths = (receipt.path for receipt in self.lacking(receipts))
        return [path for path in paths if path in self.files and is_documentation(path)]

    def holds(self, receipts: Collection[Receipt]) -> bool:
        """Whether this Hub commit has all these output files unchanged, ignoring model cards and licences."""
        return bool(receipts) and all(is_documentation(receipt.path) for receipt in self.lacking(receipts))

    def changes_since(self, earlier: "Tree") -> set[str]:
        return {path for path in {*self.files, *earlier.files} if self.files.get(path) != earlier.files.get(path)}

    @cached_property
    def _own_subfolders(self) -> set[str]:
        """The subfolders that the repo's existing model lists as its parts, in its manifest or pipeline index."""
        written = self._read(_MANIFEST).get("files")
        folders = set(map(dirname, written)) if isinstance(written, dict) else set()
        # A diffusers pipeline gives each part's library and class, under the name of its folder.
        folders.update(name for name, value in self._read(_PIPELINE).items() if isinstance(value, list))
        # A later job may have put a model of its own there.
        return {folder for folder in folders if f"{folder}/{_MANIFEST}" not in self.files}

    def _read(self, path: str) -> dict[str, Any]:
        if self.commit and path in self.files:
            with contextlib.suppress(RefusedError):  # One that is damaged claims nothing.
                return read_object(HubFile(Snapshot(self._client, self.commit), self._prefix + path, self.files[path]))
        return {}


class Branch(Tree):
    """A snapshot of a Hub branch's file listing. For a branch that does not exist yet, that of `main`."""

    def __init__(self, client: HubClient, name: str, prefix: str) -> None:
        self.name = name
        self.exists = False
        head = None
        with contextlib.suppress(MissingRepoError):
            try:
                head = client.head_of(name)
                self.exists = True
            except MissingRevisionError:
                head = client.head_of("main")
        super().__init__(client, head, prefix)


def _is_same(receipt: Receipt, entry: Entry | None) -> bool:
    if entry is None:
        return False
    if "sha256" in receipt.details:
        return bool(entry.sha256 == receipt.details["sha256"])
    content = base64.b64decode(receipt.details["content"])
    # Git hashes a file behind this header: https://git-scm.com/book/en/v2/Git-Internals-Git-Objects.
    blob = b"blob %d\0%b" % (len(content), content)
    return entry.git_hash in (hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest())

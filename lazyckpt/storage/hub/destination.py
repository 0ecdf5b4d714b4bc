"""A Hub repo as a destination: files are uploaded one by one and journalled here, then named in one commit."""

import contextlib
import hashlib
import json
import shutil
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from lazyckpt.errors import JobError, LazyCkptError, RefusedError, some
from lazyckpt.storage.destination import Demand, Destination, Receipt, Sink
from lazyckpt.storage.file_sink import writing_to
from lazyckpt.storage.hub import library, ordering, scratch, uploads
from lazyckpt.storage.hub.address import HubAddress
from lazyckpt.storage.hub.branch import Branch, refuse_fixed_revision, refuse_unwritable
from lazyckpt.storage.hub.card import CARD, with_base_model
from lazyckpt.storage.hub.client import HubClient, retrying, understood
from lazyckpt.storage.hub.reading import CachedFile, HubFile
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.sizes import GIB, MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.staging import claim

_LARGEST_INLINE = 10 * MIB  # The Hub takes smaller text files in the commit itself.
_ALWAYS_LARGE = (".safetensors", ".bin", ".pt", ".pth", ".nemo", ".distcp")
_LARGEST_FILE = 500 * 10**9
_SPOOLED_FILES, _MOST_CONNECTIONS = 2, 16
_LFS_BATCH, _LFS_TYPE = 256, "application/vnd.git-lfs+json"
# Measured. Xet fills one block of 64 MiB while it packs another, and each connection holds a third.
_LIBRARY_MEMORY, _XET_MEMORY, _CONNECTION_MEMORY = 24 * MIB, 184 * MIB, 72 * MIB
_INLINE_COPIES = 6  # Receipts, operations and the commit's body, most of them in base 64.


class HubDestination(Destination):
    def __init__(
        self,
        location: str,
        *,
        overwrite: bool,
        token: str | bool | None,
        private: bool,
        create_pr: bool,
        commit_message: str | None,
    ) -> None:
        self._address = address = HubAddress.parse(location)
        if commit_message is not None and not (isinstance(commit_message, str) and commit_message.strip()):
            raise RefusedError(f"commit_message: expected some text, found {commit_message!r}.")
        self.label, self._overwrite, self._private, self._message = location, overwrite, private, commit_message
        self._client, self._name = HubClient(address.repo, token), address.revision or "main"
        self._channel = uploads.Channel(self._client, self._name, create_pr, f"{address.path}/" * bool(address.path))
        self._connections = 1
        self._origin: Mapping[str, str] = {}
        self._inputs: set[tuple[str, str, str]] = set()
        """The repo, commit and path of what the job reads."""
        self._card: ByteSource | None = None
        self._settle_here()

    def _settle_here(self) -> None:
        """Sets up what belongs to this process and machine."""
        self._streams = uploads.can_stream()
        self._places = threading.Semaphore(1 if self._streams else _SPOOLED_FILES)
        self._small_places = threading.Semaphore(4)
        self._held = contextlib.ExitStack()
        self._lock: BinaryIO | None = None
        self._published = False
        key = json.dumps([self._client.endpoint, self._client.repo, self._name, self._address.path])
        self._folder = scratch.scratch_root() / hashlib.sha256(key.encode()).hexdigest()[:24]

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: vars(self)[name] for name in ("label", "_address", "_client", "_name", "_channel", "_connections")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._settle_here()

    def side_files(self, files: Mapping[str, ByteSource], origin: Mapping[str, str]) -> Mapping[str, ByteSource]:
        self._origin = origin
        if "repo" in origin:
            folder = f"{origin.get('subfolder', '')}/".lstrip("/")
            self._inputs.add((origin["repo"].lower(), origin["revision"], folder))
            if origin["repo"].lower() != self._client.repo.lower():
                files = {**files, CARD: with_base_model(files.get(CARD), origin["repo"])}
        self._card = files.get(CARD)
        return files

    def protect(self, sources: Iterable[ByteSource]) -> None:
        files = filter(None, map(_on_hub, sources))
        self._inputs |= {(file.client.repo.lower(), file.snapshot.commit, file.path) for file in files}

    def scale_to(self, memory: int) -> None:
        self._connections = max(1, min(_MOST_CONNECTIONS, 1 + (memory - GIB * 5 // 8) // (2 * _CONNECTION_MEMORY)))

    def demand(self, sizes: Mapping[str, int]) -> Demand:
        large = sorted(size for path, size in sizes.items() if not _is_small(path, size))
        memory = _LIBRARY_MEMORY + _INLINE_COPIES * (sum(sizes.values()) - sum(large))
        if not self._streams:
            return Demand(memory, disk=sum(large[-_SPOOLED_FILES:]))
        spare = (self._connections - 1) * _CONNECTION_MEMORY
        return Demand(memory + ordering.MEMORY + _XET_MEMORY + _CONNECTION_MEMORY + spare, spare=spare)

    def check(self, inputs: Sequence[Path]) -> None:
        if constants.is_offline_mode():
            raise RefusedError(f"Offline mode is on, so {self.label} cannot be written. Unset HF_HUB_OFFLINE.")
        branch = self._look()
        self.check_access(repo_exists=branch.head is not None)
        if branch.exists:
            refuse_fixed_revision(self._client, self._name, self.label)
        elif (self._channel.create_pr and self._name != "main") or self._name.startswith("refs/"):
            raise RefusedError(f"{self.label}: the repo has no such branch or pull request to add to.")
        if not Journal(self._folder / "journal").publishing:  # Otherwise the model may be our own; `begin` looks.
            self._refuse_occupied(branch)
        if self._card and self._card.size <= _LARGEST_INLINE and not self._channel.prefix:
            self._refuse_bad_card(self._card)

    def check_access(self, repo_exists: bool = True) -> None:
        refuse_unwritable(self._client, self.label, repo_exists, self._channel.create_pr)

    def begin(self, job: str | None, sizes: Mapping[str, int]) -> dict[str, Receipt]:
        if oversized := [path for path, size in sizes.items() if size > _LARGEST_FILE]:
            raise RefusedError(f"The Hub takes files of up to 500 GB, and {some(oversized)} is larger.")
        with writing_to(self._folder):
            self._lock = claim(self._folder, self.label)
            self._journal = journal = Journal(self._folder / "journal")
            shutil.rmtree(self._folder / "xet", ignore_errors=True)
        if (needed := self.demand(sizes).disk) > (free := scratch.free_bytes()):
            raise RefusedError(
                f"Without Xet, shards wait in {scratch.scratch_root()}: that needs {format_size(needed)}, and "
                f"{format_size(free)} is free. Lower max_shard_size, or point HF_ASSETS_CACHE at another disk."
            )
        if not are_progress_bars_disabled():  # The library's would tear through the job's own.
            disable_progress_bars()
            self._held.callback(enable_progress_bars)

        earlier = [item for item in journal.receipts.values() if _is_sound(item)] if job and journal.job == job else []
        self._branch = branch = self._look()
        if journal.publishing and branch.holds(earlier):
            self._published = True
            return {item.path: item for item in earlier}
        # A stop between making a new branch and committing to it leaves it as a twin of `main`.
        twin = journal.publishing and self._name != "main" and branch.head == self._client.head_of("main")
        if not twin:
            self._refuse_occupied(branch)
        if branch.head is None:
            repo = self._client.repo
            library.call(
                self._client, self.label, lambda api: api.create_repo(repo, private=self._private, exist_ok=True)
            )
            self._branch, earlier = self._look(), []
            self._refuse_occupied(self._branch)
        if not self._branch.exists:
            self._channel = uploads.Channel(self._client, "main", self._channel.create_pr, self._channel.prefix)

        dropped = {item.path for item in self._unknown_to_lfs(earlier) if not self._is_in_xet(item)}
        kept = {item.path: item for item in earlier if item.path not in dropped}
        with writing_to(self._folder):
            journal.start(job, kept)
        return dict(kept)

    def adopt(self, path: str, source: ByteSource) -> Receipt | None:
        file = _on_hub(source)
        if not file or not file.entry.sha256 or not uploads.can_commit_by_hash():
            return None
        if file.client.repo != self._client.repo:
            if not file.entry.xet_hash:
                return None
            request = {
                "target": {"type": "model", "name": self._client.repo},
                "files": [{"xetHash": file.entry.xet_hash, "sha256": file.entry.sha256, "filename": file.path}],
            }
            try:
                with understood(file.label):
                    if self._client.call(f"{file.client.api}/lfs-files/duplicate", file.label, request).get("failed"):
                        return None
            except LazyCkptError:  # Another storage region, say. The bytes can still pass through here.
                return None
        return Receipt(path, file.size, None, {"sha256": file.entry.sha256, "flags": uploads.UPLOADED})

    def create(self, path: str, size: int) -> Sink:
        """Waits until there is room for another upload."""
        small = _is_small(path, size)
        places = self._small_places if small else self._places
        places.acquire()
        place = contextlib.ExitStack()  # Closing it twice gives the place back once.
        place.callback(places.release)
        try:
            if small or not self._streams:
                return uploads.SpoolSink(self._channel, path, size, place.close, in_memory=small)
            with writing_to(self._folder):
                (self._folder / "xet").mkdir(parents=True, exist_ok=True)
            return uploads.XetSink(self._channel, path, size, place.close, self._connections, f"{self._folder}/xet")
        except BaseException:
            place.close()
            raise

    def record(self, receipt: Receipt) -> None:
        with writing_to(self._folder):
            self._journal.add(receipt)

    def publish(self, receipts: Sequence[Receipt]) -> str:
        if self._published:
            return self.label
        with writing_to(self._folder):
            self._journal.mark_publishing()
        source = f" {self._origin['repo']}" if "repo" in self._origin else " a checkpoint"
        try:
            pull_request = self._branch.commit(
                receipts, self._message or f"Convert{source} with lazyckpt", self._channel.create_pr
            )
        except library.RejectedError as error:
            raise self._explain(error, receipts) from None
        self._published = True
        return pull_request or self.label

    def close(self, keep_progress: bool) -> None:
        self._held.close()
        if self._lock is None:
            return
        journal = getattr(self, "_journal", None)
        # Kept even after a refusal: it is small, and the cause may be a token that has expired.
        resumable = journal is None or (journal.job and journal.receipts)
        shutil.rmtree(self._folder / "xet" if resumable and not self._published else self._folder, ignore_errors=True)
        self._lock.close()
        self._lock = None

    def _look(self) -> Branch:
        return Branch(self._client, self._name, self._channel.prefix, self.label)

    def _refuse_occupied(self, branch: Branch) -> None:
        if not branch.exists:
            return
        is_source = any(
            (repo, commit) == (self._client.repo.lower(), branch.head) and path.startswith(self._channel.prefix)
            for repo, commit, path in self._inputs
        )
        # Another branch at the source's commit may be replaced, since `main` still holds the source.
        sole = is_source and (self._name == "main" or branch.head != self._client.head_of("main"))
        if sole and not self._channel.create_pr:
            raise RefusedError(
                f"{self.label} is an input of this job. Write to another repo or branch, or open a pull request."
            )
        if branch.weights and not self._overwrite:
            raise RefusedError(
                f"{self.label} already holds a model ({some(branch.weights)}). "
                "Pass overwrite=True (--overwrite) to replace it, or name another repo or a new branch."
            )

    def _refuse_bad_card(self, card: ByteSource) -> None:
        """The Hub checks the card's metadata with the commit, which is too late to find out."""
        data = card.data if isinstance(card, MemorySource) else card.read(0, card.size)
        try:
            body = json.dumps({"content": data.decode(), "repoType": "model"}).encode()
        except UnicodeDecodeError:
            raise RefusedError(f"The Hub needs {CARD} as UTF-8, and the source's is not. Mend it first.") from None

        def attempt() -> None:
            url, headers = f"{self._client.endpoint}/api/validate-yaml", {"content-type": "application/json"}
            with self._client.stream("POST", url, headers, body) as response, understood(self.label):
                if response.status == 400:
                    problems = some(str(item["message"]) for item in json.loads(response.read())["errors"])
                    raise RefusedError(f"The Hub will not take the metadata of {CARD}: {problems}. Mend it first.")
                self._client.raise_for_status(response.status, response.headers, self.label)

        retrying(attempt, self.label)

    def _unknown_to_lfs(self, receipts: Iterable[Receipt]) -> list[Receipt]:
        """Offers each file for upload: the Hub asks only for those that it lacks."""
        large = [item for item in receipts if "sha256" in item.details]
        url = f"{self._client.endpoint}/{self._client.repo}.git/info/lfs/objects/batch"
        known = set()
        for start in range(0, len(large), _LFS_BATCH):
            request = {
                "operation": "upload",
                "transfers": ["basic", "multipart"],
                "hash_algo": "sha256",
                **({} if self._channel.create_pr else {"ref": {"name": self._channel.revision}}),
                "objects": [
                    {"oid": item.details["sha256"], "size": item.size} for item in large[start : start + _LFS_BATCH]
                ],
            }
            with understood(self.label):
                answer = self._client.call(url, self.label, request, {"accept": _LFS_TYPE, "content-type": _LFS_TYPE})
                known |= {item["oid"] for item in answer["objects"] if not item.get("actions") and "error" not in item}
        return [item for item in large if item.details["sha256"] not in known]

    def _is_in_xet(self, receipt: Receipt) -> bool:
        """The Hub's index of large files need not list a streamed file before its first commit."""
        if "xet" not in receipt.details:
            return False
        with contextlib.suppress(LazyCkptError), understood(self.label):
            grant = self._client.call(self._channel.token_url, self.label)
            url = f"{grant['casUrl'].rstrip('/')}/v1/reconstructions/{receipt.details['xet']}"
            self._client.call(url, self.label, headers={"authorization": f"Bearer {grant['accessToken']}"})
            return True
        return False

    def _explain(self, error: library.RejectedError, receipts: Sequence[Receipt]) -> JobError:
        if error.status in (409, 412):
            return JobError(
                f"{self.label} changed while this job ran, so nothing was committed. "
                "Look at that change, then run the job again: finished files are not sent twice."
            )
        if dropped := {item.path for item in self._unknown_to_lfs(receipts)}:
            with writing_to(self._folder):
                self._journal.start(
                    self._journal.job, {item.path: item for item in receipts if item.path not in dropped}
                )
            return JobError(
                f"{error} It no longer has {some(sorted(dropped))}. Run the job again to resend only those."
            )
        return error


def _on_hub(source: ByteSource) -> HubFile | None:
    return source.original if isinstance(source, CachedFile) else source if isinstance(source, HubFile) else None


def _is_small(path: str, size: int) -> bool:
    return not size or (size <= _LARGEST_INLINE and not path.endswith(_ALWAYS_LARGE))


def _is_sound(receipt: Receipt) -> bool:
    """Whether a journalled receipt can still become an operation."""
    try:
        return uploads.operation_for(receipt, "").upload_info.size == receipt.size
    except (LookupError, TypeError, ValueError, AttributeError):
        return False

"""A Hub repo. Files are uploaded one by one and journalled on this machine, then published in one step."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import constants
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from lazyckpt.errors import JobError, LazyCkptError, RefusedError, some
from lazyckpt.storage import scratch, splits
from lazyckpt.storage.addresses import HubAddress
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.hub import access, library, uploads
from lazyckpt.storage.hub.branch import Branch, is_documentation
from lazyckpt.storage.hub.card import with_base_model
from lazyckpt.storage.hub.client import HubClient, parsing_answer
from lazyckpt.storage.hub.commits import Changes, Committer
from lazyckpt.storage.hub.publishing import MOST_ROUNDS, Publisher
from lazyckpt.storage.hub.pull_request import DraftPullRequest, HubNotes
from lazyckpt.storage.hub.reading import CachedFile, HubFile
from lazyckpt.storage.journal import FileLog, Journal
from lazyckpt.storage.lock import FolderLock
from lazyckpt.storage.remote import ordering
from lazyckpt.storage.sink import Receipt, Sink, UploadSlots, writing_to
from lazyckpt.storage.sizes import MIB, format_size
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.store import Ability, Amendment, Contents, OccupiedError, Store, StoreNeeds

_LARGEST_INLINE = 10 * MIB  # The Hub takes smaller text files in the commit itself.
_ALWAYS_LARGE = (".safetensors", ".bin", ".pt", ".pth", ".nemo", ".distcp", splits.ENDING)
_LARGEST_FILE = 500 * 10**9
_SPOOLED_FILES = 2
_SMALL_FILES_AT_ONCE = 4
_MOST_CONNECTIONS = 16
# Measured. Xet fills one block of 64 MiB while it packs another, and each connection holds a third.
_LIBRARY_MEMORY = 24 * MIB
_XET_MEMORY = 184 * MIB
_CONNECTION_MEMORY = 72 * MIB
_CAP_FOR_ONE_CONNECTION = 640 * MIB
_INLINE_COPIES = 6  # Receipts, operations and the commit's body, most of them in base 64.


class HubStore(Store):
    """Uploads files to a Hub repo, and publishes them in one commit."""

    lacks: ClassVar[Mapping[Ability, str]] = {
        Ability.MANY_FILES: "This container has too many files for the Hub. Write safetensors there.",
        Ability.IN_PLACE: "This file is not written in order, so it cannot stream to the Hub. Save it, then upload.",
        Ability.AMENDS: "This file gets its checksum last, so it cannot stream to the Hub. Save it, then upload.",
    }

    def __init__(self, destination: Destination, *, single_file: bool) -> None:
        self.label = str(destination.location)
        self._address = address = HubAddress.parse(self.label)
        self._message = message = destination.commit_message
        if message is not None and not (isinstance(message, str) and message.strip()):
            raise RefusedError(f"commit_message: expected some text, found {message!r}.")
        self._overwrite = destination.overwrite
        self._private = destination.private
        self._client = HubClient(address.repo, token=destination.token)
        self._branch_name = address.revision or "main"
        self._single_file = single_file
        folder = address.path.rpartition("/")[0] if single_file else address.path
        prefix = f"{folder}/" if folder else ""
        self._target = uploads.UploadTarget(self._client, self._branch_name, destination.create_pr, prefix)
        self._committer = Committer(self._client, prefix, self.label)
        self._draft: DraftPullRequest | None = None
        self._connections = 1
        self._origin: Mapping[str, str] = {}
        self._inputs: set[tuple[str, str, str]] = set()
        """The repo, commit and path of what the job reads."""
        self._card: ByteSource | None = None
        self._amendment: Amendment = lambda folder: {}
        self._repos_to_keep_private: Collection[str] = ()
        """The input repos that the output may name only because the destination is private."""
        self._init_local_state()

    def _init_local_state(self) -> None:
        """Sets up the state that is not pickled, since it belongs to this process and machine."""
        self._streams = uploads.can_stream()
        self._slots = UploadSlots(1 if self._streams else _SPOOLED_FILES)
        self._small_slots = UploadSlots(_SMALL_FILES_AT_ONCE)
        self._held = contextlib.ExitStack()
        self._lock: FolderLock | None = None
        self.address = json.dumps([self._client.endpoint, self._client.repo, self._branch_name, self._address.path])
        self._folder = scratch.scratch_root() / hashlib.sha256(self.address.encode()).hexdigest()[:24]
        self.kept_at = f"the Hub's storage, for about a day, with its journal in {self._folder}"

    def __getstate__(self) -> dict[str, Any]:
        needed_to_upload = ("label", "_address", "_client", "_branch_name", "_target", "_connections")
        return {name: vars(self)[name] for name in needed_to_upload}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._init_local_state()

    def private_repos(self, inputs: Iterable[str], mentioned: Iterable[str]) -> set[str]:
        if constants.is_offline_mode():  # `check` refuses.
            return set()
        inputs = set(inputs)
        private = access.is_private(self._client, self.label)
        if self._private if private is None else private:
            self._repos_to_keep_private = inputs
            return set()
        hidden = self._private_among(inputs)
        if hidden and self._private:
            raise RefusedError(
                f"{self.label} is public, and this job reads the private {some(sorted(hidden))}. To publish the "
                "result all the same, pass private=False (--no-private). Otherwise write to a private repo."
            )
        # A name that the Hub does not know may be any text, so it stays.
        return hidden | {repo for repo in set(mentioned).difference(inputs) if self._is_private(repo)}

    def keeps(self, paths: Collection[str]) -> Collection[str]:
        if self._overwrite or constants.is_offline_mode() or not any(map(is_documentation, paths)):
            return ()
        branch = self._fetch_branch()
        # A new branch replaces nothing. With weights there, the job is refused, or they are its own.
        if not branch.exists or branch.weights(paths):
            return ()
        kept = [path for path in paths if path in branch.files and is_documentation(path)]
        if CARD in kept:
            self._card = None
        return kept

    def side_files(
        self, files: Mapping[str, ByteSource], origin: Mapping[str, str], *, has_new_card: bool
    ) -> Mapping[str, ByteSource]:
        self._origin = origin
        if self._single_file:  # It goes beside whatever the repo holds, its card included.
            return files
        if "repo" in origin:
            folder = f"{origin.get('subfolder', '')}/".lstrip("/")
            self._inputs.add((origin["repo"].lower(), origin["revision"], folder))
            if origin["repo"].lower() != self._client.repo.lower() and not has_new_card:
                files = {**files, CARD: with_base_model(files.get(CARD), origin["repo"])}
        self._card = files.get(CARD)
        return files

    def publish_with(self, amendment: Amendment) -> None:
        self._amendment = amendment

    def protect_inputs(self, sources: Iterable[ByteSource]) -> None:
        files = filter(None, map(_on_hub, sources))
        self._inputs |= {(file.client.repo.lower(), file.snapshot.commit, file.path) for file in files}

    def scale_to(self, memory: int) -> None:
        # Connections get half of what the cap has beyond the needs of the first.
        further = (memory - _CAP_FOR_ONE_CONNECTION) // (2 * _CONNECTION_MEMORY)
        self._connections = max(1, min(_MOST_CONNECTIONS, 1 + further))

    def needs(self, sizes: Mapping[str, int]) -> StoreNeeds:
        large = sorted(size for path, size in sizes.items() if not _is_small(path, size))
        memory = _LIBRARY_MEMORY + _INLINE_COPIES * (sum(sizes.values()) - sum(large))
        if not self._streams:
            return StoreNeeds(memory, disk=sum(large[-_SPOOLED_FILES:]))
        spare = (self._connections - 1) * _CONNECTION_MEMORY
        return StoreNeeds(memory + ordering.MEMORY + _XET_MEMORY + _CONNECTION_MEMORY + spare, spare=spare)

    def check(self, inputs: Sequence[Path], contents: Contents) -> None:
        self._refuse_offline()
        self._output = contents.sizes.keys()
        self._refuse_too_large(contents.sizes)
        branch = self._fetch_branch()
        repo_exists = branch.commit is not None
        access.refuse_unwritable(self._client, self.label, repo_exists=repo_exists, create_pr=self._target.create_pr)
        if branch.exists:
            access.refuse_fixed_revision(self._client, self._branch_name, self.label)
        elif (self._target.create_pr and self._branch_name != "main") or self._branch_name.startswith("refs/"):
            raise RefusedError(f"{self.label}: the repo has no such branch or pull request to add to.")
        # After a commit that may have landed, the model may be our own. `recover` looks.
        if not Journal(FileLog(self._folder)).publishing:
            self._refuse_occupied(branch)
        beside = self._amendment(branch.as_folder())
        self._refuse_bad_card(MemorySource(beside[CARD]) if CARD in beside else self._card)

    def warnings(self, contents: Contents) -> list[str]:
        if not constants.is_offline_mode():
            with contextlib.suppress(RefusedError):  # `check` gives the refusal in its turn.
                return access.quota_warnings(
                    self._client, sum(contents.sizes.values()), private_if_new=self._private, label=self.label
                )
        return []

    def check_access(self, mark: str) -> None:
        access.refuse_unwritable(self._client, self.label, repo_exists=True, create_pr=self._target.create_pr)

    def claim(self, job: str | None, contents: Contents) -> Journal:
        with writing_to(self._folder):
            self._lock = FolderLock(self._folder, self.label)
            self._journal = Journal(FileLog(self._folder))
            shutil.rmtree(self._folder / "xet", ignore_errors=True)
        self._hide_progress_bars()
        self._branch = self._fetch_branch()
        return self._journal

    def holds(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        branch = self._fetch_branch()
        return (
            self.label if branch.exists and all(map(_can_be_committed, receipts)) and branch.holds(receipts) else None
        )

    def recover(self, receipts: Sequence[Receipt], contents: Contents) -> str | None:
        if not self._target.create_pr:
            return self.holds(receipts, contents)
        notes = HubNotes.read(self._folder)
        # A pull request that holds the uploads is found again by its number, and may have more to do.
        if not receipts or not all(map(_can_be_committed, receipts)) or (notes and notes.pull_request):
            return None
        number = self._committer.find_pull_request(Changes(receipts))
        return self._committer.address_of(number) if number else None

    def surviving(self, receipts: Sequence[Receipt], contents: Contents) -> list[Receipt]:
        """Creates the Hub repo if needed, and picks those of an interrupted run's uploads that the Hub still has."""
        if not self._is_own_empty_branch():
            self._refuse_occupied(self._branch)
        if self._branch.commit is None:
            self._create_repo()
            receipts = []
        self._refuse_exposure()
        if not self._branch.exists:
            self._target = dataclasses.replace(self._target, revision="main")
        sound = [receipt for receipt in receipts if _can_be_committed(receipt)]
        unlisted = self._target.unknown_to_lfs(sound, self.label)
        dropped = {receipt.path for receipt in unlisted if not self._target.is_in_xet(receipt, self.label)}
        return [receipt for receipt in sound if receipt.path not in dropped]

    def prepare(self, kept: Sequence[Receipt], contents: Contents) -> None:
        self._draft = draft = DraftPullRequest(self._committer, self._branch, self._folder, self._journal.job)
        self._held.callback(draft.stop)
        self._publisher = Publisher(
            self._committer,
            draft,
            self._branch,
            self.label,
            create_pr=self._target.create_pr,
            overwrite=self._overwrite,
            documents=lambda branch: self._put_all(self._amendment(branch.as_folder())),
        )
        draft.add(kept)

    def preserve(self, receipt: Receipt) -> None:
        assert self._draft is not None
        self._draft.add([receipt])

    def copy_on_server(self, path: str, source: ByteSource) -> Receipt | None:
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
                with parsing_answer(file.label):
                    if self._client.call(f"{file.client.api}/lfs-files/duplicate", file.label, request).get("failed"):
                        return None
            except LazyCkptError:  # Another storage region, say. The bytes can still pass through here.
                return None
        return Receipt(path, file.size, None, {"sha256": file.entry.sha256, "flags": uploads.UPLOADED})

    def create(self, path: str, size: int) -> Sink:
        """Opens an output file for uploading to the Hub. It blocks while too many other files are being uploaded."""
        small = _is_small(path, size)

        def make_sink(release: Callable[[], None]) -> Sink:
            if small or not self._streams:
                return uploads.SpoolSink(self._target, path, size, release, in_memory=small)
            with writing_to(self._folder):
                (self._folder / "xet").mkdir(parents=True, exist_ok=True)
            return uploads.XetSink(self._target, path, size, release, self._connections, f"{self._folder}/xet")

        return (self._small_slots if small else self._slots).open_sink(make_sink)

    def publish(self, receipts: Sequence[Receipt]) -> str:
        message = self._message or f"Convert {self._origin.get('repo', 'a checkpoint')} with lazyckpt"
        self._refuse_exposure()
        self._journal.mark_publishing()
        try:
            return self._publisher.publish(receipts, message)
        except library.RejectedError as error:
            raise self._explain(error, receipts) from None

    def release(self, *, published: bool, keep_progress: bool) -> None:
        self._held.close()
        if self._lock is None or not self._lock.is_held:
            return
        # A journal is kept even after a refusal: it is small, and the cause may be an expired token.
        resumable = not hasattr(self, "_journal") or self._journal.has_progress
        # The next job closes a pull request that it cannot use.
        has_pull_request = self._draft is not None and self._draft.notes.pull_request is not None
        if (resumable or has_pull_request) and not published:
            shutil.rmtree(self._folder / "xet", ignore_errors=True)
        else:
            self._lock.delete_folder()
        self._lock.release()
        self._lock = None

    def published(self) -> Folder:
        self._refuse_offline()
        branch = self._fetch_branch()
        return (branch if branch.exists else self._committer.tree_at(None)).as_folder()

    def amend(self, amendment: Amendment) -> None:
        self._refuse_offline()
        with self._held:
            self._hide_progress_bars()
            branch = self._fetch_branch()
            if not branch.exists:
                raise RefusedError(f"{self.label} does not exist, or your token may not see it.")
            for rounds_left in reversed(range(MOST_ROUNDS)):
                try:
                    self._commit_small_files(amendment(branch.as_folder()), branch)
                    break
                except library.RejectedError:  # Someone may have committed meanwhile.
                    before, branch = branch, self._fetch_branch()
                    if branch.commit == before.commit or not rounds_left:
                        raise

    def _commit_small_files(self, files: Mapping[str, bytes], branch: Branch) -> None:
        if not files:
            return
        self._refuse_bad_card(MemorySource(files[CARD]) if CARD in files else None)
        send = self._committer.open_pull_request if self._target.create_pr else self._committer.commit
        send(Changes(self._put_all(files)), branch.name, branch.commit, self._message or "Update the model card")

    def _put_all(self, files: Mapping[str, bytes]) -> list[Receipt]:
        return [self.put(path, data) for path, data in files.items()]

    def _hide_progress_bars(self) -> None:
        if not are_progress_bars_disabled():  # The library's would tear through the job's own.
            disable_progress_bars()
            self._held.callback(enable_progress_bars)

    def _refuse_offline(self) -> None:
        if constants.is_offline_mode():
            raise RefusedError(f"Offline mode is on, so {self.label} cannot be written. Unset HF_HUB_OFFLINE.")

    def _refuse_bad_card(self, card: ByteSource | None) -> None:
        if card and card.size <= _LARGEST_INLINE and not self._target.prefix:
            access.refuse_bad_card(self._client, card, self.label)

    def _is_private(self, repo: str) -> bool | None:
        try:
            return access.is_private(HubClient(repo, token=self._client.token), repo)
        except RefusedError:  # Anyone may ask about a public repo.
            return True

    def _private_among(self, inputs: Iterable[str]) -> set[str]:
        """The repos among `inputs` that are private, or that this token cannot see."""
        return {repo for repo in inputs if self._is_private(repo) is not False}

    def _refuse_exposure(self) -> None:
        """Stops a job with private inputs if its destination has become public since it was planned."""
        is_public = self._repos_to_keep_private and access.is_private(self._client, self.label) is False
        if is_public and (exposed := self._private_among(self._repos_to_keep_private)):
            raise JobError(
                f"{self.label} has become public, and this job reads the private {some(sorted(exposed))}, so nothing "
                "was published. Make it private again, or run the job with private=False (--no-private)."
            )

    def _refuse_too_large(self, sizes: Mapping[str, int]) -> None:
        if oversized := [path for path, size in sizes.items() if size > _LARGEST_FILE]:
            raise RefusedError(f"The Hub takes files of up to 500 GB, and {some(oversized)} is larger.")
        needed = self.needs(sizes).disk
        free = scratch.free_bytes()
        if needed > free:
            raise RefusedError(
                f"Without Xet, shards wait in {scratch.scratch_root()}: that needs {format_size(needed)}, and "
                f"{format_size(free)} is free. Lower max_shard_size, or point HF_ASSETS_CACHE at another disk."
            )

    def _is_own_empty_branch(self) -> bool:
        """Whether an interrupted run of this job created the branch, and committed nothing to it."""
        if not self._journal.publishing or self._branch_name == "main":
            return False
        return self._branch.commit == self._client.head_of("main")

    def _create_repo(self) -> None:
        repo = self._client.repo
        library.call(self._client, self.label, lambda api: api.create_repo(repo, private=self._private, exist_ok=True))
        self._branch = self._fetch_branch()
        self._refuse_occupied(self._branch)

    def _fetch_branch(self) -> Branch:
        return self._committer.fetch_branch(self._branch_name)

    def _refuse_occupied(self, branch: Branch) -> None:
        if not branch.exists:
            return
        is_source = any(
            (repo, commit) == (self._client.repo.lower(), branch.commit) and self._replaces(path)
            for repo, commit, path in self._inputs
        )
        # Another branch at the source's commit may be replaced, since `main` still holds the source.
        sole = is_source and (self._branch_name == "main" or branch.commit != self._client.head_of("main"))
        if sole and not self._target.create_pr:
            raise RefusedError(
                f"{self.label} is an input of this job. Write to another repo or branch, or open a pull request."
            )
        if not self._overwrite and (weights := branch.weights(self._output)):
            raise OccupiedError(
                f"{self.label} already holds a model ({some(weights)}). "
                "Pass overwrite=True (--overwrite) to replace it, or name another repo or a new branch."
            )
        if self._single_file:
            splits.refuse_wrong_pair(self._output, branch.files.keys, self.label)

    def _replaces(self, path: str) -> bool:
        prefix = self._target.prefix
        return path.startswith(prefix) and (not self._single_file or path.removeprefix(prefix) in self._output)

    def _explain(self, error: library.RejectedError, receipts: Sequence[Receipt]) -> JobError:
        if dropped := {receipt.path for receipt in self._target.unknown_to_lfs(receipts, self.label)}:
            kept = [receipt for receipt in self._journal.receipts() if receipt.path not in dropped]
            self._journal.start(self._journal.job, kept, self._journal.description)
            return JobError(
                f"{error} It no longer has {some(sorted(dropped))}. Run the job again to resend only those."
            )
        return error


def _on_hub(source: ByteSource) -> HubFile | None:
    """The Hub file behind a byte source, whether read remotely or from the local cache. None for other sources."""
    if isinstance(source, CachedFile):
        return source.original
    return source if isinstance(source, HubFile) else None


def _is_small(path: str, size: int) -> bool:
    """Whether a file is small enough, and of a type, to be sent inline in a Hub commit without a separate upload."""
    return not size or (size <= _LARGEST_INLINE and not path.endswith(_ALWAYS_LARGE))


def _can_be_committed(receipt: Receipt) -> bool:
    """Whether the saved record of an earlier upload still has all that huggingface_hub needs to commit that file."""
    try:
        return uploads.operation_for(receipt, "").upload_info.size == receipt.size
    except (LookupError, TypeError, ValueError, AttributeError):
        return False

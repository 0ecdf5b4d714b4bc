"""The branch that an output replaces: what it holds, who may write to it, and the one commit that changes it."""

import base64
import contextlib
import hashlib
import re
from collections.abc import Collection, Mapping, Sequence

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from lazyckpt.errors import JobError, LazyCkptError, RefusedError
from lazyckpt.storage.hub import library
from lazyckpt.storage.hub.client import (
    Entry,
    HubClient,
    MissingRepoError,
    MissingRevisionError,
    TransientError,
    retrying,
    understood,
)
from lazyckpt.storage.hub.uploads import operation_for
from lazyckpt.storage.sink import Receipt

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|nemo|distcp)(\.index(\.\w+)?\.json)?"
)
# Left beside other weights, these would change how a loader reads them, or which tokenizer it takes.
_BELONGS_TO_WEIGHTS = re.compile(
    r"(.*/)?((\w+_)?config\.json|(params|lazyckpt|model_index|tokenizer|tekken|added_tokens|special_tokens_map)\.json"
    r"|vocab\.(json|txt)|merges\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.json|.*\.jinja)"
)


class Branch:
    """As it was when this object was made. A new branch is seen as `main`, from which it will start."""

    def __init__(self, client: HubClient, name: str, prefix: str, label: str) -> None:
        self._client = client
        self.name = name
        self._prefix = prefix
        self._label = label
        self.head: str | None = None
        """None if the repo does not exist."""
        self.exists = False
        with contextlib.suppress(MissingRepoError):
            try:
                self.head = client.head_of(name)
                self.exists = True
            except MissingRevisionError:
                self.head = client.head_of("main")
        listing = client.list_files(self.head) if self.head else {}
        self._files: Mapping[str, Entry] = {
            path.removeprefix(prefix): entry for path, entry in listing.items() if path.startswith(prefix)
        }

    @property
    def weights(self) -> list[str]:
        return [path for path in self._files if _WEIGHTS.fullmatch(path)]

    def holds(self, receipts: Collection[Receipt]) -> bool:
        """Whether a commit of exactly these files has already landed."""
        if not self.exists or not receipts or self._stale(receipts):
            return False
        for receipt in receipts:
            if receipt.path == ".gitattributes":  # The Hub adds to that one.
                continue
            if receipt.path not in self._files or not _is_same(receipt, self._files[receipt.path]):
                return False
        return True

    def commit(self, receipts: Sequence[Receipt], message: str, create_pr: bool) -> str | None:
        """Returns the address of the pull request, if one was opened."""
        client = self._client
        repo = self._client.repo

        def send(api: HfApi) -> str | None:
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(operation_for(receipt, self._prefix) for receipt in receipts),
                *(CommitOperationDelete(self._prefix + path, is_folder=False) for path in self._stale(receipts)),
            ]
            return api.create_commit(
                repo,
                operations,
                commit_message=message,
                revision=self.name,
                parent_commit=self.head,
                create_pr=create_pr,
            ).pr_url

        def attempt() -> str | None:
            try:
                return library.call_once(client, f"the commit to {self._label}", send)
            except (TransientError, library.RejectedError) as error:
                # The answer may have been lost after the commit landed.
                if not create_pr and Branch(client, self.name, self._prefix, self._label).holds(receipts):
                    return None
                if create_pr and isinstance(error, TransientError) and not str(error).startswith("HTTP 429"):
                    raise JobError(
                        f"The Hub did not confirm the pull request to {self._label} ({error}). "
                        "If the repo does not show it, run the job again: finished files are not sent twice."
                    ) from None
                raise

        if not self.exists:
            library.call(
                client,
                self._label,
                lambda api: api.create_branch(repo, branch=self.name, revision=self.head, exist_ok=True),
            )
        try:
            return retrying(attempt, self._label)
        except LazyCkptError:
            if not self.exists:  # Under its new name, it would pass off the model of `main` as the output.
                with contextlib.suppress(LazyCkptError):
                    if client.head_of(self.name) == self.head:
                        library.call(client, self._label, lambda api: api.delete_branch(repo, branch=self.name))
            raise

    def _stale(self, receipts: Collection[Receipt]) -> list[str]:
        """The files of the old model that the output does not replace, and that the commit deletes."""
        if not self.weights:
            return []
        old = {*self.weights, *filter(_BELONGS_TO_WEIGHTS.fullmatch, self._files)}
        return sorted(old - {receipt.path for receipt in receipts})


def refuse_unwritable(client: HubClient, label: str, repo_exists: bool, create_pr: bool) -> None:
    if "authorization" not in client.headers:
        raise RefusedError(f"Writing to {label} needs a token. Log in with `hf auth login`, or set HF_TOKEN.")
    if repo_exists and not create_pr:
        retrying(lambda: _ask_for_write_access(client, label), label)
    else:
        _refuse_weak_token(client, label, repo_exists)


def _ask_for_write_access(client: HubClient, label: str) -> None:
    with client.stream("GET", f"{client.api}/auth-check/write") as response:
        if response.status == 403:
            raise RefusedError(
                f"Your token may not write to {label}. Use one with write access, "
                "or open a pull request with create_pr (--create-pr)."
            )
        client.raise_for_status(response.status, response.headers, label)


def _refuse_weak_token(client: HubClient, label: str, repo_exists: bool) -> None:
    """For a new repo or a pull request, where there is no access to ask about yet."""
    with understood(label):
        user = client.call(f"{client.endpoint}/api/whoami-v2", label)
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        own = {user["name"].lower(), *(organisation["name"].lower() for organisation in user.get("orgs", ()))}
    if role == "read":
        raise RefusedError(f"Your token is read-only, so it may not write to {label}. Use one with write access.")
    # A fine-grained token need not list its organisations; creating the repo settles that, still before any work.
    if not repo_exists and role != "fineGrained" and client.repo.partition("/")[0].lower() not in own:
        raise RefusedError(
            f"{label} does not exist, and your token can create repos only under {', '.join(sorted(own))}."
        )


def refuse_fixed_revision(client: HubClient, name: str, label: str) -> None:
    """A tag or a commit can be read like a branch, but committing to it would fail only at the very end."""
    if name == "main" or name.startswith("refs/pr/"):
        return
    with understood(label):
        branches = [branch["name"] for branch in client.call(f"{client.api}/refs", label)["branches"]]
    if name not in branches:
        raise RefusedError(f"{label}: {name} is a tag or a commit, which cannot change. Name a branch.")


def _is_same(receipt: Receipt, entry: Entry) -> bool:
    if "sha256" in receipt.details:
        return bool(entry.sha256 == receipt.details["sha256"])
    content = base64.b64decode(receipt.details["content"])
    # Git hashes a file behind this header: https://git-scm.com/book/en/v2/Git-Internals-Git-Objects.
    blob = b"blob %d\0%b" % (len(content), content)
    return entry.git_hash in (hashlib.sha1(blob, usedforsecurity=False).hexdigest(), hashlib.sha256(blob).hexdigest())

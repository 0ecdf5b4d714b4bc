"""Makes commits and pull requests exactly once, though one whose answer was lost may have landed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from lazyckpt.errors import LazyCkptError
from lazyckpt.storage.hub import library
from lazyckpt.storage.hub.branch import Branch, Tree
from lazyckpt.storage.hub.client import HubClient, Result, TransientError, parsing_answer
from lazyckpt.storage.hub.uploads import operation_for
from lazyckpt.storage.sink import Receipt

MOST_FILES = 100
"""The most files in one commit, as https://huggingface.co/docs/hub/storage-limits advises."""
_LANDING_SECONDS = 90.0  # How long a commit may go on after its request has timed out.
_RECENT_PULL_REQUESTS = 10
_LONGEST_TITLE = 200


class Changes(NamedTuple):
    """The files that a commit adds and deletes."""

    added: Sequence[Receipt]
    deleted: Sequence[str] = ()

    @property
    def size(self) -> int:
        return len(self.added) + len(self.deleted)

    def are_in(self, tree: Tree) -> bool:
        has_added = not self.added or tree.holds(self.added)
        return has_added and tree.files.keys().isdisjoint(self.deleted)

    def in_batches(self) -> list["Changes"]:
        """Splits the changes into commits. Deletions go first, so new weights never lie beside an old config."""
        batches = [Changes((), self.deleted[start : start + MOST_FILES]) for start in _starts(self.deleted)]
        return batches + [Changes(self.added[start : start + MOST_FILES]) for start in _starts(self.added)]


def _starts(items: Sequence[object]) -> range:
    return range(0, len(items), MOST_FILES)


def pull_request_ref(number: int) -> str:
    return f"refs/pr/{number}"


class Committer:
    """Commits to the files beneath `prefix` of a repo, and manages its branches and pull requests."""

    def __init__(self, client: HubClient, prefix: str, label: str) -> None:
        self._client = client
        self._prefix = prefix
        self._label = label

    def fetch_branch(self, revision: str) -> Branch:
        return Branch(self._client, revision, self._prefix)

    def tree_at(self, commit: str | None) -> Tree:
        return Tree(self._client, commit, self._prefix)

    def commit(self, changes: Changes, revision: str, parent: str | None, message: str) -> str:
        """Commits the changes, and returns the new head. It is rejected if the branch has moved from `parent`."""

        def find() -> str | None:
            branch = self.fetch_branch(revision)
            return branch.commit if branch.commit != parent and changes.are_in(branch) else None

        return self._do_once(lambda api: self._send(api, changes, revision, parent, message, create_pr=False)[0], find)

    def open_pull_request(self, changes: Changes, target: str, parent: str | None, title: str) -> int:
        """Opens a pull request with the changes, and returns its number."""
        earlier = max(self._pull_requests(), default=0)

        def send(api: HfApi) -> int:
            _, number = self._send(api, changes, target, parent, title, create_pr=True)
            return number

        # No parent commit stops a second one, so the first gets time to show up.
        return self._do_once(send, lambda: self.find_pull_request(changes, after=earlier), _LANDING_SECONDS)

    def find_pull_request(self, changes: Changes, after: int = 0) -> int | None:
        """The number of a recent pull request that holds these changes, or None."""
        heads = self._pull_requests()
        for number in sorted(heads, reverse=True)[:_RECENT_PULL_REQUESTS]:
            if number > after and changes.are_in(self.tree_at(heads[number])):
                return number
        return None

    def status_of(self, number: int) -> str:
        """A pull request's status: `draft`, `open`, `merged` or `closed`."""
        with parsing_answer(self._label):
            return str(self._client.call(f"{self._client.api}/discussions/{number}", self._label)["status"])

    def offer(self, number: int, title: str) -> None:
        """Gives a draft pull request its final title, and marks it as ready."""
        repo = self._client.repo
        with contextlib.suppress(library.RejectedError):  # The Hub is stricter with titles than with messages.
            self._call(lambda api: api.rename_discussion(repo, number, title[:_LONGEST_TITLE]))
        if self.status_of(number) == "draft":
            self._call(lambda api: api.change_discussion_status(repo, number, "open"))

    def merge(self, number: int) -> None:
        def send(api: HfApi) -> bool:
            api.merge_pull_request(self._client.repo, number)
            return True

        self._do_once(send, lambda: self.status_of(number) == "merged" or None)

    def close(self, number: int) -> None:
        """Closes a pull request. A failure is ignored, since one that stays open does no harm."""
        with contextlib.suppress(LazyCkptError):
            self._call(lambda api: api.change_discussion_status(self._client.repo, number, "closed"))

    def create_branch(self, name: str, commit: str | None) -> None:
        self._call(lambda api: api.create_branch(self._client.repo, branch=name, revision=commit, exist_ok=True))

    def delete_branch_at(self, name: str, commit: str | None) -> None:
        """Deletes a Hub branch if its head is still `commit`. A failure is ignored."""
        with contextlib.suppress(LazyCkptError):
            if self._client.head_of(name) == commit:
                self._call(lambda api: api.delete_branch(self._client.repo, branch=name))

    def address_of(self, number: int) -> str:
        return f"{self._client.endpoint}/{self._client.repo}/discussions/{number}"

    def _call(self, action: Callable[[HfApi], Result]) -> Result:
        return library.call(self._client, self._label, action)

    def _do_once(
        self, send: Callable[[HfApi], Result], find: Callable[[], Result | None], landing_seconds: float = 0.0
    ) -> Result:
        """Retries the Hub request `send`, but first calls `find` to see whether a failed attempt took effect."""
        may_have_landed = False

        def attempt() -> Result:
            nonlocal may_have_landed
            if may_have_landed and (found := find()):
                return found
            try:
                return library.call_once(self._client, f"the commit to {self._label}", send)
            except library.RejectedError:
                if may_have_landed and (found := find()):  # It landed late, and is what stood in the way.
                    return found
                raise
            except TransientError as error:
                may_have_landed = True
                if found := find():
                    return found
                error.wait = max(error.wait or 0, landing_seconds) or None
                raise

        return self._client.retrying(attempt, self._label)

    def _send(
        self, api: HfApi, changes: Changes, revision: str, parent: str | None, message: str, *, create_pr: bool
    ) -> tuple[str, int]:
        """Makes one commit request. Returns the new commit, and the number of its pull request or 0."""
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(operation_for(receipt, self._prefix) for receipt in changes.added),
            *(CommitOperationDelete(self._prefix + path, is_folder=False) for path in changes.deleted),
        ]
        commit = api.create_commit(
            self._client.repo,
            operations,
            commit_message=message,
            revision=revision,
            parent_commit=parent,
            create_pr=create_pr,
        )
        return commit.oid, commit.pr_num or 0

    def _pull_requests(self) -> dict[int, str]:
        """The head commit of each pull request, by its number."""
        with parsing_answer(self._label):
            refs = self._client.call(f"{self._client.api}/refs?include_prs=1", self._label)["pullRequests"]
            return {int(ref["ref"].rpartition("/")[2]): ref["targetCommit"] for ref in refs}

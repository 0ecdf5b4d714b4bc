"""Publishes an output to a branch in one atomic step, while others may be committing to it too."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lazyckpt.errors import JobError, LazyCkptError, RefusedError, some
from lazyckpt.storage.hub import commits, library
from lazyckpt.storage.hub.branch import Branch, Tree, is_documentation
from lazyckpt.storage.hub.commits import Changes, Committer, pull_request_ref
from lazyckpt.storage.hub.pull_request import DraftPullRequest
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.store import SupersededError

MOST_ROUNDS = 10


@dataclass
class Publisher:
    """Makes a job's uploaded files visible on a Hub branch, in one commit or one merge of a pull request."""

    committer: Committer
    draft: DraftPullRequest
    branch: Branch
    label: str
    create_pr: bool
    overwrite: bool
    documents: Callable[[Branch], Sequence[Receipt]]
    """Uploads the small files that go with the output, such as a card that depends on what the branch holds."""

    def publish(self, receipts: Sequence[Receipt], message: str) -> str:
        """Commits the uploaded files, and returns their location. Fails if others changed the model meanwhile."""
        self.draft.stop()
        output = {receipt.path for receipt in receipts}
        for _ in range(MOST_ROUNDS):
            self._refresh_branch(output)
            if self.branch.exists and not self.overwrite and (kept := self.branch.differing_documentation(receipts)):
                raise SupersededError(kept, is_news=False)
            try:
                return self._attempt([*receipts, *self.documents(self.branch)], output, message)
            except library.RejectedError:
                if not self.branch.exists or self.committer.fetch_branch(self.branch.name).commit == self.branch.commit:
                    raise
        raise JobError(
            f"{self.label} got a new commit each time that this job tried its own. "
            "Run the job again when it is quiet: finished files are not sent twice."
        )

    def _refresh_branch(self, output: Collection[str]) -> None:
        """Fetches the branch again, and fails if others have changed the model since the job began."""
        before = self.branch
        now = self.committer.fetch_branch(before.name)
        if now.exists and not before.exists and now.commit != before.commit:
            raise self._changed("it has been created")
        self.branch = now
        if not now.exists:
            return
        if changed := now.changes_since(before):
            of_the_model = {*output, *before.model_files(output), *now.model_files(output)}
            if clashes := sorted(path for path in changed & of_the_model if not is_documentation(path)):
                raise self._changed(some(clashes))
        edited = now.changes_since(self._first_seen(before)).intersection(output)
        if superseded := sorted(filter(is_documentation, edited)):
            raise SupersededError(superseded)

    def _first_seen(self, otherwise: Tree) -> Tree:
        """The Hub branch's file listing from when the job first started, before any resume, or else `otherwise`."""
        commit = self.draft.notes.began_at
        if commit is None:
            return otherwise
        if commit == self.branch.commit:
            return self.branch
        try:
            return self.committer.tree_at(commit)
        except RefusedError:  # The history has been squashed.
            return otherwise

    def _attempt(self, receipts: Sequence[Receipt], output: Collection[str], message: str) -> str:
        branch = self.branch
        changes = Changes(receipts, branch.stale(output))
        # The Hub cannot merge one pull request into another.
        is_too_large = changes.size > commits.MOST_FILES and not branch.name.startswith("refs/")
        is_half_offered = self.create_pr and self.draft.notes.pull_request is not None
        if (is_too_large or is_half_offered) and (number := self.draft.complete(receipts, branch)):
            return self._release(number, message)
        location = self._commit_whole(changes, message)
        self.draft.close()
        return location

    def _release(self, number: int, message: str) -> str:
        """Publishes the pull request that holds the output: merges it, offers it for review, or branches from it."""
        committer = self.committer
        if not self.branch.exists:
            head = committer.fetch_branch(pull_request_ref(number)).commit
            committer.create_branch(self.branch.name, head)
            if committer.fetch_branch(self.branch.name).commit != head:
                raise self._changed("it has been created")
            self.draft.close()
            return self.label
        committer.offer(number, message)
        if self.create_pr:
            return committer.address_of(number)
        committer.merge(number)
        return self.label

    def _commit_whole(self, changes: Changes, message: str) -> str:
        committer = self.committer
        branch = self.branch
        if self.create_pr:
            return committer.address_of(committer.open_pull_request(changes, branch.name, branch.commit, message))
        if not branch.exists:
            committer.create_branch(branch.name, branch.commit)
        try:
            committer.commit(changes, branch.name, branch.commit, message)
        except LazyCkptError:
            if not branch.exists:  # Under its new name, it would pass off the model of `main` as the output.
                committer.delete_branch_at(branch.name, branch.commit)
            raise
        return self.label

    def _changed(self, what: str) -> JobError:
        return JobError(
            f"{self.label} changed while this job ran ({what}), so nothing was committed to it. "
            "Look at that change, then run the job again: finished files are not sent twice."
        )

"""What the loopback Hub stores."""

import hashlib
import os
from dataclasses import dataclass, field

_LARGE_SUFFIXES, _LARGE_SIZE = (".safetensors", ".bin", ".pt", ".nemo"), 10 * 2**20


def is_large(path, size):
    return path.endswith(_LARGE_SUFFIXES) or size > _LARGE_SIZE


class Blob:
    """A file's content. `data` is None where the Hub discards uploads."""

    def __init__(self, data, large, size=None, sha256=None):
        self.data, self.large, self.size = data, large, len(data) if size is None else size
        self.sha256 = sha256 or hashlib.sha256(data).hexdigest()
        self.git_hash = self.sha256[:40] if large else hashlib.sha1(b"blob %d\0%b" % (self.size, data)).hexdigest()

    def send(self, connection, start, stop):
        connection.sendall(memoryview(self.data)[start:stop])


@dataclass
class PullRequest:
    title: str
    target: str
    base: str
    status: str = "open"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    commits: dict = field(default_factory=dict)
    """Each commit's files, by path."""
    branches: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    pull_requests: dict = field(default_factory=dict)
    takes_pull_requests: bool = True
    messages: list = field(default_factory=list)
    objects: dict = field(default_factory=dict)
    """Large files by SHA-256, committed or not."""

    def resolve(self, revision):
        return (
            self.branches.get(revision) or self.tags.get(revision) or (revision if revision in self.commits else None)
        )

    def commit(self, branch, files, message):
        commit = os.urandom(20).hex()
        self.commits[commit] = files
        self.objects |= {blob.sha256: blob for blob in files.values() if blob.large}
        self.branches[branch] = commit
        self.messages.append(message)
        return commit

    def drop_uncommitted(self, count=None):
        used = {blob.sha256 for files in self.commits.values() for blob in files.values()}
        for sha256 in [sha256 for sha256 in self.objects if sha256 not in used][:count]:
            del self.objects[sha256]

"""Tells whether a journal is of this job, and if it is not, what differs."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lazyckpt.errors import some
from lazyckpt.storage.checksum import crc32_of
from lazyckpt.storage.journal import Journal
from lazyckpt.storage.sizes import KIB, MIB
from lazyckpt.storage.source import ByteSource
from lazyckpt.version import __version__

CHECKSUMMED_BYTES = 16 * MIB
"""How many bytes of the smallest inputs every job checksums, so that a rerun can compare their content."""

_OPENING_COST = 64 * KIB  # Opening a file takes about as long as reading this much.

UNREPEATABLE = (
    "a function given to map or apply, tensors in memory, or a chain given as an input, cannot be recognised again"
)


class JobDifference(NamedTuple):
    """Why a job cannot resume an earlier run's output, or which of its input files have new timestamps since."""

    reason: str | None = None
    """Why the two jobs differ, as a clause for a message."""
    touched: Sequence[str] = ()
    """The inputs whose times have changed, and whose content may or may not have."""


@dataclass(frozen=True)
class JobIdentity:
    """A job's fingerprint: the steps, output layout and input files that decide its output's bytes."""

    recipe: str
    layout: str
    inputs: Sequence[ByteSource]
    repeatable: bool = True
    """False for a job that cannot be recognised again, such as one that calls the user's function."""
    decision: Any = None
    """What a step chose by running the model, as plain data. It is recorded, and not compared."""

    @cached_property
    def key(self) -> str | None:
        """A hash of the job's steps, output layout and input files. None if a rerun could not be recognised."""
        facts = [self.recipe, self.layout, *(source.identity for source in self.inputs)]
        return digest_of(facts) if self.repeatable else None

    @cached_property
    def description(self) -> dict[str, Any] | None:
        """The identity as JSON for a journal's first line, with each input's size, digest and perhaps CRC32."""
        if not self.repeatable:
            return None
        checksums = _small_checksums(self.inputs)
        inputs = [
            [source.size, digest_of([source.identity])[:24], checksums.get(position)]
            for position, source in enumerate(self.inputs)
        ]
        description = {"version": __version__, "recipe": self.recipe, "layout": self.layout, "inputs": inputs}
        return description if self.decision is None else {**description, "decision": self.decision}

    def difference_from(self, journal: Journal) -> JobDifference:
        """Checks whether this job may resume the run that wrote `journal`: same version, steps, inputs and shards."""
        if self.description is None:
            return JobDifference(UNREPEATABLE)
        if journal.description is None:
            return JobDifference("the steps, the layout, the lazyckpt version or an input has changed")
        try:
            return self._compare(journal.description, self.description)
        except (LookupError, TypeError, ValueError):
            return JobDifference("the journal is damaged")

    def _compare(self, earlier: Any, own: dict[str, Any]) -> JobDifference:
        if earlier["version"] != own["version"]:
            return JobDifference(f"the earlier run was of lazyckpt {earlier['version']}")
        if earlier["recipe"] != own["recipe"]:
            return JobDifference("the steps, their options or the source's commit have changed")
        if len(earlier["inputs"]) != len(own["inputs"]):
            return JobDifference("the inputs have gained or lost files")

        changed = []
        touched = []
        for source, before, now in zip(self.inputs, earlier["inputs"], own["inputs"], strict=True):
            size_before, identity_before, checksum_before = before
            size, identity, checksum = now
            if identity == identity_before:
                continue
            if size != size_before or source.has_exact_identity:
                changed.append(source.label)
            elif checksum is None or checksum_before is None:
                touched.append(source.label)
            elif checksum != checksum_before:
                changed.append(source.label)
        if changed:
            return JobDifference(f"{some(changed)} changed")
        if earlier["layout"] != own["layout"]:
            return JobDifference("the output has other files, or its tensors are sharded differently")
        return JobDifference(touched=touched)


def digest_of(facts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(fact.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()


def _small_checksums(inputs: Sequence[ByteSource]) -> dict[int, int]:
    """The CRC32s of the smallest local inputs, by their positions."""
    checksums = {}
    remaining = CHECKSUMMED_BYTES
    for position, source in sorted(enumerate(inputs), key=lambda item: item[1].size):
        if not source.is_local_file or source.has_exact_identity:
            continue
        remaining -= source.size + _OPENING_COST
        if remaining < 0:
            break
        checksums[position] = crc32_of(source)
    return checksums

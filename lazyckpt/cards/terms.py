"""The terms that come with one of an output's inputs: its card and its licence files."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from posixpath import basename

from lazyckpt.cards.lineage import hub_id
from lazyckpt.cards.source_card import SourceCard, read_source_card
from lazyckpt.containers.own_files import is_licence
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage.checksum import crc32
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource

_USUAL_FILES = (CARD, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
_LARGEST_LICENCE = 10 * MIB
# Their results have side files of another model, or none.
_NEW_SIDE_FILES = {"like", "extract_lora", "add_draft_head"}


@dataclass(frozen=True)
class Terms:
    """One model's or adapter's card and licence files."""

    card: SourceCard
    licences: Mapping[str, ByteSource]
    repo: str | None
    """Its Hub id, if the output may name it."""
    lies_at_top: bool
    """Whether the card is that of the whole repo, since the model's subfolder has none."""

    @classmethod
    def of(cls, model: Model, redactor: Redactor, copied: Collection[str] = ()) -> "Terms":
        """Of files that a link brings in from outside the model's folder, it reads only those that are `copied`."""
        repo = hub_id(redactor.data(dict(model.origin)))
        files = dict(model.files)
        lies_at_top = False
        # The terms of a file lie beside it, or at the top of its repo. On a disk, what is there may be about anything.
        if repo and _NEW_SIDE_FILES.isdisjoint(step.name for step in model.steps):
            for find in (model.neighbour, model.repo_file):
                if CARD not in files:
                    files = {name: file for name in _USUAL_FILES if (file := find(name))} | files
                    lies_at_top = CARD in files and find is not model.neighbour
        files = {path: file for path, file in files.items() if path in copied or not file.links_outside}
        licences = {path: file for path, file in files.items() if is_licence(path)}
        return cls(read_source_card(files.get(CARD), redactor), licences, repo, lies_at_top)

    @property
    def licence_names(self) -> list[str]:
        """The licences that the card's metadata states."""
        stated = self.card.metadata.get("license_name") or self.card.metadata.get("license") or []
        return [str(name) for name in (stated if isinstance(stated, list) else [stated])]


def merged_in(model: Model) -> Iterator[Model]:
    """Yields the other models and adapters whose weights went into a model, and theirs in turn."""
    for other in (other for step in model.steps for other in step.merged_in):
        yield other
        yield from merged_in(other)


def licence_texts(licences: Mapping[str, ByteSource]) -> dict[str, bytes]:
    return {path: file.read(0, file.size) for path, file in licences.items() if file.size <= _LARGEST_LICENCE}


def unique_name(path: str, data: bytes) -> str:
    """A name for a licence file whose own name is taken, or may be, by another model's."""
    return f"source-{crc32(data):08x}-{basename(path)}"

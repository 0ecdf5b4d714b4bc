"""What a card says of a model whatever its format: its bases, its licence and what it is used for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lazyckpt.cards.lineage import Lineage, Recipe, hub_id
from lazyckpt.cards.source_card import SourceCard, read_source_card
from lazyckpt.containers.own_files import is_licence
from lazyckpt.loaders.usage import ModelKind
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.identity import digest_of
from lazyckpt.storage.source import ByteSource

_USUAL_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md")
# Their results have side files of another model, or none.
_NEW_SIDE_FILES = {"like", "extract_lora", "add_draft_head"}


@dataclass(frozen=True)
class Subject:
    """The model that a card is about."""

    lineage: Lineage
    card: SourceCard
    """That of the first base."""
    metadata: Mapping[str, Any]
    """What the new card takes over from it."""
    licences: Mapping[str, ByteSource]
    kind: ModelKind
    keeps_library: bool
    """Whether the weights are in the source's format, so that the library that its card names still reads them."""

    @classmethod
    def of(cls, model: Model, recipe: Recipe, own_repo: str | None) -> "Subject":
        """`own_repo` is the Hub repo that the card goes to, which cannot be its own base."""
        lineage = Lineage.of(model.origin, recipe)
        own = (own_repo or "").lower()
        lineage.bases = [{} if base.get("repo", "").lower() == own else base for base in lineage.bases]
        steps = {step.name for step in model.steps}
        files = dict(model.files)
        if hub_id(model.origin) and CARD not in files and _NEW_SIDE_FILES.isdisjoint(steps):
            # The terms of a single file lie beside it. On a disk, what lies there may be about anything.
            beside = {name: model.neighbour(name) for name in (CARD, *_USUAL_LICENCES)}
            files = {name: file for name, file in beside.items() if file and not file.links_outside} | files
        card = read_source_card(files.get(CARD), Redactor(model.hidden_repos))
        metadata = card.inherited
        kind = ModelKind.of(model)
        if "text_only" in steps:
            metadata["pipeline_tag"] = "text-generation" if kind.generates_text else None
        licences = {path: file for path, file in files.items() if is_licence(path)}
        return cls(lineage, card, metadata, licences, kind, keeps_library=not model.chose_format)

    @property
    def base_ids(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(hub_id, self.lineage.bases))))

    @property
    def quotes_card(self) -> bool:
        """Whether the source's card has to be repeated, since it may hold notices and no link can lead to it."""
        return not hub_id(self.lineage.bases[0]) and bool(self.card.text.strip())

    @property
    def fingerprint(self) -> str:
        """Equal for two builds that one card can describe."""
        adapters = list(map(hub_id, self.lineage.adapters))
        terms = {key: value for key, value in self.metadata.items() if key != "pipeline_tag"}
        return digest_of([repr([self.base_ids, adapters, terms]), ascii(self.card.text) * self.quotes_card])[:16]

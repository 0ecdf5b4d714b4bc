"""What a card says of a model whatever its format: its bases, its licence and what it is used for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lazyckpt.cards.lineage import OWN_REPO, Lineage, Recipe, hub_id
from lazyckpt.cards.source_card import SourceCard
from lazyckpt.cards.terms import Terms, licence_texts, merged_in, unique_name
from lazyckpt.loaders.usage import ModelKind
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.identity import digest_of

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Subject:
    """The model that a card is about."""

    lineage: Lineage
    terms: Terms
    """Those of the first base."""
    other_terms: Sequence[Terms]
    """Those of the models and adapters that were merged into it."""
    metadata: Mapping[str, Any]
    """What the new card takes over from the first base's."""
    licences: Mapping[str, bytes]
    """The licence files of all inputs, by their paths in the output."""
    kind: ModelKind
    keeps_library: bool
    """Whether the weights are in the source's format, so that the library that its card names still reads them."""

    @classmethod
    def of(cls, model: Model, recipe: Recipe, own_repo: str | None) -> "Subject":
        """`own_repo` is the Hub repo that the card goes to, which cannot be its own base."""
        redactor = Redactor(model.hidden_repos)
        terms = Terms.of(model, redactor, copied=model.files)
        others = [Terms.of(other, redactor) for other in merged_in(model)]
        origin = {key: value for key, value in model.origin.items() if key != "subfolder" or not terms.lies_at_top}
        lineage = Lineage.of(origin, recipe)
        if own := (own_repo or "").lower():
            lineage.bases = [OWN_REPO if base.get("repo", "").lower() == own else base for base in lineage.bases]

        metadata = terms.card.inherited
        if any(other.licence_names not in ([], terms.licence_names) for other in others):
            # Which licence such a mixture has is for its publisher to judge.
            metadata = {key: value for key, value in metadata.items() if key not in _LICENCE_KEYS}
        kind = ModelKind.of(model)
        # The task of a whole repo may be that of a pipeline, of which this model is a part.
        is_part = terms.lies_at_top and "pipeline_tag" in metadata
        if is_part or any(step.name == "text_only" for step in model.steps):
            metadata["pipeline_tag"] = "text-generation" if kind.generates_text else None
        licences = licence_texts(terms.licences)
        for other in others:
            theirs = licence_texts(other.licences).items()
            licences |= {unique_name(path, data): data for path, data in theirs if data not in licences.values()}
        return cls(lineage, terms, others, metadata, licences, kind, keeps_library=not model.chose_format)

    def placed_in(self, folder: Folder) -> "Subject":
        """A copy whose licence files have other names where the folder has other terms under theirs."""
        names = {
            path: path if (file := folder.neighbour(path)) is None or file.holds(data) else unique_name(path, data)
            for path, data in self.licences.items()
        }
        metadata = dict(self.metadata)
        if (linked := str(metadata.get("license_link")).removeprefix("./")) in names and names[linked] != linked:
            metadata["license_link"] = names[linked]
        return replace(self, metadata=metadata, licences={names[path]: data for path, data in self.licences.items()})

    @property
    def card(self) -> SourceCard:
        return self.terms.card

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
        terms = {key: value for key, value in self.metadata.items() if key not in ("pipeline_tag", "license_link")}
        return digest_of([repr([self.base_ids, adapters, terms]), ascii(self.card.text) * self.quotes_card])[:16]

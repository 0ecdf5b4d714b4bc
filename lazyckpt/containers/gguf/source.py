"""What a model keeps of the GGUF that it was read from. Every job imports this, so it imports little itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from lazyckpt.errors import RefusedError, some
from lazyckpt.model import ROOT, Component, Dense, Model, Weight, text
from lazyckpt.storage.source import ByteSource

if TYPE_CHECKING:
    from lazyckpt.containers.gguf.header import GgufTensor, Keys
    from lazyckpt.namings.gguf.blueprint import Place

ARCHITECTURE = "general.architecture"
PROVENANCE_KEY = "lazyckpt.provenance"
SCALING_KEY = "lazyckpt.channel_scaling"
TOKENIZER_FILES = (
    *(name for name in text.VOCABULARIES if name != "tekken.json"),
    "merges.txt",
    *(text.TOKENIZER_CONFIG, text.SPECIAL_TOKENS_MAP, text.ADDED_TOKENS, *text.TEMPLATES, text.NAMED_TEMPLATES),
)
"""How the paths start of the files that the `tokenizer.*` keys stand for."""


@dataclass(frozen=True, eq=False)
class GgufSource:
    """The GGUF that a model was read from, kept for writing it again."""

    keys: "Keys"
    tensors: Mapping[str, "GgufTensor"]
    component: Component
    files: Mapping[str, ByteSource]
    """Those that stand for the tokenizer's keys."""
    problem: str | None = None
    """Why the tensors cannot be read as a transformers model."""
    is_damaged: bool = False
    mended_keys: "Keys" = field(default_factory=dict)
    """The keys that take the place of the file's own when it is written anew, as in one of Ollama's."""

    def excerpt_of(self, model: Model) -> tuple[Model, list[str]]:
        """Reduces `model` to the weights that a GGUF can hold, for comparing. Also returns warnings of the rest."""
        from lazyckpt.formats.conventions.gguf import beside_the_root, language_model

        try:
            found = language_model(model.root)
        except RefusedError:  # The comparison then says how the two differ.
            return model, []
        left_out = found.left_out | beside_the_root(model)
        drafting = found.multi_token_weights()
        if drafting and self.component.weights.keys().isdisjoint(map(found.blueprint.name_read_back, drafting)):
            for name in drafting:  # A GGUF is whole without them.
                left_out[found.weights.pop(name).name] = "this one has no multi-token layers"
        # As they are stored, so that a tied head that differs is no reason to refuse a comparison.
        stored = model.root.weights
        named = {
            found.blueprint.name_read_back(name): weight for name, weight in (found.weights | found.in_keys).items()
        }
        weights = [replace(stored.get(weight.name, weight), name=name) for name, weight in named.items()]
        weights = [_without_unused_rows(weight, found.blueprint.places.get(weight.name)) for weight in weights]
        root = model.root
        component = replace(
            Component.of(weights, root.config), scaling=root.scaling, undone_scaling=root.undone_scaling
        )
        reasons = dict.fromkeys(left_out.values())
        names = {why: some(name for name in left_out if left_out[name] == why) for why in reasons}
        warnings = [f"{listed} was not compared. A GGUF leaves it out, as {why}." for why, listed in names.items()]
        return replace(model, components={ROOT: component}), warnings


def _without_unused_rows(weight: Weight, place: "Place | None") -> Weight:
    """Zeroes the rows of a position embedding that a GGUF leaves out, as they are in one that is read back."""
    from lazyckpt.namings.gguf.families.encoders import WithoutFirstRows

    if isinstance(weight, Dense) and place and isinstance(place.arrangement, WithoutFirstRows):
        return Dense(weight.name, place.arrangement.backward(place.arrangement.forward(weight.node)))
    return weight


def unchanged_source(model: Model) -> GgufSource | None:
    """The GGUF that the model was read from, if no step has changed its weights, config or tokenizer."""
    source = model.container
    if not isinstance(source, GgufSource) or len(model.components) > 1 or not has_its_tokenizer(model, source):
        return None
    is_same = model.root.holdings is source.component.holdings and model.root.config is source.component.config
    return source if is_same else None


def has_its_tokenizer(model: Model, source: GgufSource) -> bool:
    """Whether the model's tokenizer files are still those made from the GGUF's keys."""
    paths = {path for path in (*model.files, *source.files) if path.startswith(TOKENIZER_FILES)}
    return all(model.files.get(path) is source.files.get(path) for path in paths)

"""What a model keeps of the GGUF that it was read from. Every job imports this, so it imports little itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lazyckpt.model import Component, Model
from lazyckpt.storage.source import ByteSource

if TYPE_CHECKING:
    from lazyckpt.containers.gguf.header import GgufTensor, Keys

TEMPLATE_FOLDER = "additional_chat_templates/"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", TEMPLATE_FOLDER),
)
"""How the paths start of the files that the `tokenizer.*` keys stand for."""


@dataclass(frozen=True, eq=False)
class GgufSource:
    """What was opened, for writing it again."""

    keys: "Keys"
    tensors: Mapping[str, "GgufTensor"]
    component: Component
    files: Mapping[str, ByteSource]
    """Those that stand for the tokenizer's keys."""
    problem: str | None = None
    """Why the tensors cannot be read as a transformers model."""
    is_damaged: bool = False


def unchanged_source(model: Model) -> GgufSource | None:
    """The GGUF that was opened, if the model still is exactly that."""
    source = model.container
    if not isinstance(source, GgufSource) or len(model.components) > 1 or not has_its_tokenizer(model, source):
        return None
    is_same = model.root.holdings is source.component.holdings and model.root.config is source.component.config
    return source if is_same else None


def has_its_tokenizer(model: Model, source: GgufSource) -> bool:
    paths = {path for path in (*model.files, *source.files) if path.startswith(TOKENIZER_FILES)}
    return all(model.files.get(path) is source.files.get(path) for path in paths)

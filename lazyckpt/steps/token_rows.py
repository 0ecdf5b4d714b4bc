"""The tensors that have a row for each token, and the settings of the config that describe them."""

from collections.abc import Collection
from functools import cached_property

from lazyckpt.architectures import Role, drafts
from lazyckpt.architectures.configs import (
    Config,
    language_path,
    with_dotted,
    with_language_settings,
    with_stated_setting,
)
from lazyckpt.architectures.names import TOKEN_BIAS, TOKEN_COUNTS, can_untie, is_numbered, module_of
from lazyckpt.architectures.sizes import key_stating
from lazyckpt.errors import RefusedError
from lazyckpt.model import Component


class TokenRows:
    """Finds a component's tensors that have a row for each token: embeddings, heads and their biases."""

    def __init__(self, component: Component) -> None:
        self._component = component
        self._modules = component.modules

    @cached_property
    def tables(self) -> dict[str, tuple[str, int]]:
        """Maps each embedding and LM head to the config key for its row count, and its rows beyond that count."""
        config = self._component.config
        path = language_path(config)
        tables = {}
        for name, module in self._matrices.items():
            key, spare = self._modules.facts.rows.get(module, ("", 0))
            key = self._modules.config_key(key)
            if key.removeprefix(path) in TOKEN_COUNTS:
                tables[name] = key, spare
        if tables:
            return tables
        key = key_stating(config, "vocab_size") or f"{path}vocab_size"
        patterns = (drafts.DECODER_EMBEDDING, drafts.DECODER_HEAD)
        return {name: (key, 0) for name in self._matrices if any(pattern.fullmatch(name) for pattern in patterns)}

    @cached_property
    def embedding(self) -> str | None:
        """The name of the input embedding, or failing that of another table with a row for each token."""
        return min(self.tables, key=lambda name: (self._role(name) is not Role.EMBEDDING, len(name)), default=None)

    @property
    def size(self) -> int | None:
        """The vocabulary size, as the embedding's rows give it. None without an embedding."""
        return None if self.embedding is None else self.size_of(self.embedding)

    def config_for(self, size: int, config: Config) -> Config:
        """The config with its vocabulary's size set to `size`, under each key that states it."""
        for key in {self.tables[name][0] for name in self.tables if name in self.axes}:
            config = with_dotted(config, key, size)
        if self._component.setting("vocab_size") == self.size:  # An outer section may repeat it.
            config = with_stated_setting(config, "vocab_size", size)
        return config

    def size_of(self, table: str) -> int:
        _, spare = self.tables[table]
        return self._component.weights[table].shape[0] - spare

    @cached_property
    def axes(self) -> dict[str, int]:
        """Maps each tensor with an entry per token (embedding, LM head, its bias) to its vocabulary axis."""
        axes = {name: 0 for name in self.tables if self.size_of(name) == self.size}
        for name, weight in self._component.weights.items():
            if weight.shape[-1:] == (self.size,) and TOKEN_BIAS.search(name) and not is_numbered(name):
                axes[name] = len(weight.shape) - 1
            elif weight.shape[:1] == (self.size,) and drafts.DRAFT_TABLE.search(name):
                axes[name] = 0
        return axes

    @cached_property
    def _matrices(self) -> dict[str, str]:
        """Maps each 2-D weight outside the numbered layers to its module's name in transformers, less `model.`."""
        modules = self._modules
        found = {}
        for name, weight in self._component.weights.items():
            if len(weight.shape) == 2 and not is_numbered(name):
                found[name] = module_of(modules.short_name(modules.loaded(name).names[0]))
        return found

    def _role(self, name: str) -> Role:
        return self._component.role(self._component.weights[name])


def with_tokens_followed(before: Component, after: Component, changed: Collection[str]) -> tuple[Component, list[str]]:
    """Updates a config's `vocab_size` and tying after an embedding or LM head was replaced. Also returns notes."""
    if not after.config:
        return after, []
    notes = []
    rows = TokenRows(after)
    sizes = {rows.size_of(name) for name in rows.tables}
    if len(sizes) == 1 and rows.size and TokenRows(before).size not in (None, rows.size):
        after = after.with_config(TokenRows(before).config_for(rows.size, after.config))
        notes.append(f"The config now counts {rows.size} tokens.")
    for head, table in after.ties.embeddings.items():
        # With the flag on, some loaders would ignore the head, and others the embedding.
        if head in after.weights and (head in changed or table in changed) and not _are_one(after, head, table):
            if not can_untie(table, head):
                raise RefusedError(f"{head} is tied to {table}, and this model cannot be untied safely. Drop one.")
            after = after.with_config(with_language_settings(after.config or {}, {"tie_word_embeddings": False}))
            notes.append(f"{head} may now differ from {table}, so they are untied.")
    return after, notes


def _are_one(component: Component, head: str, table: str) -> bool:
    tensors = component.tensors
    return head in tensors and tensors[head] is tensors.get(table)

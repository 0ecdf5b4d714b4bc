"""The input embedding and the output head, which may share one weight, and must share one vocabulary."""

from typing import Any

from lazyckpt.architectures import Role
from lazyckpt.architectures.configs import with_language_settings
from lazyckpt.architectures.names import (
    OUTPUT_HEAD,
    TOKEN_EMBEDDING,
    can_untie,
    head_beside,
    is_within_layer,
)
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import same_values
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Component
from lazyckpt.steps.lora.working_copy import WorkingCopy


class Vocabulary:
    """Tracks whether the embedding and the LM head are tied, and how many tokens they have, during a LoRA merge.

    A tied head that is not stored is added for the adapter to change. It is saved only if the adapter unties it.
    """

    def __init__(self, working: WorkingCopy) -> None:
        component = working.component
        self._working = working
        self._embeddings = _find_embeddings(working)
        self._heads = _find_heads(working)
        self._stored_head = bool(self._heads)
        self._tied = bool(self._embeddings) and _is_tied(component, self._embeddings[0], self._heads)
        self._set_apart = False
        if self._tied and not self._heads:
            self._heads = [_head_name(component, self._embeddings[0])]
            working.add_alias(self._heads[0], self._embeddings[0])
        self._original_rows = self._rows()

    @property
    def _members(self) -> list[str]:
        """The names of the tensors with an entry for each token: embeddings, output heads and their biases."""
        members = [*self._embeddings, *self._heads]
        for head in self._heads:
            bias = head.removesuffix("weight") + "bias"
            if bias in self._working.names and self._working.shape(bias):
                members.append(bias)
        return members

    def _rows(self) -> dict[str, int]:
        return {name: self._working.shape(name)[0] for name in self._members}

    def can_resize(self, name: str) -> bool:
        return name in self._original_rows

    def sharing(self, name: str) -> list[str]:
        """The weights tied to `name`: the LM head for the embedding, and the reverse. Empty if it is not tied."""
        group = [*self._embeddings, *self._heads]
        if not self._tied or name not in group:
            return []
        return [other for other in group if other != name]

    def shares_storage(self, name: str) -> bool:
        """Whether a weight and those tied to it really become one tensor when transformers loads them.

        transformers ignores the flag where a stored head differs from the embedding, which only values can show.
        """
        if not self._stored_head or not self.sharing(name):
            return True
        embedding = self._working.dense.get(self._embeddings[0])
        head = self._working.dense.get(self._heads[0])
        if embedding is None or head is None:  # One is quantized, and so was never shared.
            return False
        return _same_bytes(embedding, head) or same_values(embedding, head)

    def tied_embedding(self, name: str) -> str | None:
        """The name of the input embedding, if `name` is an output head that is tied to it."""
        if self._tied and name in self._heads:
            return self._embeddings[0]
        return None

    @property
    def changed(self) -> bool:
        """Whether the merge has changed an embedding, a head or a head's bias."""
        return any(name in self._working.changed for name in self._members)

    def set_apart(self, name: str) -> None:
        """Records that the adapter changes only one side of a tied embedding and output head, untying them."""
        if self.sharing(name):
            self._set_apart = True

    def settle(self) -> tuple[Component, list[str], bool]:
        """Ends a LoRA merge: stores or removes a tied output head, and updates the config's tying and size.

        Returns the component with that config, notes for the plan, and whether it was resized.
        """
        working = self._working
        notes = []
        settings: dict[str, Any] = {}
        if self._set_apart:
            self._refuse_entangled()
            head = self._heads[0]
            settings["tie_word_embeddings"] = False
            notes.append(f"The adapter sets {head} apart from {self._embeddings[0]}, so they are untied.")
            if not self._stored_head and head not in working.changed:
                working.set(head, working.dense[head], "copied from the embedding")
        elif self._tied and not self._stored_head:
            working.remove_alias(self._heads.pop())

        sizes = self._resizing()
        if sizes:
            old, new = sizes
            settings["vocab_size"] = new
            notes.append(f"The adapter resizes the vocabulary from {old} to {new} tokens.")
        component = working.component
        if settings and component.config is not None:
            component = component.with_config(with_language_settings(component.config, settings))
        return component, notes, sizes is not None

    def _resizing(self) -> tuple[int, int] | None:
        """The old and new vocabulary size, if the adapter changes it. Refuses if embedding and head then differ."""
        before = self._original_rows
        after = self._rows()
        resized = [name for name in after if after[name] != before[name]]
        if not resized:
            return None
        old = before[resized[0]]
        new = after[resized[0]]
        if behind := [name for name in after if before[name] == old and after[name] != new]:
            raise RefusedError(
                f"The adapter resizes {resized[0]} from {old} to {new} tokens, but not {some(behind)}. "
                "Save it with save_embedding_layers=True, or resize the base first."
            )
        return old, new

    def _refuse_entangled(self) -> None:
        """Refuses to untie a model whose `tie_word_embeddings` ties more than embedding and output head."""
        component = self._working.component
        head = self._heads[0]
        if len(self._embeddings) > 1 or not can_untie(self._embeddings[0], head):
            raise RefusedError(
                f"The adapter sets the tied {self._embeddings[0]} and {head} apart, and a "
                f"{component.setting('model_type')} model cannot be untied safely. Serve the adapter unmerged."
            )


def _find_embeddings(working: WorkingCopy) -> list[str]:
    """The names of a language model's token embeddings, told from position embeddings by name and row count."""
    size = working.component.setting("vocab_size")
    outside_layers = [name for name in working.names if not is_within_layer(name)]
    tables = [name for name in outside_layers if working.role(name) is Role.EMBEDDING]
    named = [name for name in tables if TOKEN_EMBEDDING.fullmatch(name)]
    sized = [name for name in tables if working.shape(name)[0] == size]
    both = [name for name in named if name in sized]
    return both or named or sorted(sized, key=len)[:1]


def _find_heads(working: WorkingCopy) -> list[str]:
    """The output heads that the component stores."""
    known = {f"{head}.weight" for head in working.component.architecture.tied_heads}
    named = [name for name in working.names if name in known or OUTPUT_HEAD.fullmatch(name)]
    return [name for name in named if len(working.shape(name)) == 2]


def _is_tied(component: Component, embedding: str, stored_heads: list[str]) -> bool:
    """Whether the config or the files say that the output head is the embedding."""
    if component.config is None or component.config_name != "config.json":
        return False
    if component.ties.is_tied:
        return True
    # Only where neither the config nor the model type's default tells do the files decide.
    if component.setting("tie_word_embeddings") is not None or component.modules.facts.ties or not stored_heads:
        return False
    return _same_bytes(component.tensors.get(embedding), component.tensors.get(stored_heads[0]))


def _same_bytes(first: Node | None, second: Node | None) -> bool:
    """Whether two tensors lie at one place in one file, as a tied weight's two names do in a torch file."""
    if not isinstance(first, Stored) or not isinstance(second, Stored):
        return False
    return first.source is second.source and first.offset == second.offset


def _head_name(component: Component, embedding: str) -> str:
    """The name under which a loader would look for a tied output head, were it stored."""
    return head_beside(embedding) or f"{component.architecture.tied_heads[-1]}.weight"

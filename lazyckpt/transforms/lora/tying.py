"""The input embedding and the output head, which may share one weight, and must share one vocabulary."""

import re
from typing import Any

import numpy as np

from lazyckpt.architectures import Role
from lazyckpt.architectures.configs import with_language_settings
from lazyckpt.architectures.names import CLASS_WITH_HEAD, OUTPUT_HEAD, TOKEN_EMBEDDING, can_untie, head_beside
from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.model import Component
from lazyckpt.storage.sizes import MIB
from lazyckpt.transforms.lora.linear import cut
from lazyckpt.transforms.lora.weights import Weights

_COMPARED_AT_ONCE = 8 * MIB


class Vocabulary:
    """Gives a tied head a name among `weights`, and keeps it there only if the adapter parts it from the embedding."""

    def __init__(self, weights: Weights) -> None:
        self._weights, component = weights, weights.component
        self._embeddings = _find_embeddings(weights)
        named = {f"{head}.weight" for head in component.architecture.tied_heads}
        self._heads = [
            name
            for name in weights.names
            if (name in named or OUTPUT_HEAD.fullmatch(name)) and len(weights.shape(name)) == 2
        ]
        self._stored_head = bool(self._heads)
        self._tied = bool(self._embeddings) and _is_tied(component, self._embeddings[0], self._heads)
        self._as_stored = [weights.dense.get(names[0]) if names else None for names in (self._embeddings, self._heads)]
        self._parted = False
        if self._tied and not self._heads:
            self._heads = [_head_name(component, self._embeddings[0])]
            weights.add_alias(self._heads[0], self._embeddings[0])
        self._rows = {name: weights.shape(name)[0] for name in self._members}

    @property
    def _members(self) -> list[str]:
        """The tensors with a row for each token."""
        biases = (head.removesuffix("weight") + "bias" for head in self._heads)
        return [
            *self._embeddings,
            *self._heads,
            *(bias for bias in biases if bias in self._weights.names and self._weights.shape(bias)),
        ]

    def can_resize(self, name: str) -> bool:
        return name in self._rows

    def sharing(self, name: str) -> list[str]:
        """The other names of the same weight."""
        group = [*self._embeddings, *self._heads] if self._tied else []
        return [other for other in group if other != name] if name in group else []

    def shares_storage(self, name: str) -> bool:
        """Whether `name` and those `sharing` it become one tensor when loaded.

        transformers ignores the flag where a stored head differs from the embedding, which only values can show.
        """
        if not self._stored_head or not self.sharing(name):
            return True
        first, second = self._as_stored
        if first is None or second is None:  # One is quantized, and so was never shared.
            return False
        return _same_bytes(first, second) or _same_values(first, second)

    def leader_of(self, name: str) -> str | None:
        """The embedding, if `name` is a head that is tied to it."""
        return self._embeddings[0] if self._tied and name in self._heads else None

    @property
    def changed(self) -> bool:
        return any(name in self._weights.changed for name in self._members)

    def part(self, name: str) -> None:
        """Notes that this tensor changes on its own."""
        self._parted = self._parted or bool(self.sharing(name))

    def settle(self) -> tuple[Component, list[str], bool]:
        """The component with its config made true, notes on what changed there, and whether it was resized."""
        weights, notes = self._weights, []
        settings: dict[str, Any] = {}
        if self._parted:
            self._refuse_entangled()
            settings["tie_word_embeddings"] = False
            notes.append(f"The adapter sets {self._heads[0]} apart from {self._embeddings[0]}, so they are untied.")
            if not self._stored_head and self._heads[0] not in weights.changed:
                weights.set(self._heads[0], weights.dense[self._heads[0]], "copied from the embedding")
        elif self._tied and not self._stored_head:
            weights.remove_alias(self._heads.pop())

        rows = {name: weights.shape(name)[0] for name in self._members}
        resized = [name for name in rows if rows[name] != self._rows[name]]
        if resized:
            old, new = self._rows[resized[0]], rows[resized[0]]
            if behind := [name for name in rows if self._rows[name] == old and rows[name] != new]:
                raise RefusedError(
                    f"The adapter resizes {resized[0]} from {old} to {new} tokens, but not {some(behind)}. "
                    "Save it with save_embedding_layers=True, or resize the base first."
                )
            settings["vocab_size"] = new
            notes.append(f"The adapter resizes the vocabulary from {old} to {new} tokens.")
        component = weights.component
        if settings and component.config is not None:
            component = component.with_config(with_language_settings(component.config, settings))
        return component, notes, bool(resized)

    def _refuse_entangled(self) -> None:
        component = self._weights.component
        head = self._heads[0]
        if len(self._embeddings) > 1 or not can_untie(self._embeddings[0], head):
            raise RefusedError(
                f"The adapter sets the tied {self._embeddings[0]} and {head} apart, and a "
                f"{component.setting('model_type')} model cannot be untied safely. Serve the adapter unmerged."
            )


def _find_embeddings(weights: Weights) -> list[str]:
    """Those of the language model's tokens, told from other tables by name and by their number of rows."""
    size = weights.component.setting("vocab_size")
    tables = [
        name for name in weights.names if not re.search(r"\.\d+\.", name) and weights.role(name) is Role.EMBEDDING
    ]
    named = [name for name in tables if TOKEN_EMBEDDING.fullmatch(name)]
    sized = [name for name in tables if weights.shape(name)[0] == size]
    return [name for name in named if name in sized] or named or sorted(sized, key=len)[:1]


def _is_tied(component: Component, embedding: str, stored_heads: list[str]) -> bool:
    declared = component.setting("tie_word_embeddings")
    if declared is False or component.config is None or component.config_name != "config.json":
        return False
    if stored_heads:
        return declared is True or _same_bytes(component.tensors.get(embedding), component.tensors.get(stored_heads[0]))
    # Older configs leave the flag out when it is true.
    classes = component.setting("architectures")
    return bool(CLASS_WITH_HEAD.search(str(classes))) if classes else True


def _same_bytes(first: Node | None, second: Node | None) -> bool:
    """A torch file stores a tied weight once, under both names."""
    if not isinstance(first, Stored) or not isinstance(second, Stored):
        return False
    return first.source is second.source and first.offset == second.offset


def _same_values(first: Node, second: Node) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    rows = range(first.shape[0])
    step = max(1, _COMPARED_AT_ONCE * len(rows) // max(1, first.nbytes))
    pieces = (rows[start : start + step] for start in rows[::step])
    return all(np.array_equal(materialize(cut(first, 0, at)), materialize(cut(second, 0, at))) for at in pieces)


def _head_name(component: Component, embedding: str) -> str:
    return head_beside(embedding) or f"{component.architecture.tied_heads[-1]}.weight"

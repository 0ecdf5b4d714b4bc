"""Finds each of a base's tensors among those that a training run saved."""

import re

from lazyckpt.architectures.names import head_beside
from lazyckpt.containers.ranks.pieces import first_values
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import cut
from lazyckpt.model import Component
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.steps.like.adapter import factors_in, plain_names, refuse_learned_prompts
from lazyckpt.steps.like.best_fit import find_best_fit

_TRAINING_STATE = re.compile(
    r"((app|state)\.)?(optim(izer)?s?|(lr_)?schedulers?|rng(_state)?|(grad_)?scaler|dataloader|train_state|step)"
    r"(_\d+)?([./].*)?|(.*\.)?_extra_state.*"
)
# Buffers that follow from the config. Old checkpoints store them, and today's models do not.
_DERIVED = re.compile(r"(.*\.)?(inv_freq|position_ids|rope\.freqs|freqs_cis|(attn|attention)\.(masked_)?bias)")
_COMPARED_ROWS = 16


class RunWeights:
    """Finds the values of each of a base model's tensors in a training checkpoint, which may name them otherwise."""

    def __init__(self, run: Component, base: Component) -> None:
        self._saved = run.tensors
        self._base = base
        refuse_learned_prompts(run.tensors)
        self.factors = factors_in(run.tensors)
        self.actions = dict.fromkeys(filter(_TRAINING_STATE.fullmatch, run.tensors), "left out: it is training state")
        """What becomes of each of the run's tensors, for the report."""
        self.actions |= dict.fromkeys(self.factors, "taken as the adapter")
        weights = [name for name in run.tensors if name not in self.actions]
        plain = plain_names(weights)
        self.actions |= {name: "left out: the adapter's copy replaces it" for name in weights if name not in plain}
        self.fit = find_best_fit(plain, base)
        self._unwrapped = {name: run.tensors[stored] for name, stored in self.fit.stored_names.items()}
        self.tensors: dict[str, Node] = {}
        """Those of the result, by the base's names."""
        self.origins: dict[str, str] = {}
        """The run's name for what each of those came from."""
        self.new_names: dict[str, str] = {}
        """For each of the run's tensors that is taken, the first of the base's that it gives."""
        self.untied_heads: list[str] = []
        """The run's heads that were trained apart, though the base ties them."""
        self.frozen: list[str] = []
        """The base's tensors that the run has nothing for."""
        self.unused: list[str] = []
        """The run's weights that lie beside the model, such as a critic's."""

    def take(self) -> None:
        """Fills each base model tensor from the training checkpoint. Refuses if their names or shapes misfit."""
        for name, expected in self._base.tensors.items():
            if spelling := self._spelling(name):
                self._put(name, self._part(name, spelling, expected), spelling)
        for head, embedding in self._base.ties.embeddings.items():
            self._settle_tie(self._head_name(head, embedding), embedding)
        self._take_frozen()
        for name, stored in self.origins.items():
            self.new_names.setdefault(stored, name)
        for stored, name in self.new_names.items():
            is_whole = self.tensors[name] is self._saved[stored]
            self.actions[stored] = "taken" if is_whole else "split or reordered as the base has it"
        self._leave_out_the_rest()

    def _spelling(self, name: str) -> str | None:
        """The name, less any prefix, under which a training checkpoint stores a base model's tensor, or None."""
        location = self.fit.naming.find(name, self.fit.stored_names)
        return location.tensors[0] if location else None

    def _part(self, name: str, spelling: str, expected: Node) -> Node:
        try:
            node = self.fit.naming.backward(name, self._unwrapped)
        except ValueError:
            node = None
        if node is None or node.shape != expected.shape:
            stored = self.fit.stored_names[spelling]
            raise RefusedError(
                f"like: the run's {stored} is {list(self._saved[stored].shape)}, which does not give the base's "
                f"{name}, {list(expected.shape)}. Name a base with the run's sizes, such as one after resize_vocab."
            )
        return node

    def _put(self, name: str, node: Node, spelling: str) -> None:
        self.tensors[name] = node
        self.origins[name] = self.fit.stored_names[spelling]

    def _head_name(self, head: str, embedding: str) -> str:
        """The name of a tied head. One that the base does not store may have its older name, beside the embedding."""
        older = head_beside(embedding)
        if older is None or head in self._base.tensors or self._spelling(head):
            return head
        return older if self._base.modules.loaded(older).names == (head,) else head

    def _settle_tie(self, head: str, embedding: str) -> None:
        """Finds a tied output head's values, which training may save as head, as embedding, or twice."""
        spelling = self._spelling(head)
        if spelling is None:
            if head in self._base.tensors and embedding in self.tensors:
                self.tensors[head] = self.tensors[embedding]
            return
        stored = self.fit.stored_names[spelling]
        expected = self._base.tensors[embedding]
        if embedding not in self.tensors and not self.factors:
            self._put(embedding, self._part(head, spelling, expected), spelling)
        elif embedding in self.origins and _look_equal(self._saved[stored], self._saved[self.origins[embedding]]):
            self.actions[stored] = f"left out: it is tied to {embedding}"
        else:
            self._put(head, self._part(head, spelling, expected), spelling)
            self.untied_heads.append(stored)

    def _take_frozen(self) -> None:
        wanted = self._base.tensors
        self.frozen = [name for name in wanted if name not in self.tensors and not _DERIVED.fullmatch(name)]
        if self.frozen and not (isinstance(self.fit.naming, LoadedNaming) and (self.tensors or self.factors)):
            raise RefusedError(
                f"like: the run has nothing for {len(self.frozen)} of the base's {len(wanted)} tensors: "
                f"{some(self.frozen)}. Its own are {some(self._saved)}. Name the model that it was trained from."
            )
        self.tensors |= {name: node for name, node in wanted.items() if name not in self.tensors}

    def _leave_out_the_rest(self) -> None:
        """Drops a training checkpoint's extra tensors, such as a critic's. Refuses any inside the model itself."""
        rest = [name for name in self._saved if name not in self.actions]
        self.actions |= dict.fromkeys(rest, "left out: the base has no such tensor")
        self.unused = [name for name in rest if not _DERIVED.fullmatch(name)]
        top_modules = {stored: name.partition(".")[0] for name, stored in self.fit.stored_names.items()}
        of_model = {top_modules[stored] for stored in self.origins.values()}
        if within := [name for name in self.unused if top_modules.get(name) in of_model]:
            raise RefusedError(
                f"like: the base has no place for the run's {some(within)}, and would be another model without. "
                "Name the model that the run was trained from."
            )


def _look_equal(head: Node, embedding: Node) -> bool:
    """Whether a stored output head equals the embedding, judged by a sample of rows."""
    if head is embedding:
        return True
    if (head.shape, head.dtype) != (embedding.shape, embedding.dtype) or not head.nbytes:
        return False
    rows = head.shape[0]
    for row in range(0, rows, max(1, rows // _COMPARED_ROWS)):
        left = cut(head, 0, range(row, row + 1))
        right = cut(embedding, 0, range(row, row + 1))
        if not isinstance(left, Stored) or not isinstance(right, Stored):
            return False
        if first_values(left).tobytes() != first_values(right).tobytes():
            return False
    return True

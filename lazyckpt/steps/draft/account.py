"""What `add_draft_head` tells the plan and the report."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lazyckpt.architectures.drafts import EAGLE3, EMBEDDED_PREFIX, HEAD_EMBEDDING, standard_name
from lazyckpt.errors import some
from lazyckpt.graph.peek import peek
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Model, Step
from lazyckpt.steps.draft.base_model import BaseModel
from lazyckpt.steps.draft.eagle3 import DraftHead
from lazyckpt.steps.draft.existing import ExistingHead
from lazyckpt.steps.draft.options import ALONE, FOLDER, MODELOPT, SUBFOLDER, DraftOptions
from lazyckpt.storage.sizes import format_size

_STEP = "add_draft_head"
_PLACES = {SUBFOLDER: f"in {FOLDER}/", MODELOPT: f"as {EMBEDDED_PREFIX}*", ALONE: "without its base"}


def unchanged(existing: ExistingHead, given: Mapping[str, Any]) -> Step:
    """Builds the report entry for an `add_draft_head` call that does nothing, as the model has a draft head already."""
    message = f"The checkpoint already has an {EAGLE3} draft head {existing.place}, so nothing was changed."
    if ignored := [name for name, value in given.items() if value is not None and name != "layout"]:
        hazard = Hazard(Risk.DRAFT_MISMATCH, message, f"For {some(ignored)} to take effect, drop that head first.")
        return Step(_STEP, {"algorithm": EAGLE3}, hazards=(hazard,))
    return Step(_STEP, {"algorithm": EAGLE3}, warnings=(message,))


@dataclass(frozen=True)
class Attachment:
    """Describes how a draft head was added to a model: the tensors moved or dropped, notes and options to report."""

    before: Model
    base: BaseModel
    head: DraftHead
    layout: str
    keys: Mapping[str, str]
    """The key in the result of each of the head's tensors that is saved."""
    existing: ExistingHead | None
    """The head that `before` had."""
    trained: Model | None
    """The checkpoint given as `weights`."""
    source: ExistingHead | None
    """Where the head lay, in `trained` or else in `before`. None for a new head."""

    def step(self, options: DraftOptions) -> Step:
        actions = self._actions()
        moves = self._moves()
        renamed = {}
        other_inputs = {}
        if self.trained:
            other_inputs = {key: "not needed" for key, _ in self.trained.items()}
            other_inputs |= {old: f"attached as {new}" for old, new in moves.items()}
        else:
            renamed = moves
            actions |= {old: f"moved to {new}" for old, new in moves.items()}
        return Step(
            _STEP,
            self._recipe(options),
            actions,
            renamed=renamed,
            other_inputs=other_inputs,
            notes=tuple(self._notes()),
            hazards=tuple(self.head.hazards),
        )

    def _actions(self) -> dict[str, str]:
        """The report's text, by tensor name, for each tensor that adding a draft head drops or copies from the base."""
        keys = (key for key, _ in self.before.items())
        actions = {}
        if self.layout == ALONE:
            actions = dict.fromkeys(keys, "left out, as only the draft head is saved")
        elif self.existing:
            prefix = self.existing.key("")
            actions = {key: "dropped from the earlier head" for key in keys if key.startswith(prefix)}

        used = "taken into the draft head" if self.layout == ALONE else "kept, and repeated in the draft head"
        for name, name_in_base in self.head.borrowed.items():
            if name in self.keys:
                actions |= dict.fromkeys(self.base.stored_as(name_in_base), used)
        return actions

    def _moves(self) -> dict[str, str]:
        """Maps a trained draft head's tensor names, scales included, to their names in the output checkpoint."""
        if self.source is None:
            return {}
        component = self.source.component(self.trained or self.before)
        weight_of_part: dict[str, str] = {}
        for name, weight in component.quantized.items():
            weight_of_part |= dict.fromkeys(weight.stored_names(), name)
        moves = {}
        for old in component.tensors:
            new = standard_name(weight_of_part.get(old, old))
            if new in self.keys:
                moves[self.source.key(old)] = self.keys[new]
        return moves

    def _notes(self) -> Iterator[str]:
        head = self.head
        size = format_size(sum(head.tensors[name].nbytes for name in self.keys))
        yield (
            f"The EAGLE-3 head is saved {_PLACES[self.layout]}: {len(self.keys)} tensors, {size}, "
            f"{head.draft_vocab_size} draft tokens, reading the base's layers {', '.join(map(str, head.aux_layers))}."
        )
        if self.source is None:
            yield "The new draft head has random weights: it must be trained before it speeds anything up."
        if self.existing and self.trained:
            yield f"It replaces the head that the checkpoint had {self.existing.place}."
        yield from head.notes
        if self.layout == MODELOPT and HEAD_EMBEDDING not in head.borrowed:
            yield "ModelOpt uses the base's embedding, so the head's own copy is left out."
        if self.layout != MODELOPT and head.verifier is None and head.own_config is None:
            yield (
                "speculators loads a head only if its config says where the base is. "
                "For that, pass the base's folder or Hub name as verifier (--draft-verifier)."
            )

    def _recipe(self, options: DraftOptions) -> dict[str, Any]:
        """The options of `add_draft_head` to record in the output, with enough to tell different weights apart."""
        head = self.head
        recipe: dict[str, Any] = {"algorithm": EAGLE3, "layout": self.layout, "aux_layers": head.aux_layers}
        recipe |= {"dtype": options.dtype and options.dtype.name, **options.settings}
        if self.source is None:
            recipe |= {"seed": options.seed or 0, "draft_vocab": head.draft_vocab_size}
            if "d2t" in head.tensors:
                offsets = peek(head.tensors["d2t"])
                recipe["draft_vocab_sha256"] = hashlib.sha256(offsets.tobytes()).hexdigest()
        if self.trained:
            steps = [{"step": step.name, **step.options} for step in self.trained.steps]
            recipe["weights"] = {**self.trained.origin, "recipe": steps}
        return recipe

"""What `add_draft_head` tells the plan and the report."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lazyckpt.architectures.drafts import EMBEDDED_PREFIX
from lazyckpt.engine.materialize import materialize
from lazyckpt.errors import some
from lazyckpt.model import Model, Step
from lazyckpt.storage.sizes import format_size
from lazyckpt.transforms.draft import eagle3
from lazyckpt.transforms.draft.base_model import Base
from lazyckpt.transforms.draft.eagle3 import EMBEDDING, Head
from lazyckpt.transforms.draft.existing import Existing
from lazyckpt.transforms.draft.options import ALONE, FOLDER, MODELOPT, SUBFOLDER, Options
from lazyckpt.transforms.draft.trained import standard_name

_STEP = "add_draft_head"
_PLACES = {SUBFOLDER: f"in {FOLDER}/", MODELOPT: f"as {EMBEDDED_PREFIX}*", ALONE: "without its base"}


def unchanged(existing: Existing, given: Mapping[str, Any]) -> Step:
    message = f"The checkpoint already has an {eagle3.NAME} draft head {existing.place}, so nothing was changed."
    if ignored := [name for name, value in given.items() if value is not None and name != "layout"]:
        message += f" For {some(ignored)} to take effect, drop that head first."
    return Step(_STEP, {"algorithm": eagle3.NAME}, warnings=(message,))


@dataclass(frozen=True)
class Outcome:
    before: Model
    base: Base
    head: Head
    layout: str
    keys: Mapping[str, str]
    """The key in the result of each of the head's tensors that is saved."""
    existing: Existing | None
    """The head that `before` had."""
    trained: Model | None
    """The checkpoint given as `weights`."""
    source: Existing | None
    """Where the head lay, in `trained` or else in `before`. None for a new head."""

    def step(self, options: Options) -> Step:
        actions, moves = self._actions(), self._moves()
        other_inputs = {}
        if self.trained:
            other_inputs = {key: "not needed" for key, _ in self.trained.items()}
            other_inputs |= {old: f"attached as {new}" for old, new in moves.items()}
            moves = {}
        return Step(
            _STEP,
            self._recipe(options),
            actions | {old: f"moved to {new}" for old, new in moves.items()},
            renamed=moves,
            other_inputs=other_inputs,
            notes=tuple(self._notes()),
            warnings=tuple(self.head.warnings),
        )

    def _actions(self) -> dict[str, str]:
        """The fate of each tensor that is gone, or that the head draws on."""
        keys = (key for key, _ in self.before.items())
        if self.layout == ALONE:
            actions, used = (
                dict.fromkeys(keys, "left out, as only the draft head is saved"),
                "taken into the draft head",
            )
        else:
            earlier = [key for key in keys if self.existing and key.startswith(self.existing.key(""))]
            actions, used = (
                dict.fromkeys(earlier, "dropped from the earlier head"),
                "kept, and repeated in the draft head",
            )
        sources = (source for name, source in self.head.borrowed.items() if name in self.keys)
        return actions | {stored: used for source in sources for stored in self.base.stored_as(source)}

    def _moves(self) -> dict[str, str]:
        """Where each tensor of a head that existed ends up. A weight's scales go where it does."""
        if self.source is None:
            return {}
        component = self.source.component(self.trained or self.before)
        owners = {part: name for name, weight in component.quantized.items() for part in weight.stored_names()}
        names = {name: standard_name(owners.get(name, name)) for name in component.tensors}
        return {self.source.key(old): self.keys[new] for old, new in names.items() if new in self.keys}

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
        if self.layout == MODELOPT and EMBEDDING not in head.borrowed:
            yield "ModelOpt uses the base's embedding, so the head's own copy is left out."
        if self.layout != MODELOPT and head.verifier is None and head.own_config is None:
            yield (
                "speculators loads a head only if its config says where the base is. "
                "For that, pass the base's folder or Hub name as verifier (--draft-verifier)."
            )

    def _recipe(self, options: Options) -> dict[str, Any]:
        """Tells apart any two requests that give different weights, since a job resumes by it."""
        head = self.head
        recipe: dict[str, Any] = {"algorithm": eagle3.NAME, "layout": self.layout, "aux_layers": head.aux_layers}
        recipe |= {"dtype": options.dtype and options.dtype.name, **options.settings}
        if self.source is None:
            recipe |= {"seed": options.seed or 0, "draft_vocab": head.draft_vocab_size}
            if "d2t" in head.tensors:
                recipe["draft_vocab_sha256"] = hashlib.sha256(materialize(head.tensors["d2t"]).tobytes()).hexdigest()
        if self.trained:
            steps = [{"step": step.name, **step.options} for step in self.trained.steps]
            recipe["weights"] = {**self.trained.origin, "recipe": steps}
        return recipe

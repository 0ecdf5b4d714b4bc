"""Which models an output was made from, and in what relation it stands to them, as told by its recipe."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

Recipe: TypeAlias = Sequence[Mapping[str, Any]]
_Origin: TypeAlias = Mapping[str, str]

OWN_REPO: _Origin = {"place": "the card's own repo"}
"""The origin of a base from the repo that the card goes to. It has no Hub id, since a repo cannot be its own base."""

_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# After one of these, a quantized model is no longer just its base with fewer bits.
_ALTERING = {"keep_layers", "resize_vocab", "map", "apply", "with_tensors", "select", "drop", "add_draft_head"}


@dataclass
class Lineage:
    """The models behind an output. Each is an origin as in `lazyckpt.json`, which is empty if it has no Hub id."""

    bases: list[_Origin]
    """The first is the one that gave the output its card and its licence files, if it has any."""
    adapters: list[_Origin] = field(default_factory=list)
    """Those that were merged in."""

    @classmethod
    def of(cls, source: _Origin, recipe: Recipe) -> "Lineage":
        lineage = cls([source])
        for step in recipe:
            others = [cls.of(one["source"], one.get("recipe", ())) for one in step.get("inputs", {}).values()]
            if step["step"] == "like":
                lineage.bases = [step["base"]]
            elif step["step"] == "extract_lora":
                (lineage,) = others
            elif step["step"] == "lora_merge":
                lineage.adapters.append(step["adapter"])
            else:
                for other in others:
                    lineage.bases += [base for base in other.bases if not base or base not in lineage.bases]
                    lineage.adapters += other.adapters
        return lineage


def hub_id(origin: _Origin) -> str | None:
    repo = origin.get("repo", "")
    return repo if _REPO.fullmatch(repo) else None


def relation_of(recipe: Recipe, *, is_adapter: bool) -> str | None:
    """The Hub's `base_model_relation` for the result of these steps. None if it is none of the Hub's four."""
    steps = [step["step"] for step in recipe]
    if "extract_lora" in steps or (is_adapter and "like" in steps):
        return "adapter"
    if "merge" in steps:
        return "merge"
    if "lora_merge" in steps or "like" in steps:
        return "finetune"
    last_coding = next((step for step in reversed(steps) if step in ("quantize", "dequantize")), None)
    return "quantized" if last_coding == "quantize" and _ALTERING.isdisjoint(steps) else None

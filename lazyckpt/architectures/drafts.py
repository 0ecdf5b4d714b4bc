"""Heads for speculative decoding."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any


def needed_by_draft_head(config: Mapping[str, Any] | None, names: Iterable[str], files: Collection[str]) -> str | None:
    """What a draft head among these tensors cannot be loaded without, besides its tensors."""
    if "modelopt_state.pth" in files and any(name.startswith("eagle_module.") for name in names):
        return "the state file that its draft head needs"
    if "Eagle3" in str((config or {}).get("architectures")):
        return "the config that a draft head needs"
    return None

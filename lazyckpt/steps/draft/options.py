"""The options of `add_draft_head`, checked for their form. Whether they suit the base is checked later."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyckpt.architectures.sizes import LARGEST_SIZE, REAL_SETTINGS, is_positive, is_size, is_whole
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.dtypes import DType, parse_float_dtype

SUBFOLDER = "subfolder"
MODELOPT = "modelopt"
ALONE = "alone"
LAYOUTS = (SUBFOLDER, MODELOPT, ALONE)
FOLDER = "draft"
"""Where the subfolder layout puts the head."""

_WHOLE_SETTINGS = (
    "hidden_size",
    "vocab_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_SETTINGS = (*_WHOLE_SETTINGS, *REAL_SETTINGS, "rope_scaling")
_OPTIONS = ("weights", "layout", "draft_vocab", "aux_layers", "seed", "dtype", "verifier", *_SETTINGS)


@dataclass(frozen=True)
class DraftOptions:
    """The options of `add_draft_head`, as docs/draft-heads.md describes them. None means not given."""

    weights: Any = None
    layout: str | None = None
    draft_vocab: Any = None
    aux_layers: list[int] | None = None
    seed: int | None = None
    dtype: DType | None = None
    verifier: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Overrides for the head's decoder layer, by their names in a Llama config."""


def parse_options(options: Mapping[str, Any]) -> DraftOptions:
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise RefusedError(f"add_draft_head has no option {some(unknown)}. It takes: {', '.join(_OPTIONS)}.")
    given = {name: value for name, value in options.items() if value is not None}
    layout = given.get("layout")
    if layout is not None and not (isinstance(layout, str) and layout in LAYOUTS):
        raise RefusedError(f"Unknown layout {layout!r} for a draft head. Choose from: {', '.join(LAYOUTS)}.")
    seed = given.get("seed")
    if seed is not None and not is_whole(seed):
        raise RefusedError(f"seed: expected a whole number, found {seed!r}.")
    verifier = given.get("verifier")
    if not isinstance(verifier, str | os.PathLike | None):
        raise RefusedError(f"verifier: expected the name or path of the base model, found {verifier!r}.")
    return DraftOptions(
        weights=given.get("weights"),
        layout=layout,
        draft_vocab=given.get("draft_vocab"),
        aux_layers=whole_numbers(given["aux_layers"], "aux_layers") if "aux_layers" in given else None,
        seed=None if seed is None else int(seed),
        dtype=parse_float_dtype(given["dtype"]) if "dtype" in given else None,
        verifier=None if verifier is None else os.fsdecode(verifier),
        settings={name: _setting(name, given[name]) for name in _SETTINGS if name in given},
    )


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def whole_numbers(values: Any, what: str) -> list[int]:
    """Reads an option as one or more whole numbers, from a list, a range, a NumPy array or a torch tensor.

    `what` names the values in a refusal.
    """
    plain = values.tolist() if hasattr(values, "tolist") else values
    listed = []
    if isinstance(plain, Iterable) and not isinstance(plain, str | bytes | Mapping):
        listed = list(plain)
    if not listed:
        raise RefusedError(f"{what}: expected a list of whole numbers, found {repr(values)[:60]}.")
    if wrong := [repr(value)[:30] for value in listed if not is_whole(value)]:
        raise RefusedError(f"{what}: expected whole numbers, found {some(wrong)}.")
    return [int(value) for value in listed]


def _setting(name: str, value: Any) -> Any:
    """Checks one of the user's overrides for the draft head's layer, and returns it as plain data."""
    if name == "rope_scaling":
        plain = isinstance(value, dict) and _is_json(value)
        if not plain or (value and not isinstance(value.get("rope_type", value.get("type")), str)):
            raise RefusedError(f"rope_scaling: expected a dict with a rope_type, or {{}} for none, found {value!r}.")
        return json.loads(json.dumps(value)) or None
    if name in REAL_SETTINGS:
        if not is_positive(value):
            raise RefusedError(f"{name}: expected a positive number, found {value!r}.")
        return float(value)
    if not is_size(value):
        raise RefusedError(f"{name}: expected a whole number from 1 to {LARGEST_SIZE}, found {value!r}.")
    return int(value)

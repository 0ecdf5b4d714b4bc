"""Tells an adapter that was trained on 4-bit weights (QLoRA) from the name of its base, and whether ours are such."""

import re
from collections.abc import Iterable

import numpy as np

from lazyckpt.graph.evaluate import chain
from lazyckpt.graph.node import Node
from lazyckpt.graph.peek import peek
from lazyckpt.graph.regions import ceil_div
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import sliced
from lazyckpt.hazards import Hazard, Risk

_FEW_BITS = re.compile(r"(?<![a-z0-9])(?:[234][-_]?bits?|nf4|int4|w4a16|awq|gptq(?!.*(?:int8|8[-_]?bit)))(?![a-z0-9])")
_CACHED_REPO = re.compile(r"models--[^/\\]*--([^/\\]+)")
_WEIGHTS_PEEKED = 8
_RUN = 32  # Every 4-bit format of training has one scale for at least this many neighbours.
_LEVELS = 16


def short_name(name_or_path: str) -> str:
    """A model's name without its owner, or the folders above it, which may be private."""
    if cached := _CACHED_REPO.search(name_or_path):
        return cached[1]
    return re.split(r"[/\\]", name_or_path.rstrip("/\\"))[-1]


def wrong_base(trained_on: str, base_repo: str, adapted: Iterable[Node]) -> list[Hazard]:
    """A hazard if an adapter was trained on a 4-bit base (QLoRA), and is merged into weights never quantized."""
    name = short_name(trained_on)
    if not _FEW_BITS.search(name.lower()) or name == short_name(base_repo):
        return []
    weights = list(adapted)
    if not weights:
        return []
    if any(map(_is_decoded, weights)) or any(map(_has_few_levels, weights[:: ceil_div(len(weights), _WEIGHTS_PEEKED)])):
        return []
    cause = f"The adapter was trained on the rounded weights of {name!r}, and those of this base are not rounded."
    remedy = (
        "Open that model and call dequantize (--dequantize) before the merge, or round this one as training did: "
        'for bitsandbytes, with fake_quantize("nf4") (--fake-quantize nf4).'
    )
    return [Hazard(Risk.WRONG_BASE, cause, remedy)]


def _is_decoded(weight: Node) -> bool:
    return any(link.decodes for link in chain(weight))


def _has_few_levels(weight: Node) -> bool:
    """Whether a weight was rounded to 4 bits before it was saved. This reads the first few of its values."""
    links = list(chain(weight))
    stored = links[-1]
    if any(len(link.inputs) > 1 for link in links) or not isinstance(stored, Stored) or len(stored.shape) < 2:
        return False
    if stored.shape[-1] < _RUN or not stored.nbytes:
        return False
    run = sliced(stored, [*[range(1)] * (len(stored.shape) - 1), range(_RUN)])
    return 2 < len(np.unique(peek(run))) <= _LEVELS  # Fewer would be a row that is blank.

"""Weights that exist only in the loaded model: some rows of a stored tensor, or several stored tensors joined.

They join the working copy while an adapter is applied, and their new values then go back into the stored tensors.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from lazyckpt.architectures.names import KEY_AND_VALUE, leaf_of
from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.sizes import is_size
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.graph.node import Node
from lazyckpt.graph.views import concatenate, cut, permute, reshape
from lazyckpt.transforms.lora.working_copy import WorkingCopy


class _Piece(NamedTuple):
    """Consecutive rows of a stored tensor."""

    name: str
    rows: range
    heads: int = 0
    """If the loader permutes the rows for rotary embedding, the number of heads among them."""


class _Regrouping(NamedTuple):
    """The same rows, cut up as they are stored and as they are loaded."""

    stored: list[_Piece]
    loaded: list[_Piece]


@contextmanager
def viewing(working: WorkingCopy, views: Mapping[str, list[str]], heights: Mapping[str, int]) -> Iterator[None]:
    """Within the block, the working copy has the views in `heights`, which says how many rows the adapter expects.

    `views` gives the stored tensors of each.
    """
    groups = dict.fromkeys(tuple(views[name]) for name in heights)
    regroupings = [_regrouping(working, sources, heights) for sources in groups]
    for regrouping in regroupings:
        _open(working, regrouping)
    yield
    for regrouping in regroupings:
        _close(working, regrouping)


def _open(working: WorkingCopy, regrouping: _Regrouping) -> None:
    first = regrouping.stored[0].name
    dtype = working.value(first).dtype
    whole = concatenate([cast(working.value(piece.name), dtype, first) for piece in regrouping.stored], 0)
    for name, rows, heads in regrouping.loaded:
        working.add_view(name, with_pairs(cut(whole, 0, rows), heads, apart=True), first)


def _close(working: WorkingCopy, regrouping: _Regrouping) -> None:
    first = regrouping.stored[0].name
    views = [piece.name for piece in regrouping.loaded]
    if any(piece.name in working.changed for piece in regrouping.stored):
        raise RefusedError(f"The adapter changes {first} both under that name and as {some(views)}. Keep one of them.")
    actions = dict.fromkeys(action for name in views for action in working.actions.get(name, ()))
    values = []
    for name, _, heads in regrouping.loaded:
        values.append(with_pairs(working.result(name), heads, apart=False))
        working.remove_alias(name)
    whole = concatenate(values, 0)
    for name, rows, _ in regrouping.stored:
        working.set(name, cut(whole, 0, rows), ", then ".join(actions))


def with_pairs(node: Node, heads: int, apart: bool) -> Node:
    """Moves the two rows of each rotary pair from being neighbours to the two halves of their head, or back.

    https://github.com/huggingface/transformers/blob/main/src/transformers/core_model_loading.py (`PermuteForRope`)
    """
    if not heads:
        return node
    rows, *others = node.shape
    pairs = rows // heads // 2
    within_head = (pairs, 2) if apart else (2, pairs)
    split = reshape(node, (heads, *within_head, *others))
    return reshape(permute(split, (0, 2, 1, *range(3, len(split.shape)))), node.shape)


def _regrouping(working: WorkingCopy, sources: Sequence[str], heights: Mapping[str, int]) -> _Regrouping:
    modules = working.component.modules
    loaded = modules.loaded(sources[0])
    assert loaded.rule is not None
    names = [modules.short_name(name) for name in loaded.names]
    shapes = {working.shape(source)[1:] for source in sources}
    if len(shapes) > 1 or not working.shape(sources[0]):
        raise RefusedError(f"The shapes of {some(sources)} do not fit {some(names)}, which transformers makes of them.")
    if loaded.operation is Operation.JOIN:
        sources = sorted(sources, key=partial(_rule_number, working))
    stored = _pieces(sources, [working.shape(source)[0] for source in sources])
    pieces = _pieces(names, _heights(names, heights, sources[0], stored[-1].rows.stop))
    if loaded.operation is Operation.REARRANGE:
        pieces = [_with_heads(working, *pair) for pair in zip(pieces, loaded.rule.targets, strict=True)]
    return _Regrouping(stored, pieces)


def _rule_number(working: WorkingCopy, stored: str) -> int:
    """The loader joins tensors in the order of their rules."""
    modules = working.component.modules
    rule = modules.loaded(stored).rule
    assert rule is not None
    return modules.rules.index(rule)


def _pieces(names: Sequence[str], heights: Sequence[int]) -> list[_Piece]:
    edges = itertools.pairwise([0, *itertools.accumulate(heights)])
    return [_Piece(name, range(*edge)) for name, edge in zip(names, edges, strict=True)]


def _heights(names: Sequence[str], expected: Mapping[str, int], source: str, total: int) -> list[int]:
    """The rows of each part of a split. The table has only their order, so they follow from the adapter's shapes."""
    known = {name: expected[name] for name in names if name in expected}
    twins = [name for name in names if leaf_of(name) in KEY_AND_VALUE]
    if height := next((known[name] for name in twins if name in known), None):
        known = dict.fromkeys(twins, height) | known
    unknown = [name for name in names if name not in known]
    rest = total - sum(known.values())
    share = rest // len(unknown) if unknown else 0
    if len(unknown) > 1 and unknown != twins and set(known.values()) != {share}:
        raise RefusedError(
            f"transformers splits {source} into {some(names, 5)}, and the adapter does not show where. "
            "Merge it with PEFT."
        )
    if share * len(unknown) != rest or (unknown and share <= 0):
        found = some((f"{height} for {name}" for name, height in known.items()), 5)
        raise RefusedError(f"{source} has {total} rows, but the adapter has {found}. Is the adapter for another base?")
    return [known.get(name, share) for name in names]


def _with_heads(working: WorkingCopy, piece: _Piece, target: str) -> _Piece:
    modules = working.component.modules
    if not modules.facts.rotary[target]:
        return piece
    key, default = modules.facts.rotary[target]
    heads = modules.stated(key) or default
    if not is_size(heads) or len(piece.rows) % (2 * heads):
        raise RefusedError(
            f"The config's {key} is {heads!r}, which does not fit {len(piece.rows)} rows of {piece.name}."
        )
    return piece._replace(heads=heads)

"""Weights that exist only in the loaded model: some rows of a stored tensor, or several stored tensors joined.

They join the working copy while an adapter is applied, and their new values then go back into the stored tensors.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from lazyckpt.architectures.names import KEY_AND_VALUE, leaf_of
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.cast import cast
from lazyckpt.namings.loaded import LoadedNaming, Regrouping
from lazyckpt.steps.lora.working_copy import WorkingCopy


class _Group(NamedTuple):
    """Checkpoint tensors, and the parameters that transformers splits or fuses them into, such as QKV and Q, K, V."""

    stored: Sequence[str]
    views: Sequence[str]
    regrouping: Regrouping


@contextmanager
def viewing(working: WorkingCopy, views: Mapping[str, list[str]], heights: Mapping[str, int]) -> Iterator[None]:
    """Lets a LoRA adapter change parameters that transformers splits or fuses on loading, such as Q of a stored QKV.

    They exist within the block, and are then written back. `views` maps each to its tensors in the checkpoint.
    """
    groups = [_group(working, sources, heights) for sources in dict.fromkeys(tuple(views[name]) for name in heights)]
    for group in groups:
        _open(working, group)
    yield
    for group in groups:
        _close(working, group)


def _open(working: WorkingCopy, group: _Group) -> None:
    first = group.stored[0]
    dtype = working.value(first).dtype
    stored = [cast(working.value(name), dtype, first) for name in group.stored]
    for name, node in zip(group.views, group.regrouping.forward(stored), strict=True):
        working.add_view(name, node, first)


def _close(working: WorkingCopy, group: _Group) -> None:
    if any(name in working.changed for name in group.stored):
        raise RefusedError(
            f"The adapter changes {group.stored[0]} both under that name and as {some(group.views)}. Keep one of them."
        )
    actions = dict.fromkeys(action for name in group.views for action in working.actions.get(name, ()))
    values = []
    for name in group.views:
        values.append(working.result(name))
        working.remove_alias(name)
    for name, node in zip(group.stored, group.regrouping.backward(values), strict=True):
        working.set(name, node, ", then ".join(actions))


def _group(working: WorkingCopy, sources: Sequence[str], heights: Mapping[str, int]) -> _Group:
    modules = working.component.modules
    naming = LoadedNaming(modules, working.component.weights)
    loaded = modules.loaded(sources[0])
    names = [modules.short_name(name) for name in loaded.names]
    shapes = {working.shape(source)[1:] for source in sources}
    if len(shapes) > 1 or not working.shape(sources[0]):
        raise RefusedError(f"The shapes of {some(sources)} do not fit {some(names)}, which transformers makes of them.")
    sources = [name for (name,) in naming.by_rule(sources)]
    stored_heights = [working.shape(source)[0] for source in sources]
    loaded_heights = _heights(names, heights, sources[0], sum(stored_heights))
    return _Group(sources, names, naming.regrouping(loaded, stored_heights, loaded_heights))


def _heights(names: Sequence[str], expected: Mapping[str, int], source: str, total: int) -> list[int]:
    """The row count of each part that transformers splits a fused weight into, inferred from the adapter's shapes."""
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

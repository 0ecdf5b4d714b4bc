"""Finds the named tensors in whatever was given to `torch.save`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lazyckpt.containers.checks import MAX_NAME_LENGTH, MAX_TENSORS, checked_name
from lazyckpt.containers.pytorch.tensors import TensorBuilder, rebuilds_tensor
from lazyckpt.containers.pytorch.unpickle import Call, Persistent
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node

MAX_DEPTH = 128

# In order of preference.
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "module")
_MOST_WRAPPERS = 2
# Only names that no layer would have. Whatever else holds a tensor is kept.
_TRAINING_STATE = re.compile(
    r"(\w+_)?(optim(izer)?s?|schedulers?|rng|(grad|loss|amp)_scaler)(_?\d+|_[a-zA-Z])?(_states?(_dicts?|_all)?)?"
    r"|opt|opt_state|scaler|amp|random_states?|rng_tracker_states|loops|callbacks|hparams|hyper_parameters|args|cfg"
    r"|config|(global_)?step|epoch|iteration|((best|train|val)_)*(loss|metrics?|score)|\w*Precision\w*"
)


class StateDict(NamedTuple):
    """The tensors found in a saved object, by their dotted names."""

    tensors: dict[str, Node]
    notes: list[str]
    others: Sequence[str] = ()
    """The names of entries that hold no tensor."""


def find_state_dict(saved: Any, builder: TensorBuilder, label: str, pickle_bytes: int) -> StateDict:
    """Finds the model's tensors in a saved object, without a trainer's wrapper and state."""
    walk = _Walk(builder, label, pickle_bytes)
    notes = []
    for _ in range(_MOST_WRAPPERS):
        entries = _as_mapping(saved) or {}
        wrapper = _find_wrapper(entries, walk)
        if wrapper is None:
            break
        notes.append(f"{label}: read the tensors under {wrapper!r}.")
        saved = entries[wrapper]
        for key, value in entries.items():
            if key != wrapper:
                walk.collect_beside_wrapper(key, value)
    walk.collect(saved, "", 0)
    if walk.training_state:
        notes.append(f"{label}: training state is not carried to another container: {', '.join(walk.training_state)}.")
    if walk.others:
        notes.append(not_tensors(label, walk.others))
    return StateDict(walk.tensors, notes, walk.others)


def _find_wrapper(entries: dict[Any, Any], walk: "_Walk") -> str | None:
    for key in _WRAPPERS:
        if _as_mapping(entries.get(key)) and walk.holds(entries[key]):
            return key
    return None


def not_tensors(label: str, names: Iterable[str]) -> str:
    """Words the report's note that a checkpoint's non-tensor entries are left out of the output."""
    return f"{label}: entries that are not tensors are not carried to another container: {some(names, 8)}."


def _as_mapping(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict or list, or of a pickled subclass of one."""
    if isinstance(value, Call):
        return value.items
    return value if isinstance(value, dict) else None


def _spelled(key: Any) -> str:
    return str(key)[: MAX_NAME_LENGTH + 1] if isinstance(key, str | int) else "(unnamed)"


def _children(container: dict[Any, Any] | list[Any] | tuple[Any, ...] | Call) -> Iterable[Any]:
    if isinstance(container, Call):
        return container.items, container.arguments, container.state
    if isinstance(container, dict):
        return container.values()
    return container


class _Walk:
    """Sorts a saved object's entries into tensors, training state and others, in bounded time."""

    def __init__(self, builder: TensorBuilder, label: str, pickle_bytes: int) -> None:
        self.tensors: dict[str, Node] = {}
        self.training_state: list[str] = []
        self.others: list[str] = []
        self._builder = builder
        self._label = label
        self._holds: dict[int, tuple[bool, Any]] = {}
        # An entry takes a few bytes of the pickle, unless the pickle names the same container again and again.
        self._visits_left = min(pickle_bytes, 2 * MAX_TENSORS)

    def holds(self, value: Any, depth: int = 0) -> bool:
        """Whether a value contains a tensor, at any depth."""
        if isinstance(value, Persistent) or (isinstance(value, Call) and rebuilds_tensor(value)):
            return True
        if not isinstance(value, dict | list | tuple | Call):
            return False
        if id(value) not in self._holds:
            self._refuse_depth(depth)
            # False for now, in case it contains itself. Keeping the value keeps its id from reuse.
            self._holds[id(value)] = False, value
            for child in _children(value):
                if self.holds(child, depth + 1):
                    self._holds[id(value)] = True, value
                    break
        return self._holds[id(value)][0]

    def collect_beside_wrapper(self, key: Any, value: Any) -> None:
        """Sorts an entry that lies beside a key such as `state_dict` into weights, training state or non-tensors."""
        if not self.holds(value):
            self.others.append(_spelled(key))
        elif isinstance(key, str) and _TRAINING_STATE.fullmatch(key[:MAX_NAME_LENGTH]):
            self.training_state.append(_spelled(key))
        else:
            self.collect({key: value}, "", 0)

    def collect(self, value: Any, name: str, depth: int) -> None:
        """Adds each tensor within `value`, whose own dotted name is `name`."""
        self._refuse_depth(depth)
        self._visits_left -= 1
        if self._visits_left < 0 or len(self.tensors) >= MAX_TENSORS:
            raise RefusedError(
                f"{self._label} repeats its entries, or has more than {MAX_TENSORS}, which is the limit."
            )
        mapping = _as_mapping(value)
        if not self.holds(value):
            self.others.append(name[:200] or "the whole file")
        elif isinstance(value, list | tuple):
            self._collect_children(enumerate(value), name, depth)
        elif mapping and self.holds(mapping):
            self._collect_children(mapping.items(), name, depth)
        elif depth == 0:
            self._add_tensor("tensor", value, "its content")
        else:
            self._add_tensor(name, value, name)

    def _collect_children(self, children: Iterable[tuple[Any, Any]], name: str, depth: int) -> None:
        prefix = f"{name}." if depth else ""
        for key, child in children:
            if not isinstance(key, str | int) and self.holds(child):
                raise RefusedError(f"{self._label}: a tensor's key is neither text nor a number.")
            self.collect(child, checked_name(prefix + _spelled(key), self._label), depth + 1)

    def _add_tensor(self, name: str, value: Any, name_in_messages: str) -> None:
        if name in self.tensors:
            raise RefusedError(f"{self._label} has two tensors that would both be called {name}.")
        self.tensors[name] = self._builder.build(value, f"{self._label}: {name_in_messages}")

    def _refuse_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise RefusedError(f"{self._label} is nested more than {MAX_DEPTH} levels deep, which is the limit.")

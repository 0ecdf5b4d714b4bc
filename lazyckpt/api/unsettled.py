"""Keeps a chain lazy after `quantize(fit=)`, whose formats are known only once the model has run on the data."""

import copy
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.storage.source import ByteSource

if TYPE_CHECKING:
    from lazyckpt.api.checkpoint import Checkpoint
    from lazyckpt.engine.budget import Limits
    from lazyckpt.engine.progress import Progress
    from lazyckpt.engine.work import Work

_Step = TypeVar("_Step", bound=Callable[..., "Checkpoint"])


class Unsettled:
    """A model that can be built only after some runs on data, such as a calibration's backward pass."""

    def __init__(
        self, sources: Sequence[ByteSource], build: Callable[[], Model], recalled: Callable[[Any], Model]
    ) -> None:
        self._sources = sources
        self._build = build
        self.recalled = recalled
        """Builds the model without the runs, from the `Step.decision` that an earlier job made after them."""
        self._lock = threading.Lock()
        self._model: Model | None = None

    @property
    def works(self) -> list["Work"]:
        """The runs of the model, such as a calibration, that must end before the formats can be chosen."""
        from lazyckpt.engine.work import pending_works

        return pending_works(self._sources)

    def then(self, step: Callable[[Model], Model]) -> "Unsettled":
        """The model that a further step makes of this one."""
        return Unsettled(self._sources, lambda: step(self.settle()), lambda decision: step(self.recalled(decision)))

    def settle(self, limits: "Limits | None" = None, progress: "Progress" = None, *, resumable: bool = False) -> Model:
        """Does the runs, unless they are done, and builds the model once."""
        from lazyckpt.engine.work import DEFAULT_LIMITS

        for work in self.works:
            work.run(limits or DEFAULT_LIMITS, progress, resumable=resumable)
        with self._lock:
            self._model = self._model or self._build()
            return self._model


def replayed(method: _Step) -> _Step:
    """Has a step that was applied to a checkpoint with provisional formats applied again once those are settled."""

    @functools.wraps(method)
    def step(self: "Checkpoint", /, *args: Any, **kwargs: Any) -> "Checkpoint":
        if self._unsettled is None:
            return method(self, *args, **kwargs)
        kept, named = [_kept(value) for value in args], {name: _kept(value) for name, value in kwargs.items()}
        result = method(self._with_model(self._model), *kept, **named)
        if result._unsettled:
            raise RefusedError("An earlier fit has yet to choose its formats. Save that checkpoint, and fit the copy.")
        quiet = functools.partial(self._with_model, warns=False)
        result._unsettled = self._unsettled.then(lambda model: method(quiet(model), *kept, **named)._settled())
        return result

    return cast(_Step, step)


def _kept(value: Any) -> Any:
    """An argument as it is now, for a later call: an iterator's items, or a copy of nested lists and dicts."""
    if isinstance(value, dict):
        return {key: _kept(item) for key, item in value.items()}
    if isinstance(value, Iterator | list):
        return [_kept(item) for item in value]
    return copy.copy(value) if isinstance(value, set) else value

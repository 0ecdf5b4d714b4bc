"""The option `rounding` of `lora_merge` and `merge`, and the draws that it gives each tensor."""

from collections.abc import Iterable
from dataclasses import replace

from lazyckpt.architectures import Role
from lazyckpt.architectures.names import TOKEN_BIAS, is_numbered
from lazyckpt.errors import RefusedError
from lazyckpt.graph.regions import Shape
from lazyckpt.graph.rounding import Dither
from lazyckpt.model import Component

STOCHASTIC = "stochastic"
_CHOICES = (STOCHASTIC, "nearest")
_HEADER_ENTRY = "lazyckpt_rounding"


def is_stochastic(rounding: object) -> bool:
    """Whether the option `rounding` asks for stochastic rounding. Refuses an unknown value."""
    if rounding not in _CHOICES:
        raise RefusedError(f"rounding: expected {' or '.join(_CHOICES)}, found {rounding!r:.200}.")
    return rounding == STOCHASTIC


class Draws:
    """The random streams with which a merge rounds each tensor stochastically. The first of `inputs` is rounded.

    Reusing an earlier merge's random numbers would bias the result. So the seed is derived from the seeds that the
    input models' headers record, and is itself recorded in the output's.
    """

    def __init__(self, step: str, inputs: Iterable[Component], *, stochastic: bool) -> None:
        self._component, *others = inputs
        earlier = sorted({part.metadata.get(_HEADER_ENTRY, "") for part in (self._component, *others)})
        self._root = Dither(stochastic).derived(" ".join([step, *earlier]))

    def dither(self, name: str, shape: Shape) -> Dither:
        """The random stream for rounding one tensor stochastically. Embedding and head share one, to stay tied."""
        if not self._root.is_stochastic or is_numbered(name):
            return self._root.derived(name)
        may_be_tied = self._component.roles.of(name, shape) in (Role.EMBEDDING, Role.HEAD) or TOKEN_BIAS.search(name)
        return self._root.derived("" if may_be_tied else name)

    def recorded_in(self, result: Component) -> Component:
        """Records the seed of stochastic rounding in a merged model's header, so a later merge uses another."""
        if not self._root.is_stochastic:
            return result
        keys = f"{self._root.first_key:08x}{self._root.second_key:08x}"
        return replace(result, metadata={**result.metadata, _HEADER_ENTRY: keys}, weight_files={})

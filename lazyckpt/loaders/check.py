"""Whether a checkpoint agrees with its config, and what each loader will do with it."""

from collections.abc import Iterator
from typing import Any

from lazyckpt.errors import RefusedError, printable
from lazyckpt.loaders import loaders_for
from lazyckpt.loaders.consistency import contradictions
from lazyckpt.loaders.loader import Outcome
from lazyckpt.model import Model


def cautions(model: Model, target: str | None) -> tuple[str, ...]:
    """What each loader would do wrong. If that is so of the `target`, the model is refused."""
    warnings = []
    for loader in loaders_for(target):
        verdict = loader.judge(model)
        if target is not None and verdict.is_bad:
            raise RefusedError(f"The target is {loader.name}, and it {verdict.outcome}. {' '.join(verdict.warnings)}")
        warnings += verdict.warnings
    return tuple(warnings)


class Check:
    """The result of `Checkpoint.check`. It is true when it is `ok`."""

    def __init__(self, model: Model, target: str | None) -> None:
        self.contradictions = contradictions(model)
        """Where the weights and the config disagree."""
        loaders = loaders_for(target)
        self._verdicts = {loader.target: loader.judge(model) for loader in loaders}
        self._names = {loader.target: loader.name for loader in loaders}

    @property
    def loaders(self) -> dict[str, str]:
        """For each loader: `loads`, `fails`, `loads wrongly` or `unknown`."""
        return {target: self._outcome(target).value for target in self._verdicts}

    @property
    def causes(self) -> dict[str, list[str]]:
        """For each loader, the reasons for its outcome, beyond the contradictions."""
        return {target: verdict.causes for target, verdict in self._verdicts.items()}

    @property
    def ok(self) -> bool:
        """Whether weights and config agree, and not every loader that was asked about fails or loads wrongly."""
        return not self.contradictions and not all(verdict.is_bad for verdict in self._verdicts.values())

    def _outcome(self, target: str) -> Outcome:
        outcome = self._verdicts[target].outcome
        if self.contradictions and outcome is Outcome.LOADS:
            return Outcome.WRONG
        return outcome

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "contradictions": self.contradictions, "loaders": self.loaders, "causes": self.causes}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield "Weights and config disagree:" if self.contradictions else "Weights and config agree."
        yield from (f"  {text}" for text in self.contradictions)
        for target, outcome in self.loaders.items():
            yield f"{self._names[target]}: {outcome}"
            yield from (f"  {cause}" for cause in self._verdicts[target].causes)

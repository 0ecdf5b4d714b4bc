"""Whether a checkpoint agrees with its config, and what each loader will do with it."""

from collections.abc import Iterator
from typing import Any

from lazyckpt.errors import printable
from lazyckpt.loaders import FOLDER_LOADERS, LOADERS, loaders_for
from lazyckpt.loaders.consistency import as_loaded, contradictions
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.transformers.meta import lacking_packages, misfits_of, not_asked
from lazyckpt.model import Model, key_of

_TRANSFORMERS = LOADERS["transformers"]


def _loaders_to_ask(model: Model, target: str | None) -> list[Loader]:
    """Picks the libraries (transformers, vLLM...) to check a model for: `target`, or else those that suit it."""
    named = LOADERS.get(str(target).lower())
    if named and not named.reads_folders:
        return [named]
    specialists = [loader for loader in FOLDER_LOADERS if loader.is_specialist and loader.components_of(model)]
    if target is not None:
        return list(dict.fromkeys([*loaders_for(target), *specialists]))
    if sole := [loader for loader in LOADERS.values() if loader.excludes_others and loader.components_of(model)]:
        return sole[:1]
    if specialists:
        return [loader for loader in FOLDER_LOADERS if loader.components_of(model)]
    return [loader for loader in FOLDER_LOADERS if not loader.is_specialist]


def _needs_own_file(model: Model) -> bool:
    """Whether the model has weights in llama.cpp's types, which a folder of safetensors cannot hold."""
    return any(loader.components_of(model) for loader in LOADERS.values() if not loader.reads_folders)


def _verdict(loader: Loader, model: Model) -> Verdict:
    if loader.reads_folders and _needs_own_file(model):
        cause = f"{loader.name} needs a folder, which cannot hold llama.cpp's types. Call dequantize (--dequantize)."
        return Verdict([Problem(Outcome.FAILS, cause)])
    return loader.judge(model)


def verdicts_of(model: Model, target: str | None) -> dict[Loader, Verdict]:
    """Predicts how the `target` loader, or else each relevant loader, would handle the model."""
    return {loader: _verdict(loader, model) for loader in _loaders_to_ask(model, target)}


class Check:
    """Whether a checkpoint's weights match its config, and whether transformers, vLLM and others will load it."""

    def __init__(self, model: Model, target: str | None, *, lists_tensors: bool = False) -> None:
        self.contradictions = [str(contradiction) for contradiction in contradictions(model)]
        """Where the weights and the config disagree."""
        self.tensors: dict[str, list[str]] | None = None
        """Those that transformers finds `missing`, `unexpected` and `misshapen`. None if it could not be asked."""
        if lists_tensors and target is None:  # Of a loader's own file, the user asks about that very file.
            target = next((name for name, loader in LOADERS.items() if loader.owns_source(model)), None)
        loaders = verdicts_of(model, target)
        self._verdicts = {loader.target: verdict for loader, verdict in loaders.items()}
        self._loaders = {loader.target: loader for loader in loaders}
        if lists_tensors and _TRANSFORMERS in loaders and not _needs_own_file(model):
            self._list_tensors(model)

    def _list_tensors(self, model: Model) -> None:
        verdict = self._verdicts[_TRANSFORMERS.target]
        if lacking := lacking_packages():
            self._verdicts[_TRANSFORMERS.target] = Verdict([*verdict.problems, not_asked(lacking)])
            return
        problems: list[Problem] = []
        for folder, component in model.components.items():
            is_read = component.tensors and _TRANSFORMERS.reads(component, folder)
            if is_read and (misfits := misfits_of(as_loaded(model, component))):
                problems += misfits.problems()
                self.tensors = self.tensors or {}
                for label, names in misfits.by_label().items():
                    self.tensors.setdefault(label, []).extend(key_of(folder, name) for name in names)
        # Unless something peculiar to transformers explains them, these are faults for any loader.
        if verdict.outcome is Outcome.LOADS and not self.contradictions:
            self.contradictions = Verdict([problem for problem in problems if Verdict([problem]).is_bad]).causes
        self._verdicts[_TRANSFORMERS.target] = Verdict([*verdict.problems, *problems])

    @property
    def loaders(self) -> dict[str, str]:
        """Maps each loading library, such as vLLM, to its outcome: `loads`, `fails`, `loads wrongly` or `unknown`."""
        return {target: self._outcome(target).value for target in self._verdicts}

    @property
    def causes(self) -> dict[str, list[str]]:
        """For each loading library, such as vLLM, the messages that explain why it fails, misreads or is in doubt."""
        return {target: verdict.causes for target, verdict in self._verdicts.items()}

    @property
    def ok(self) -> bool:
        """Whether the checkpoint passes: its weights match its config, and some checked loader has no known fault.

        A loader that alone loads this kind of model, as diffusers does a pipeline, must have none itself.
        """
        bad = [self._loaders[target] for target, verdict in self._verdicts.items() if verdict.is_bad]
        is_lost = len(bad) == len(self._verdicts) or any(loader.is_specialist for loader in bad)
        return not self.contradictions and not is_lost

    def _outcome(self, target: str) -> Outcome:
        outcome = self._verdicts[target].outcome
        if self.contradictions and outcome is Outcome.LOADS:
            return Outcome.WRONG
        return outcome

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("ok", "contradictions", "loaders", "causes", "tensors")}

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield "Weights and config disagree:" if self.contradictions else "Weights and config agree."
        yield from (f"  {text}" for text in self.contradictions)
        for target, outcome in self.loaders.items():
            yield f"{self._loaders[target].name}: {outcome}"
            yield from (f"  {cause}" for cause in self._verdicts[target].causes if cause not in self.contradictions)

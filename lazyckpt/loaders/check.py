"""Whether a checkpoint agrees with its config, and what each loader will do with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from lazyckpt.errors import printable
from lazyckpt.loaders import FOLDER_LOADERS, LOADERS, loaders_for
from lazyckpt.loaders.consistency import as_loaded, contradictions
from lazyckpt.loaders.loader import Loader, Outcome, Problem, Verdict
from lazyckpt.loaders.transformers.meta import misfits_of, note_on_missing_packages
from lazyckpt.model import Model, key_of
from lazyckpt.results import Row, Verification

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


def outcomes_of(verdicts: Mapping[Loader, Verdict], *, contradicts_config: bool) -> dict[str, str]:
    """Names each library's outcome of loading. Weights that contradict their config turn `loads` into wrong."""
    unfaulted = Outcome.WRONG if contradicts_config else Outcome.LOADS
    return {
        loader.target: (unfaulted if verdict.outcome is Outcome.LOADS else verdict.outcome).value
        for loader, verdict in verdicts.items()
    }


def fatal_loaders(verdicts: Mapping[Loader, Verdict]) -> list[Loader]:
    """The faulty libraries that no other can replace: all, if none loads the model, or diffusers for a pipeline."""
    bad = [loader for loader, verdict in verdicts.items() if verdict.is_bad]
    return bad if len(bad) == len(verdicts) else [loader for loader in bad if loader.is_specialist]


class Check(Verification):
    """Whether a checkpoint's weights match its config, and whether transformers, vLLM and others will load it."""

    def __init__(self, model: Model, target: str | None, *, lists_tensors: bool = False) -> None:
        self.contradictions = [str(contradiction) for contradiction in contradictions(model)]
        """Where the weights and the config disagree."""
        self.tensors: dict[str, list[str]] | None = None
        """Those that transformers finds `missing`, `unexpected` and `misshapen`. None if it could not be asked."""
        if lists_tensors and target is None:  # Of a loader's own file, the user asks about that very file.
            target = next((name for name, loader in LOADERS.items() if loader.owns_source(model)), None)
        self._verdicts = verdicts_of(model, target)
        if lists_tensors and _TRANSFORMERS in self._verdicts and not _needs_own_file(model):
            self._list_tensors(model)

    def _list_tensors(self, model: Model) -> None:
        verdict = self._verdicts[_TRANSFORMERS]
        if note := note_on_missing_packages():
            self._verdicts[_TRANSFORMERS] = Verdict([*verdict.problems, note])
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
        self._verdicts[_TRANSFORMERS] = Verdict([*verdict.problems, *problems])

    @property
    def loaders(self) -> dict[str, str]:
        """Maps each loading library, such as vLLM, to its outcome: `loads`, `fails`, `loads wrongly` or `unknown`."""
        return outcomes_of(self._verdicts, contradicts_config=bool(self.contradictions))

    @property
    def causes(self) -> dict[str, list[str]]:
        """For each loading library, such as vLLM, the messages that explain why it fails, misreads or is in doubt."""
        return {loader.target: verdict.causes for loader, verdict in self._verdicts.items()}

    @property
    def ok(self) -> bool:
        """Whether the checkpoint passes: its weights match its config, and some checked loader has no known fault.

        A loader that alone loads this kind of model, as diffusers does a pipeline, must have none itself.
        """
        return not self.contradictions and not fatal_loaders(self._verdicts)

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("ok", "contradictions", "loaders", "causes", "tensors")}

    def _rows(self) -> Iterator[Row]:
        for loader, outcome in self.loaders.items():
            yield {"loader": loader, "outcome": outcome, "causes": " ".join(self.causes[loader])}

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        yield "Weights and config disagree:" if self.contradictions else "Weights and config agree."
        yield from (f"  {text}" for text in self.contradictions)
        for loader, verdict in self._verdicts.items():
            yield f"{loader.name}: {self.loaders[loader.target]}"
            yield from (f"  {cause}" for cause in verdict.causes if cause not in self.contradictions)

"""Quantizes a model so that its weight files fill a size, and never exceed it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeAlias

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.importance import Imatrix
from lazyckpt.formats.schemes import make_scheme
from lazyckpt.graph.collector import collector_paused
from lazyckpt.model import Model
from lazyckpt.steps import calibrate
from lazyckpt.steps.quantize.fit.choice import Choice, Chooser, by_shapes, smallest
from lazyckpt.steps.quantize.fit.families import FAMILIES, menu_of
from lazyckpt.steps.quantize.fit.prediction import Predictor
from lazyckpt.steps.quantize.request import Calibrated, Request
from lazyckpt.steps.quantize.step import Arranged
from lazyckpt.storage.sizes import format_size, parse_size
from lazyckpt.storage.source import ByteSource

FileSizes: TypeAlias = Callable[[Model, str], Sequence[int]]
"""Gives the size of each weight file of a model, in the container of this name."""

_BITS_PER_WEIGHT = re.compile(r"\s*([0-9]{1,3}(?:\.[0-9]{1,20})?)\s*bpw\s*", re.IGNORECASE)
_LEAST_SHARE_USED = Fraction(99, 100)
_SPARE_BYTES, _SPARE_SHARE = 128, Fraction(1, 100_000)  # For the headers that `save` adds if it splits the output.


class Fit:
    """One call of `quantize` with `fit`. The constructor reads no weight, and refuses what shapes alone rule out."""

    @collector_paused()
    def __init__(self, model: Model, request: Request, file_sizes: FileSizes) -> None:
        family = str(request.format).lower().replace("_", "-")
        _refuse_misfit(family, request)
        bits = _bits_per_weight(request.fit)
        size = f"{float(bits):g}bpw" if bits else _bytes(request.fit)
        self._calibrated, request = _with_sensitivities(model, replace(request, format=family, fit=size))
        self._arranged = Arranged.of(model, make_scheme(family, {}), request)
        self._menu = menu_of(family)(self._arranged.model, self._arranged.rest)
        self._file_sizes = file_sizes
        self.pending: list[ByteSource] = [
            source for source in (*model.sources, *self._calibrated.model.sources) if not source.is_available
        ]
        """The runs of the model that must finish before the formats can be chosen."""

        self._smallest = smallest(self._menu.groups)
        sizes = self._sizes(self._quantized(self._smallest))
        self._overhead = sum(sizes) - self._smallest.nbytes
        count = self._parameter_count(len(sizes))
        self._limit = math.floor(bits * count / 8) if bits else int(size)
        if sum(sizes) > self._limit:
            raise self._too_small(sum(sizes), count)

    @collector_paused()
    def provisional(self) -> Model:
        """A model of the right size whose formats follow from shapes alone, for planning. It reads no weight."""
        return self._fitted(lambda budget, floor: by_shapes(self._menu.groups, budget, floor))

    @collector_paused()
    def settled(self) -> Model:
        """The model with the best formats. It reads the calibration, and a few rows of each weight."""
        by_gptq = self._arranged.request.method == "gptq"
        predictor = Predictor(self._menu, self._arranged.origins, self._calibrated.statistics, by_gptq=by_gptq)
        is_remote = any(source.remote for source in self._arranged.model.sources)
        with predictor.downloading_once() if is_remote else nullcontext():
            return self._fitted(Chooser(self._menu.groups, predictor).choose)

    @collector_paused()
    def recalled(self, decision: Any) -> Model:
        """The model that an earlier job settled on, from its step's `decision`, for checking that job's output."""
        try:
            picks = zip(self._menu.groups, decision["formats"], strict=True)
            options = [{option.name: option for option in group.options}[name] for group, name in picks]
            choice, size = Choice(options, float(decision["divergence"])), int(decision["size"])
        except (LookupError, TypeError, ValueError):
            raise RefusedError(
                "The destination holds the fit of another model. Pass overwrite (--overwrite) to replace it."
            ) from None
        return self._recorded(self._quantized(choice), choice, size)

    def _fitted(self, choose: Callable[[int, int], Choice]) -> Model:
        """Chooses, and lays the files out. Headers may depend on the choice, so it chooses again if they overflow."""
        spare = _SPARE_BYTES + math.floor(self._limit * _SPARE_SHARE)
        budget = self._limit - self._overhead - spare
        floor = math.ceil(self._limit * _LEAST_SHARE_USED) - self._overhead
        while True:
            choice = choose(max(budget, self._smallest.nbytes), floor)
            model = self._quantized(choice)
            size = sum(self._sizes(model))
            if size <= self._limit:
                return self._recorded(model, choice, size)
            assert choice.nbytes > self._smallest.nbytes
            del model
            budget = choice.nbytes - (size - self._limit) - spare

    def _quantized(self, choice: Choice, size: int | None = None) -> Model:
        arranged = self._arranged
        assignment = self._menu.assignment(choice.options)
        assignment.options = {"fit": size or arranged.request.fit, **assignment.options}
        model = arranged.quantized(assignment)
        # GPTQ reads none of the calibration that the choice was made by.
        added = (source for source in self._calibrated.model.sources if source not in model.sources)
        return replace(model, sources=(*model.sources, *added))

    def _sizes(self, model: Model) -> Sequence[int]:
        return self._file_sizes(model, self._menu.container)

    def _parameter_count(self, file_count: int) -> int:
        left_out = self._menu.left_out(file_count)
        weights = self._arranged.model.root.weights.values()
        return sum(math.prod(weight.shape) for weight in weights if weight.name not in left_out)

    def _too_small(self, least: int, count: int) -> RefusedError:
        request = self._arranged.request
        least = sum(self._sizes(self._quantized(self._smallest, least)))  # A header may state the size.
        return RefusedError(
            f"fit: no choice of formats makes the {request.format} files as small as {self._limit:,} bytes. The least "
            f"is {least:,} bytes ({format_size(least)}, or {math.ceil(800 * least / count) / 100:g}bpw)."
        )

    def _recorded(self, model: Model, choice: Choice, size: int) -> Model:
        """Adds the size and the choice to the model's last step, for the plan to show."""
        decision = None
        if choice.divergence is None:
            notes = [
                f"The formats that fit {format_size(self._limit)} are chosen once the model has run forward and "
                "backward. Until then, those in this plan are provisional, and follow from shapes alone."
            ]
        else:
            formats = [option.name for option in choice.options]
            decision = {"formats": formats, "divergence": choice.divergence, "size": size}
            notes = [
                f"To fit {format_size(self._limit)}, the weights are {self._shares(choice)}. "
                f"The predicted KL divergence is {choice.divergence:.3g}."
            ]
            if choice.divergence:
                notes.append("That prediction is usually optimistic, so check the result with evaluate, on other text.")
            if size < self._limit * _LEAST_SHARE_USED:
                notes.append(
                    f"The files take {format_size(size)}, since no choice of formats comes nearer to the size."
                )
        *earlier, step = model.steps
        step = replace(step, notes=(*step.notes, *notes), predicted_kl=choice.divergence, decision=decision)
        return replace(model, steps=(*earlier, step), size_limit=self._limit)

    def _shares(self, choice: Choice) -> str:
        counts: Counter[str] = Counter()
        for group, option in zip(self._menu.groups, choice.options, strict=True):
            counts[option.name] += group.count
        return ", ".join(f"{count / counts.total():.1%} {name}" for name, count in counts.most_common())


def _bits_per_weight(fit: object) -> Fraction | None:
    found = _BITS_PER_WEIGHT.fullmatch(fit) if isinstance(fit, str) else None
    return Fraction(found[1]) if found else None


def _bytes(fit: float | str | None) -> int:
    try:
        return parse_size(fit or 0, "fit")
    except RefusedError:
        raise RefusedError(f"fit: expected a size such as 16GB, or bits such as 4.5bpw, found {fit!r}.") from None


def _refuse_misfit(family: str, request: Request) -> None:
    """Refuses the arguments that make no sense with `fit`."""
    if family not in FAMILIES:
        flags = ", ".join(f"--quantize {name}" for name in FAMILIES)
        raise RefusedError(
            f"fit chooses among a family of formats, and {request.format!r} is not a family. Use one of: {flags}."
        )
    if request.options:
        raise RefusedError(f"fit chooses each weight's format itself. Leave out {some(request.options)}.")
    if request.activations:
        raise RefusedError("fit quantizes only weights. Leave out activations (--activations).")
    if request.calibration is None or isinstance(request.calibration, Imatrix):
        unusable = "" if request.calibration is None else ", and an imatrix does not tell that"
        raise RefusedError(
            f"fit needs a calibration to learn how much each weight matters{unusable}. "
            "Give calibration (--calibration): "
            "a file of text like the model's use, 'builtin', or a .safetensors file that calibrate saved."
        )
    if str(request.method).lower() == "nearest":
        raise RefusedError("With fit, method is search or gptq.")


def _with_sensitivities(model: Model, request: Request) -> tuple[Calibrated, Request]:
    """The calibration that goes backward too, and the request with that and with its method settled."""
    given = request.calibration
    assert given is not None and not isinstance(given, Imatrix)
    if isinstance(given, Calibrated):
        calibrated = given.with_sensitivities or given
    else:
        work = calibrate.with_backward_pass(calibrate.calibration_work(model, given, request.samples, request.length))
        calibrated = Calibrated(
            work.statistics, replace(model, sources=(work,), local_inputs=()), work.tokens.sequences
        )
        request = replace(request, samples=None, length=None)
    if not calibrated.statistics.has_sensitivities:
        if calibrated.sequences is not None:
            raise RefusedError(
                "fit goes by the model's predictions of tokens, and this one has no head. Name a format."
            )
        raise RefusedError(
            f"{calibrated.statistics.label} has no sensitivities, which fit needs: an earlier release made it, or its "
            "model has no output head. Calibrate again."
        )
    usual = "search" if calibrated.sequences is None else "gptq"
    method = usual if request.method is None else str(request.method).lower()
    return calibrated, replace(request, calibration=calibrated, method=method)

"""One call of `release`: plans the variants, saves them together, measures them, and writes the cards."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, cast

from lazyckpt.api import cards
from lazyckpt.api.calibration import Calibration, shared_calibration
from lazyckpt.api.evaluation import evaluate, tokens_and_needs
from lazyckpt.api.release.estimate import estimated_seconds
from lazyckpt.api.release.family import ReleasedFamily
from lazyckpt.api.release.record import RecordedBuild
from lazyckpt.api.release.results import Release, ReleasedBuild, ReleasePlan
from lazyckpt.api.release.variants import ReleasePlaces, Variant, parse_variants
from lazyckpt.api.saving import plan_together, save_together
from lazyckpt.cards.build import Build
from lazyckpt.engine.budget import save_limits
from lazyckpt.engine.options import SaveOptions, with_defaults
from lazyckpt.engine.progress import stage
from lazyckpt.engine.provenance import provenance
from lazyckpt.engine.report import Report
from lazyckpt.engine.work import RunBudget, RunNeeds
from lazyckpt.errors import RefusedError, prefixed_errors, some
from lazyckpt.hazards import give_warnings
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.storage import system
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.identity import digest_of

if TYPE_CHECKING:
    from lazyckpt.api.checkpoint import Checkpoint, Location
    from lazyckpt.inference.data import Tokens

_NOT_FOR_A_RELEASE = ("create_pr", "container", "compression", "scheduler")


@dataclass(frozen=True)
class SharedArguments:
    """How a release's variants are quantized: the arguments of `quantize` that they have in common."""

    calibration: Calibration | Data | None
    method: str | None
    target: str | None
    samples: int | None
    length: int | None


class ReleaseRun:
    """A release of one checkpoint. The constructor reads no weight but the few rows that `fit` samples."""

    def __init__(
        self,
        source: "Checkpoint",
        dst: "Location",
        variants: str | Iterable[str],
        recipe: SharedArguments,
        data: Data | None,
        options: SaveOptions,
    ) -> None:
        self._started = time.monotonic()
        self._limits = save_limits(with_defaults(SaveOptions, options, "release"))
        if unusable := [name for name in _NOT_FOR_A_RELEASE if options.get(name)]:
            raise RefusedError(f"release has no use for {some(unusable)}. Leave it out, or call save for each build.")
        if recipe.method not in (None, "search", "gptq"):
            raise RefusedError(f"method: a release takes search or gptq, found {recipe.method!r}.")
        if recipe.method and recipe.calibration is None:
            raise RefusedError(f"Method {recipe.method} needs a calibration (--calibration).")
        self._source, self._recipe, self._data = source, recipe, data
        self._options = cast(SaveOptions, {**options, "token": options.get("token", source._token)})
        self._variants = parse_variants(variants)
        self._places = ReleasePlaces(dst)
        self._family = ReleasedFamily(self._places, [variant.folder for variant in self._variants], self._options)
        self._tokens, self._evaluation_needs = self._plan_evaluation()
        if any(entry.tokens for _, entry in self._family):
            cards.refuse_missing_plotter()

    def explain(self) -> ReleasePlan:
        jobs, group = plan_together(self._outputs(), self._options)
        needs = group.check()
        own = {variant: jobs[self._places.destination(variant)] for variant in self._variants}
        builds = []
        for variant, job in own.items():
            build = cards.build_of(job.plan, variant.name, self._places.public_place(variant.folder))
            builds.append(_row(build, job.plan.destination, is_new=job in needs.unfinished))
        download, disk, operations = needs.download_bytes, needs.disk_bytes, needs.operations
        memory = [needs.max_memory, needs.min_memory, needs.expected_memory]
        is_remote = any(job.output.store.pending_disk(job.output.layout) is None for job in own.values())
        if self._evaluation_needs:
            budget = RunBudget.settle(self._evaluation_needs, self._limits)
            measured = [build for build in builds if build.is_new or not self._was_measured(build.variant)]
            if measured:
                operations += (1 + len(measured)) * self._evaluation_needs.operations
                download += sum(source.size for source in self._source._model.sources if source.remote)
                download += is_remote * sum(build.size for build in measured)
                disk += budget.disk
                memory = list(map(max, memory, (budget.cap, budget.least, budget.peak)))
        upload = is_remote * sum(job.total_bytes for job in needs.unfinished)
        cores = min(system.core_count(), self._limits.threads or system.core_count())
        seconds = estimated_seconds((job.output.model for job in needs.unfinished), operations, cores)
        plans = {variant.name: job.plan for variant, job in own.items()}
        cap, least, expected = memory
        return ReleasePlan(builds, plans, download, upload, disk, cap, least, expected, operations, seconds)

    def run(self) -> Release:
        saved = save_together(self._outputs(), self._options)
        reports = {variant: saved[self._places.destination(variant)] for variant in self._variants}
        for variant, report in reports.items():
            self._family.put(variant.folder, self._entry_of(variant, report))
        self._forget_other_models()
        if self._tokens:
            self._measure(self._tokens)
        self._forget_other_data()
        with stage("Writing the cards"):
            self._family.publish(self._source._known())
        new = {variant.name for variant, report in reports.items() if not report._was_finished}
        builds = [
            _row(entry.build, self._family.location_of(folder, entry), is_new=entry.build.name in new)
            for folder, entry in self._family
        ]
        by_name = {variant.name: report for variant, report in reports.items()}
        return Release(builds, by_name, time.monotonic() - self._started, system.peak_resident_bytes())

    def _plan_evaluation(self) -> tuple["Tokens | None", RunNeeds | None]:
        """Refuses data, a model or a cap with which the builds could not be measured once they are made."""
        if self._data is None:
            return None, None
        cards.refuse_missing_plotter()
        tokens, needs = tokens_and_needs(self._source._known(), self._data)
        RunBudget.settle(needs, self._limits)
        return tokens, needs

    def _outputs(self) -> dict[str, "Checkpoint"]:
        """Each variant's chain by its destination, and the imatrix."""
        recipe = self._recipe
        calibrated = [variant for variant in self._variants if self._is_calibrated(variant)]
        if recipe.calibration is not None and not calibrated:
            raise RefusedError("None of these variants has a use for a calibration. Leave it out.")
        if recipe.target is not None and all(variant.has_own_loader for variant in self._variants):
            raise RefusedError("Each of these variants has only one loader. Leave out target (--target).")
        has_fit = any(variant.fit for variant in self._variants)
        calibration = shared_calibration(
            self._source, recipe.calibration, recipe.samples, recipe.length, goes_backward=has_fit
        )
        outputs = {}
        for variant in self._variants:
            arguments: dict[str, Any] = {} if variant.has_own_loader else {"target": recipe.target}
            if variant in calibrated:
                arguments |= {"calibration": calibration, "method": recipe.method}
            with prefixed_errors(variant.name):
                chain = self._source.quantize(variant.format, fit=variant.fit, **arguments)
            outputs[self._places.destination(variant)] = chain
        if isinstance(calibration, Calibration) and any(variant.takes_imatrix for variant in calibrated):
            outputs[self._places.imatrix] = calibration._file(self._places.imatrix)
        return outputs

    def _is_calibrated(self, variant: Variant) -> bool:
        recipe = self._recipe
        return recipe.calibration is not None and variant.gains_by(self._source._model, recipe.method or "search")

    def _was_measured(self, name: str) -> bool:
        entry = self._family.find(Variant.parse(name).folder, name)
        return bool(entry and self._tokens and entry.tokens == self._tokens.digest)

    def _entry_of(self, variant: Variant, report: Report) -> RecordedBuild:
        """The record of a saved variant. It keeps an earlier run's figures if the same job wrote it."""
        earlier = self._family.find(variant.folder, variant.name)
        if earlier and report._job and earlier.job == report._job and report._was_finished:
            return earlier
        build = cards.build_of(report, variant.name, self._places.public_place(variant.folder))
        calibration = _name_of(self._recipe.calibration) if self._is_calibrated(variant) else None
        return RecordedBuild(build, self._source_digest, report._job, calibration)

    @cached_property
    def _source_digest(self) -> str | None:
        model = self._source._known()
        if not all(step.repeatable for step in model.steps):
            return None
        recorded = provenance(model)
        facts = json.dumps([recorded["source"], recorded["recipe"], *(dict(step.renamed) for step in model.steps)])
        return digest_of([facts, *(source.identity for source in model.sources)])

    def _forget_other_models(self) -> None:
        """Takes the builds out of the family that were not asked for, and may be of another model."""
        asked = {variant.name.lower() for variant in self._variants}
        others = [
            (folder, entry)
            for folder, entry in self._family
            if entry.build.name.lower() not in asked and (entry.source is None or entry.source != self._source_digest)
        ]
        for folder, entry in others:
            self._family.remove(folder, entry)
        if others:
            names = some(entry.build.name for _, entry in others)
            give_warnings([f"The source has changed since {names} was made. Name it again to have it in the card."])

    def _measure(self, tokens: "Tokens") -> None:
        """Evaluates the saved files of each build that has no figures for these tokens."""
        pending = {self._family.location_of(*pair): pair for pair in self._family if pair[1].tokens != tokens.digest}
        if not pending:
            return
        source, progress = self._source, self._options.get("progress")

        def saved_model(location: str) -> Model:
            return source.open(location, token=self._options["token"])._model

        builds = {location: partial(saved_model, location) for location in pending}
        reference = source._settled(self._limits, progress)
        evaluations = evaluate(builds, reference, tokens.sequences, None, None, self._limits, progress)
        for location, (folder, entry) in pending.items():
            build = entry.build.measured(evaluations[location])
            self._family.put(folder, replace(entry, build=build, data=_name_of(self._data), tokens=tokens.digest))

    def _forget_other_data(self) -> None:
        """Drops all figures if some are of other tokens than others, since one table cannot compare those."""
        if len({entry.tokens for _, entry in self._family if entry.tokens}) > 1:
            for folder, entry in self._family:
                build = replace(entry.build, kl=None, kl_p99=None, top1=None, tokens=None)
                self._family.put(folder, replace(entry, build=build, data=None, tokens=None))


def _row(build: Build, location: str, *, is_new: bool) -> ReleasedBuild:
    figures = build.kl, build.kl_p99, build.top1
    return ReleasedBuild(build.name, without_credentials(location), build.size, build.bits_per_weight, is_new, *figures)


def _name_of(data: object) -> str | None:
    """What a card calls some data: its file's name, without the folder. None for data in memory."""
    return PurePosixPath(without_credentials(data)).name if isinstance(data, str | os.PathLike) else None

"""One call of `release`: plans the variants, saves them together, measures them, and writes the cards."""

import json
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any, cast

from lazyckpt.api import cards
from lazyckpt.api.calibration import Calibration, shared_calibration
from lazyckpt.api.evaluation import evaluate, tokens_and_needs
from lazyckpt.api.release.estimate import estimated_seconds
from lazyckpt.api.release.family import ReleasedFamily
from lazyckpt.api.release.record import RecordedBuild, checksum_of
from lazyckpt.api.release.results import Release, ReleasedBuild, ReleasePlan
from lazyckpt.api.release.variants import SHARED_FOLDER, ReleasePlaces, Variant, parse_variants
from lazyckpt.api.saving import plan_together, save_together
from lazyckpt.cards.build import Build
from lazyckpt.engine.budget import save_limits
from lazyckpt.engine.options import SaveOptions, not_for_release, with_defaults
from lazyckpt.engine.progress import stage
from lazyckpt.engine.provenance import provenance
from lazyckpt.engine.report import Report
from lazyckpt.engine.work import RunBudget, RunNeeds, Work
from lazyckpt.errors import JobError, RefusedError, prefixed_errors, some
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.storage import system
from lazyckpt.storage.addresses import is_on_hub, is_url
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.identity import digest_of

if TYPE_CHECKING:
    from lazyckpt.api.checkpoint import Checkpoint, Location
    from lazyckpt.inference.data import Tokens

_DECIDE_THE_FILES = ("max_shard_size", "pre_tokenizer", "copy")
_UNNAMED_SOURCE = (
    "The cards do not name the source, and have no base_model, since it was not read from the Hub. To have it named, "
    "release from its Hub id, such as org/model."
)


@dataclass(frozen=True)
class SharedArguments:
    """How a release's variants are quantized: the arguments of `quantize` that they have in common."""

    calibration: Calibration | Data | None
    method: str | None
    target: str | None
    samples: int | None
    length: int | None


@dataclass(frozen=True)
class HeldOutData:
    """The data that a release's builds are measured on, if any, and how much of it to use."""

    data: Data | None
    samples: int | None
    length: int | None


class ReleaseRun:
    """A release of one checkpoint. The constructor reads no weight but the few rows that `fit` samples."""

    def __init__(
        self,
        source: "Checkpoint",
        dst: "Location",
        variants: str | Iterable[str],
        shared: SharedArguments,
        held_out: HeldOutData,
        options: SaveOptions,
    ) -> None:
        self._started = time.monotonic()
        self._limits = save_limits(with_defaults(SaveOptions, options, "release"))
        if unusable := [name for name in not_for_release() if options.get(name)]:
            raise RefusedError(f"release has no use for {some(unusable)}. Leave it out, or call save for each build.")
        if shared.method not in (None, "search", "gptq"):
            raise RefusedError(f"method: a release takes search or gptq, found {shared.method!r}.")
        if shared.method and shared.calibration is None:
            raise RefusedError(f"Method {shared.method} needs a calibration (--calibration).")
        self._source, self._shared, self._held_out = source, shared, held_out
        self._options = cast(SaveOptions, {**options, "token": options.get("token", source._token)})
        self._variants = parse_variants(variants)
        self._places = ReleasePlaces(dst)
        self._family = ReleasedFamily(self._places, self._variants, _digest(source._known(), {}), self._options)
        self._tokens, self._evaluation_needs = self._plan_evaluation()
        if any(entry.tokens for _, entry in self._family):
            cards.refuse_missing_plotter()
        self._family.refuse_other_models()
        self._calibration = self._shared_calibration()
        self._chains = {variant: self._chain_of(variant) for variant in self._variants}
        self._requests = {variant: self._request_of(chain) for variant, chain in self._chains.items()}
        self._pending = [variant for variant in self._variants if not self._was_made(variant)]

    def explain(self) -> ReleasePlan:
        jobs, group = plan_together(self._outputs(), self._options)
        needs = group.check()
        own = {variant: jobs[self._places.destination(variant)] for variant in self._pending}
        builds = []
        for variant, job in own.items():
            build = cards.build_of(job.plan, variant.name, self._places.public_place(variant.folder))
            builds.append(_row(build, job.plan.destination, is_new=job in needs.unfinished))
        planned = {variant.name.lower() for variant in own}
        builds += [
            _row(entry.build, self._family.location_of(folder, entry), is_new=False)
            for folder, entry in self._family
            if entry.build.name.lower() not in planned and not self._family.is_of_other_model(entry)
        ]
        download, disk, operations = needs.download_bytes, needs.disk_bytes, needs.operations
        memory = [needs.max_memory, needs.min_memory, needs.expected_memory]
        location = self._places.location(SHARED_FOLDER)
        is_remote = is_on_hub(location) or is_url(location)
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
        seconds = estimated_seconds((job.output.model for job in needs.unfinished), operations, self._limits.cores)
        plans = {variant.name: job.plan for variant, job in own.items()}
        cap, least, expected = memory
        return ReleasePlan(builds, plans, download, upload, disk, cap, least, expected, operations, seconds)

    def run(self) -> Release:
        saved = save_together(self._outputs(), self._options)
        reports = {variant: saved[self._places.destination(variant)] for variant in self._pending}
        for variant, report in reports.items():
            self._record(variant, report)
        self._family.forget_other_models()
        if self._tokens:
            self._measure(self._tokens)
        self._family.forget_other_data()
        with stage("Writing the cards"):
            card_paths, plot_paths = self._family.publish(self._source._known())
        if broken := some(entry.build.name for _, entry in self._family if entry.tokens and entry.build.kl is None):
            raise JobError(f"The predictions of {broken} are NaN or infinite. Delete its files, and release again.")
        new = {variant.name for variant, report in reports.items() if not report._was_finished}
        builds = [
            _row(entry.build, self._family.location_of(folder, entry), is_new=entry.build.name in new)
            for folder, entry in self._family
        ]
        by_name = {variant.name: report for variant, report in reports.items()}
        notes = [_UNNAMED_SOURCE] if card_paths and not cards.has_base_on_hub(self._source._known()) else []
        seconds = time.monotonic() - self._started
        return Release(builds, by_name, seconds, system.peak_resident_bytes(), card_paths, plot_paths, notes)

    def _plan_evaluation(self) -> tuple["Tokens | None", RunNeeds | None]:
        """Refuses data, a model or a cap with which the builds could not be measured once they are made."""
        held_out = self._held_out
        if held_out.data is None:
            if held_out.samples is not None or held_out.length is not None:
                raise RefusedError("data_samples and data_length need data (--data) to measure the builds on.")
            return None, None
        cards.refuse_missing_plotter()
        tokens, needs = tokens_and_needs(self._source._known(), held_out.data, held_out.samples, held_out.length)
        RunBudget.settle(needs, self._limits)
        return tokens, needs

    def _shared_calibration(self) -> Any:
        """The one calibration for all variants. Refuses arguments that no build of the family has a use for."""
        shared = self._shared
        # The same command may be run again with only a new variant.
        family = [*self._variants, *(Variant.parse(entry.build.name) for _, entry in self._family)]
        if shared.calibration is not None and not any(map(self._is_calibrated, family)):
            raise RefusedError("None of these variants has a use for a calibration. Leave it out.")
        if shared.target is not None and all(variant.has_own_loader for variant in family):
            raise RefusedError("Each of these variants has only one loader. Leave out target (--target).")
        has_fit = any(variant.fit for variant in self._variants)
        return shared_calibration(
            self._source, shared.calibration, shared.samples, shared.length, goes_backward=has_fit
        )

    def _chain_of(self, variant: Variant) -> "Checkpoint":
        arguments: dict[str, Any] = {} if variant.has_own_loader else {"target": self._shared.target}
        if self._is_calibrated(variant):
            arguments |= {"calibration": self._calibration, "method": self._shared.method}
        with prefixed_errors(variant.name):
            return self._source.quantize(variant.format, fit=variant.fit, **arguments)

    def _request_of(self, chain: "Checkpoint") -> str | None:
        options = {name: str(value) for name in _DECIDE_THE_FILES if (value := self._options.get(name))}
        return _digest(chain._known(), options)

    def _was_made(self, variant: Variant) -> bool:
        """Whether the family has this very build already. The record tells that on any machine."""
        entry, request = self._family.find(variant.folder, variant.name), self._requests[variant]
        return bool(request and entry and entry.request == request and not self._options.get("overwrite"))

    def _outputs(self) -> dict[str, "Checkpoint"]:
        """The chain of each variant that has yet to be made, by its destination, and the imatrix."""
        outputs = {self._places.destination(variant): self._chains[variant] for variant in self._pending}
        users = [variant for variant in self._variants if variant.takes_imatrix and self._is_calibrated(variant)]
        if isinstance(self._calibration, Calibration) and users and not self._has_imatrix(self._calibration):
            outputs[self._places.imatrix] = self._calibration._file(self._places.imatrix)
        return outputs

    def _has_imatrix(self, calibration: Calibration) -> bool:
        """Whether an earlier run published an imatrix, with a build of this model from the same calibration."""
        data = calibration._calibrated.statistics.data_digest
        earlier = (entry for folder, entry in self._family if folder == SHARED_FOLDER)
        steps = (step for entry in earlier if not self._family.is_of_other_model(entry) for step in entry.build.recipe)
        return (
            not self._options.get("overwrite")
            and any(step.get("calibration") == data for step in steps)
            and PurePosixPath(self._places.imatrix).name in self._family.listing(SHARED_FOLDER).names
        )

    def _is_calibrated(self, variant: Variant) -> bool:
        shared = self._shared
        return shared.calibration is not None and variant.gains_by(self._source._model, shared.method or "search")

    def _was_measured(self, name: str) -> bool:
        entry = self._family.find(Variant.parse(name).folder, name)
        return bool(entry and self._tokens and entry.tokens == self._tokens.digest)

    def _record(self, variant: Variant, report: Report) -> None:
        """Enters a saved variant into the family. It keeps its figures if the save found its own output there."""
        earlier, request = self._family.find(variant.folder, variant.name), self._requests[variant]
        if earlier and report._was_finished:
            # Only the times of the source's files have changed, so the other builds from it are of this model too.
            for folder, entry in self._family:
                if entry.source and entry.source == earlier.source:
                    self._family.put(folder, replace(entry, source=self._family.source))
        if earlier and report._was_finished and earlier.checksum:
            entry = replace(earlier, source=self._family.source, request=request)
        else:
            build = cards.build_of(report, variant.name, self._places.public_place(variant.folder))
            calibration = _name_of(self._shared.calibration) if self._is_calibrated(variant) else None
            checksum = checksum_of(build, self._family.listing(variant.folder))
            entry = RecordedBuild(build, self._family.source, request, checksum, calibration)
        self._family.put(variant.folder, entry)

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
            data = _name_of(self._held_out.data)
            self._family.put(folder, replace(entry, build=build, data=data, tokens=tokens.digest))


def _digest(model: Model, options: dict[str, str]) -> str | None:
    """Identifies a chain by its steps and the files that it reads. None if it cannot be recognised again."""
    if not all(step.repeatable for step in model.steps):
        return None
    recorded = provenance(model)
    facts = [recorded["source"], recorded["recipe"], options, *(dict(step.renamed) for step in model.steps)]
    # The steps name a calibration's tokens, and which run measures them makes no difference.
    files = dict.fromkeys(source.identity for source in model.sources if not isinstance(source, Work))
    return digest_of([json.dumps(facts), *files])


def _row(build: Build, location: str, *, is_new: bool) -> ReleasedBuild:
    figures = build.kl, build.kl_p99, build.top1
    return ReleasedBuild(build.name, without_credentials(location), build.size, build.bits_per_weight, is_new, *figures)


def _name_of(data: object) -> str | None:
    """What a card calls some data: its file's name, without the folder. None for data in memory."""
    return PurePath(without_credentials(data)).name if isinstance(data, str | os.PathLike) else None

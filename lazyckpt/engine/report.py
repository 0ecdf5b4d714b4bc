"""What a job will do, and what it did, as data and as text."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from lazyckpt.errors import printable, some
from lazyckpt.loaders import LOADERS
from lazyckpt.model import Model, Step
from lazyckpt.results import Displayable, Row
from lazyckpt.storage.sizes import format_memory, format_size

_MOST_FILES_SHOWN = 12
_MOST_ACTIONS_SHOWN = 4
CPU_OPERATIONS_PER_CORE = 50e9
_CPU_OPERATIONS = 2 * CPU_OPERATIONS_PER_CORE
_GPU_OPERATIONS = 20e12
_DERIVED = (
    *("total_bytes", "source_bytes", "bits_per_weight", "predicted_kl"),
    *("notes", "warnings", "left_alone", "tensors"),
)
# The new name at the end of an action, which would keep like actions from being counted together.
_NEW_NAME = re.compile(r" (to|into) \S*[./]\S*$")


@dataclass(repr=False, eq=False)
class Plan(Displayable):
    """What a save would do, as `Checkpoint.explain` returns it: files, memory and device. Sizes are in bytes."""

    _model: Model
    _risks: list[str]
    """The warnings that come from no step: of hazards that were allowed, of loaders, and of the destination."""
    loaders: Mapping[str, str]
    """Whether each loader, such as vLLM, will load the result. Empty unless that is a folder of safetensors."""
    destination: str
    files: Mapping[str, int]
    left_behind: Mapping[str, str]
    download_bytes: int
    disk_bytes: int
    disk_stages: Mapping[str, int]
    """The size of each statistic or intermediate that goes to disk for lack of memory."""
    max_memory: int
    min_memory: int
    expected_memory: int
    threads: int
    device: str
    device_reason: str
    operations: float = 0.0
    """An estimate of the floating-point operations of calibration and GPTQ."""
    _cpu_operations: float = 0.0
    """Those of them that no GPU takes over."""
    _unfinished_at: str | None = None
    """The staging folder, if an earlier run has left one."""

    @property
    def total_bytes(self) -> int:
        return sum(self.files.values())

    @property
    def source_bytes(self) -> int:
        """The size of the source's tensors."""
        return self._model.source_bytes

    @cached_property
    def _tensor_bytes(self) -> int:
        return self._model.nbytes

    @property
    def bits_per_weight(self) -> float | None:
        """The result's average bits for each parameter, scales included. None for a plain copy."""
        return self._model.bits_per_weight

    @property
    def predicted_kl(self) -> float | None:
        """The KL divergence that `fit` expects of its choice of formats. None until it has chosen, and without it."""
        predictions = [step.predicted_kl for step in self._model.steps if step.predicted_kl is not None]
        return predictions[-1] if predictions else None

    @property
    def left_alone(self) -> dict[str, str]:
        """Maps each tensor that a transform such as `quantize` skipped to the reason why."""
        return {key: reason for step in self._model.steps for key, reason in step.left_alone.items()}

    @property
    def tensors(self) -> dict[str, str]:
        """Maps each source tensor's name to what the job does with it, such as "copied"."""
        fates = {}
        for original in self._model.source_keys:
            key = original
            actions = []
            for step in self._model.steps:
                if action := step.actions.get(key):
                    actions.append(action)
                key = step.renamed.get(key, key)
            fates[original] = "; ".join(actions) or "copied"
        return fates

    @property
    def notes(self) -> list[str]:
        return [*self._model.notes, *(note for step in self._model.steps for note in step.notes)]

    @property
    def warnings(self) -> list[str]:
        return [*(warning for step in self._model.steps for warning in step.warnings), *self._risks]

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        derived = {name: getattr(self, name) for name in _DERIVED}
        steps = [_step_to_dict(step) for step in self._model.steps]
        return {"source": dict(self._model.origin), **fields, "steps": steps, **derived}

    def _rows(self) -> Iterator[Row]:
        reasons = self.left_alone
        for key, action in self.tensors.items():
            yield {"tensor": key, "action": action, "left_alone": reasons.get(key)}

    def __str__(self) -> str:
        lines = [
            *self._describe_steps(),
            *self._describe_result(),
            f"Output: {_count(len(self.files), 'file')}, {format_size(self.total_bytes)}, to {self.destination}",
            *self._describe_files(),
            *self._describe_left_behind(),
            *self._describe_disk_stages(),
            f"Download: {format_size(self.download_bytes)}. Disk: {format_size(self.disk_bytes)}.",
            f"Memory: about {format_memory(self.expected_memory)} under a cap of {format_memory(self.max_memory)}; "
            f"the least cap that works is {format_memory(self.min_memory)}.",
            f"Device: {self.device} ({self.device_reason}), {_count(self.threads, 'thread')}.",
            *self._describe_arithmetic(),
            *self._describe_unfinished_work(),
            *(f"Note: {note}" for note in self.notes),
            *(f"Warning: {warning}" for warning in self.warnings),
        ]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _describe_steps(self) -> Iterator[str]:
        yield f"Source: {_count(len(self._model.source_keys), 'tensor')}"
        for step in self._model.steps:
            share = "" if step.share is None else f" ({step.share:.1%} of the model's bytes)"
            yield f"{step.name}: {_count(len(step.actions), 'tensor')}{share}"
            actions = Counter(_NEW_NAME.sub("", action) for action in step.actions.values())
            shown = actions.most_common(_MOST_ACTIONS_SHOWN)
            for action, count in shown:
                yield f"  {action}: {count}"
            if others := actions.total() - sum(count for _, count in shown):
                yield f"  others: {others}"
            reasons: dict[str, list[str]] = {}
            for key, reason in step.left_alone.items():
                reasons.setdefault(reason, []).append(key)
            for reason, keys in reasons.items():
                yield f"  left alone, {reason}: {some(keys, 2)}"
            for fate in dict.fromkeys(step.other_files.values()):
                paths = (path for path, other in step.other_files.items() if other == fate)
                yield f"  {some(paths, 8)}: {fate}"

    def _describe_result(self) -> Iterator[str]:
        if bits := self.bits_per_weight:
            before = format_size(self.source_bytes)
            after = format_size(self._tensor_bytes)
            yield f"Weights: {before} before, {after} after, {bits:.2f} bits a weight."
        if set(self.loaders.values()) - {"unknown"}:
            outcomes = (f"{LOADERS[target].name}: {outcome}" for target, outcome in self.loaders.items())
            yield f"Loaders: {'; '.join(outcomes)}."

    def _describe_arithmetic(self) -> Iterator[str]:
        if self.operations:
            own = self._cpu_operations
            on_cpu = duration(self.operations / _CPU_OPERATIONS)
            on_gpu = duration((self.operations - own) / _GPU_OPERATIONS + own / _CPU_OPERATIONS)
            rounding = ", with GPTQ's rounding on that CPU" if own else ""
            teraflop = float(f"{self.operations / 1e12:.3g}")
            yield (
                f"Running the model: about {teraflop:,g} TFLOP, "
                f"or {on_cpu} at 100 GFLOP/s (a CPU) and {on_gpu} at 20 TFLOP/s (a GPU){rounding}."
            )

    def _describe_unfinished_work(self) -> Iterator[str]:
        if self._unfinished_at:
            yield f"Unfinished work was found in {self._unfinished_at}. If it is this job's, the job resumes from it."

    def _describe_disk_stages(self) -> Iterator[str]:
        if self.disk_stages:
            stages = (f"{name} ({format_size(size)})" for name, size in self.disk_stages.items())
            yield f"Computed to disk first, for lack of memory: {some(stages, 4)}"

    def _describe_files(self) -> Iterator[str]:
        for path, size in islice(self.files.items(), _MOST_FILES_SHOWN):
            yield f"  {path}  {format_size(size)}"
        if len(self.files) > _MOST_FILES_SHOWN:
            yield f"  and {len(self.files) - _MOST_FILES_SHOWN} more"

    def _describe_left_behind(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.left_behind.values()):
            paths = (path for path, why in self.left_behind.items() if why == reason)
            yield f"Left behind, since {reason}: {some(paths, 6)}"


@dataclass(repr=False, eq=False)
class Report(Displayable):
    """What `Checkpoint.save` did: the destination, the time and peak memory, warnings, and measured errors."""

    plan: Plan
    destination: str
    resumed_files: tuple[str, ...]
    seconds: float
    peak_memory: int
    """The whole process's peak resident memory so far, in bytes."""
    warnings: list[str]
    """The plan's warnings, then those that only the values could reveal."""
    measurements: list[Mapping[str, Any]]
    """What each step measured, in the order of the steps."""
    _was_finished: bool = False
    """Whether an earlier run had published the output."""

    @property
    def later_warnings(self) -> list[str]:
        """The warnings that the plan did not have."""
        return self.warnings[len(self.plan.warnings) :]

    def to_dict(self) -> dict[str, Any]:
        result = self.plan.to_dict()
        for step, figures in zip(result["steps"], self.measurements, strict=True):
            step["measurements"] = dict(figures)
        own = {name: getattr(self, name) for name in ("destination", "seconds", "peak_memory", "warnings")}
        return result | own | {"resumed_files": list(self.resumed_files)}

    def _rows(self) -> Iterator[Row]:
        return self.plan._rows()

    def __str__(self) -> str:
        plan = self.plan
        lines = [
            *plan._describe_steps(),
            *plan._describe_result(),
            *self._describe_measurements(),
            *plan._describe_left_behind(),
            *(f"Note: {note}" for note in plan.notes),
            self._describe_writing(),
        ]
        return "\n".join(map(printable, lines))

    __repr__ = __str__

    def _describe_writing(self) -> str:
        written = f"{format_size(self.plan.total_bytes)} to {self.destination}: {_count(len(self.plan.files), 'file')}"
        if self._was_finished:
            return f"Already written: an earlier run wrote {written}."
        resumed = f", {len(self.resumed_files)} of them resumed from an earlier run" if self.resumed_files else ""
        return (
            f"Wrote {written}{resumed}, "
            f"in {self.seconds:.1f} s on {self.plan.device}, peak memory {format_memory(self.peak_memory)}."
        )

    def _describe_measurements(self) -> Iterator[str]:
        for step, figures in zip(self.plan._model.steps, self.measurements, strict=True):
            extent = " (on a sample of weights)" if figures.get("is_sample") else ""
            for name, value in figures.items():
                if isinstance(value, float):
                    yield f"Measured after {step.name}{extent}, {name.replace('_', ' ')}: {value:.4g}"


def _step_to_dict(step: Step) -> dict[str, Any]:
    return {
        "step": step.name,
        "options": dict(step.options),
        "changed": len(step.actions),
        "share_of_bytes": step.share,
        "other_inputs": dict(step.other_inputs),
        "other_files": dict(step.other_files),
    }


def duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return _count(round(seconds / length), unit)
    return _count(math.ceil(seconds), "second")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

"""The fluent face of the library."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from lazyckpt.comparison import Comparison, compare
from lazyckpt.containers import read_model
from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.engine.job import Job
from lazyckpt.engine.options import make_limits, plan_job
from lazyckpt.engine.progress import Progress
from lazyckpt.engine.report import Plan, Report
from lazyckpt.errors import LazyCkptWarning, RefusedError
from lazyckpt.model import Model
from lazyckpt.storage.locate import locate
from lazyckpt.storage.sizes import format_size
from lazyckpt.tensor import LazyTensor
from lazyckpt.transforms import dequantize, edits, map_rows, quantize
from lazyckpt.transforms.patterns import Patterns

Location: TypeAlias = str | os.PathLike[str]


class _MissingTensorError(RefusedError, KeyError):
    """Also a KeyError, as a mapping requires."""


class Checkpoint(Mapping[str, LazyTensor]):
    """An immutable, lazy mapping of exactly the tensors that `save` would write.

    Opening and transforming read only headers and configs, and a mistake that those reveal raises at the
    call that makes it. Weights are read by `save`, by `verify`, and when a tensor's values are asked for.
    """

    __slots__ = ("_model", "_token")

    def __init__(self, model: Model, token: str | bool | None = None) -> None:
        """Use `Checkpoint.open`."""
        if not isinstance(model, Model):
            raise RefusedError("Make a Checkpoint with Checkpoint.open(source).")
        self._model, self._token = model, token

    @classmethod
    def open(
        cls,
        src: Location,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
    ) -> "Checkpoint":
        """Indexes a folder, a file, `org/name` or `hf://org/name@revision/subfolder`."""
        folder, entry = locate(src, revision, subfolder, token)
        return cls(replace(read_model(folder, entry), neighbour=folder.neighbour), token)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config that `save` would write; empty if there is none."""
        return copy.deepcopy(dict(self._model.root.config or {}))

    def quantize(
        self, format: str, *, include: Patterns = None, exclude: Patterns = None, **options: Any
    ) -> "Checkpoint":
        """Encodes the linear weights, or those that `include` names, and updates the config."""
        return self._then(quantize.quantize(self._model, format, include, exclude, options, fake=False))

    def dequantize(self, dtype: Any = None, *, include: Patterns = None, exclude: Patterns = None) -> "Checkpoint":
        """Detects each weight's format and decodes it, to the model's own dtype unless one is given."""
        return self._then(dequantize.dequantize(self._model, dtype, include, exclude))

    def fake_quantize(
        self, format: str, *, include: Patterns = None, exclude: Patterns = None, **options: Any
    ) -> "Checkpoint":
        """Encodes and decodes again, keeping names and dtypes."""
        return self._then(quantize.quantize(self._model, format, include, exclude, options, fake=True))

    def lora_merge(self, adapter: Location, *, scaling: float | None = None, dtype: Any = None) -> "Checkpoint":
        """Merges an adapter from a folder, a file or the Hub. `scaling` overrides the adapter's own."""
        from lazyckpt.transforms.lora import lora_merge

        source = self._other(adapter)
        beside_its_base = [path for path in source.left_behind if path.startswith(f"{ADAPTER_STEM}.")]
        if beside_its_base and source.root.stem != ADAPTER_STEM and not isinstance(adapter, Checkpoint):
            source = Checkpoint.open(adapter, subfolder=beside_its_base[-1], token=self._token)._model
        return self._then(lora_merge(self._model, source, scaling, dtype))

    def add_draft_head(self, algorithm: str = "eagle3", **options: Any) -> "Checkpoint":
        """Adds a speculative-decoding head. A new head must be trained before it speeds anything up."""
        from lazyckpt.transforms.draft import add_draft_head

        return self._then(add_draft_head(self._model, algorithm, options, self._other))

    def cast(self, dtype: Any) -> "Checkpoint":
        """Converts every dense float tensor. Quantized weights and their scales stay as they are."""
        return self._then(edits.cast(self._model, dtype))

    def select(self, *patterns: str) -> "Checkpoint":
        """Keeps only the tensors that match."""
        return self._then(edits.keep(self._model, patterns, matching=True))

    def drop(self, *patterns: str) -> "Checkpoint":
        """Removes the tensors that match."""
        return self._then(edits.keep(self._model, patterns, matching=False))

    def rename(self, mapping_or_function: Mapping[str, str] | Callable[[str], str]) -> "Checkpoint":
        """Renames tensors, by a function of the name or a mapping from whole tensor or module names."""
        return self._then(edits.rename(self._model, mapping_or_function))

    def map(self, function: Callable[[Any], Any], *, include: Patterns = None) -> "Checkpoint":
        """Applies `function` to torch tensors of whole rows, from several threads. It must keep their shape."""
        return self._then(map_rows.map_rows(self._model, function, include))

    def explain(self, dst: Location | None = None, **save_options: Any) -> Plan:
        """What `save` would do with these options. Reads no weight and writes nothing."""
        save_options.pop("progress", None)
        job = self._plan("output" if dst is None else dst, **save_options)
        if dst is not None:
            job.check()
        return job.plan

    def save(
        self,
        dst: Location,
        *,
        max_shard_size: int | str = "5GB",
        max_memory: int | str | None = None,
        device: str = "auto",
        threads: int | None = None,
        container: str | None = None,
        overwrite: bool = False,
        scheduler: Any = None,
        progress: Progress = None,
        max_device_memory: int | str | None = None,
        compression: str | None = None,
        token: str | bool | None = None,
        private: bool = True,
        create_pr: bool = False,
        commit_message: str | None = None,
    ) -> Report:
        """Runs the recorded steps and writes the result, whole or not at all. Running it again resumes it."""
        report = self._plan(
            dst,
            max_shard_size=max_shard_size,
            max_memory=max_memory,
            device=device,
            threads=threads,
            container=container,
            overwrite=overwrite,
            scheduler=scheduler,
            max_device_memory=max_device_memory,
            compression=compression,
            token=token,
            private=private,
            create_pr=create_pr,
            commit_message=commit_message,
        ).run(progress)
        for message in report.warnings[len(report.plan.warnings) :]:
            warnings.warn(message, LazyCkptWarning, stacklevel=2)
        return report

    def verify(
        self,
        reference: "Checkpoint | Location",
        *,
        min_cosine: float = 0.98,
        max_memory: int | str | None = None,
        progress: Progress = None,
    ) -> Comparison:
        """Streams every tensor of both sides, decoded. The result is false if any of them fails."""
        return compare(self._model, self._other(reference), min_cosine, make_limits(max_memory), progress)

    def __getitem__(self, key: str) -> LazyTensor:
        node = self._model.find(key) if isinstance(key, str) else None
        if node is None:
            raise _MissingTensorError(f"There is no tensor named {key}.")
        return LazyTensor(node)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._model.items())

    def __len__(self) -> int:
        return sum(len(component.tensors) for component in self._model.components.values())

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        size = format_size(sum(node.nbytes for _, node in self._model.items()))
        steps = "".join(f", {step.name}" for step in self._model.steps)
        return f"<Checkpoint: {len(self)} tensors, {size}{steps}>"

    def _then(self, model: Model) -> "Checkpoint":
        for step in model.steps[len(self._model.steps) :]:
            for message in step.warnings:
                warnings.warn(message, LazyCkptWarning, stacklevel=3)
        return Checkpoint(model, self._token)

    def _other(self, source: "Checkpoint | Location") -> Model:
        return (source if isinstance(source, Checkpoint) else Checkpoint.open(source, token=self._token))._model

    def _plan(self, dst: Location, *, token: str | bool | None = None, **options: Any) -> Job:
        whole_process = False  # In a script, the cap counts only what the job adds.
        return plan_job(self._model, dst, whole_process, token=self._token if token is None else token, **options)

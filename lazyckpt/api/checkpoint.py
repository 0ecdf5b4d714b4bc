"""`Checkpoint`, the class through which users open, transform and save a model.

Each method imports what it needs, so that no job starts more slowly for the features that it does not use.
"""

import copy
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Unpack

import lazyckpt
from lazyckpt import steps
from lazyckpt.api.description import Description
from lazyckpt.api.unsettled import Unsettled, replayed
from lazyckpt.containers import read_model, usual_name
from lazyckpt.containers.weight_sets import adapter_file
from lazyckpt.engine.options import RunOptions, SaveOptions, VerifyOptions, lists_options, with_defaults
from lazyckpt.engine.progress import showing_progress, stage
from lazyckpt.errors import RefusedError
from lazyckpt.graph.collector import collector_paused
from lazyckpt.hazards import give_warnings
from lazyckpt.inference import Data
from lazyckpt.model import Model
from lazyckpt.results import Row, as_html
from lazyckpt.steps.patterns import ByPattern, Patterns, as_list
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.locate import locate
from lazyckpt.storage.sizes import format_size

if TYPE_CHECKING:
    from lazyckpt.engine.budget import Limits
    from lazyckpt.engine.job import Job
    from lazyckpt.engine.progress import Progress
    from lazyckpt.formats.importance import Imatrix
    from lazyckpt.reading.filling import UnmatchedKeys
    from lazyckpt.steps.quantize import Calibrated, Request

Location: TypeAlias = str | os.PathLike[str]
_Name = TypeVar("_Name")


class _MissingTensorError(RefusedError, KeyError):
    """The refusal of an unknown tensor name. It is also a KeyError, as a mapping requires."""


class Checkpoint(Mapping[str, "lazyckpt.LazyTensor"]):
    """An immutable, lazy mapping of exactly the tensors that `save` would write.

    Opening and transforming read only headers and configs, and a mistake that those reveal raises at the
    call that makes it. Weights are read by `save`, by `verify`, and when a tensor's values are asked for.
    """

    __slots__ = ("_model", "_token", "_unsettled", "_warns")

    def __init__(self, model: Model, *, token: str | bool | None = None) -> None:
        """Not for direct use: `Checkpoint.open` and `Checkpoint.from_tensors` make checkpoints."""
        if not isinstance(model, Model):
            raise RefusedError("Make a Checkpoint with Checkpoint.open(source).")
        self._model = model
        self._token = token
        self._unsettled: Unsettled | None = None
        """If `fit` has yet to choose the formats, how to get the real model. `_model` is then provisional."""
        self._warns = True

    @classmethod
    def open(
        cls,
        src: Location,
        *,
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        like: "Checkpoint | Location | None" = None,
    ) -> "Checkpoint":
        """Indexes a folder, a file, a URL, `org/name` or `hf://org/name@revision/subfolder`.

        For a training run, `like` is the transformers model whose config, side files and tensor names it takes.
        For a LoRA adapter, `like` is its base, and the result can be saved for llama.cpp.
        """
        with stage("Opening"):
            opened = cls(_read(*locate(src, revision, subfolder, token=token)), token=token)
        if like is None:
            return opened
        from lazyckpt.steps.like import like as take_after

        return opened._then(take_after(opened._model, opened._model_of(like)), stacklevel=3)

    @classmethod
    def from_recipe(
        cls, path: Location, *, token: str | bool | None = None, seed: int = 0, rounding: str = "nearest"
    ) -> "Checkpoint":
        """Merges models as a mergekit YAML recipe says. A key that lazyckpt does not follow is refused by name.

        `seed` is for the random methods. `rounding` is `"nearest"`, as in mergekit, or `"stochastic"`.
        """
        from lazyckpt.api.recipe import model_from_recipe

        def open_model(source: str, adapter: str | None) -> Model:
            opened = cls.open(source, token=token)
            return (opened.lora_merge(adapter) if adapter else opened)._model

        model = model_from_recipe(path, open_model, token=token, seed=seed, rounding=rounding)
        give_warnings(model.steps[-1].warnings)
        return cls(model, token=token)

    @classmethod
    def from_tensors(cls, mapping: Mapping[str, Any], *, config: Any = None) -> "Checkpoint":
        """A checkpoint of torch, NumPy or Dask arrays, or of lazy tensors. They are not copied, so leave them be."""
        from lazyckpt.api.tensor import hazards_of, nodes_of

        model = steps.building.from_tensors(nodes_of(mapping, "from_tensors"), config)
        return cls(replace(model, hazards=hazards_of(mapping)))

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the config that `save` would write; empty if there is none.

        Changing the copy changes nothing that is saved. Use `with_config`.
        """
        return copy.deepcopy(dict(self._settled().root.config or {}))

    @replayed
    def quantize(
        self,
        format: str,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        target: str | None = None,
        fit: float | str | None = None,
        method: str | None = None,
        calibration: "lazyckpt.Calibration | Data | None" = None,
        activations: bool = False,
        scale_channels: bool | None = None,
        samples: int | None = None,
        length: int | None = None,
        **options: Any,
    ) -> "Checkpoint":
        """Encodes the linear weights, or those that `include` names, and updates the config.

        With a `target`, `"vllm"` or `"transformers"`, it writes for that loader, and refuses what that would misread.
        `method` is `"nearest"`, `"search"` (the default given a `calibration`) or `"gptq"`. The calibration is data,
        as for `calibrate`, or what that gives or saves. `activations` adds nvfp4's input scales. GPTQ rescales
        channels between neighbouring weights, unless `scale_channels` is false.

        With `fit`, a size such as `"16GB"` or `"4.5bpw"`, `format` names a family of formats (docs/fit.md), and each
        weight gets the one that leaves the least KL divergence. Given data, the default method is then GPTQ.
        """
        resolved = self._calibration(calibration)
        patterns = as_list(include, "include"), as_list(exclude, "exclude")
        request = steps.quantize.Request(format, options, *patterns, method, resolved, samples, length)
        request = replace(request, activations=activations, target=target, scale_channels=scale_channels, fit=fit)
        if self._model.root.holdings.has_own_names:
            from lazyckpt.steps.quantize.ggml_own_names import quantize_under_own_names

            return self._then(quantize_under_own_names(self._model, request))
        if fit is not None:
            return self._fitted(request)
        return self._then_rounded(steps.quantize.quantize(self._model, request))

    @replayed
    def dequantize(self, dtype: Any = None, *, include: Patterns = None, exclude: Patterns = None) -> "Checkpoint":
        """Detects each weight's format and decodes it, to the model's own dtype unless one is given.

        It also undoes GPTQ's scaling of channels, wherever no quantized weight has a part in that.
        """
        return self._then_rounded(steps.dequantize.dequantize(self._model, dtype, include, exclude))

    @replayed
    def fake_quantize(
        self,
        format: str,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        method: str | None = None,
        calibration: "lazyckpt.Calibration | Data | None" = None,
        samples: int | None = None,
        length: int | None = None,
        **options: Any,
    ) -> "Checkpoint":
        """Quantizes and dequantizes weights, so that they have a format's error but keep names and dtypes."""
        resolved = self._calibration(calibration)
        patterns = as_list(include, "include"), as_list(exclude, "exclude")
        request = steps.quantize.Request(format, options, *patterns, method, resolved, samples, length, fake=True)
        return self._then_rounded(steps.quantize.quantize(self._model, request))

    def calibrate(self, data: Data, *, samples: int | None = None, length: int | None = None) -> "lazyckpt.Calibration":
        """Each matrix's input statistics on `data`: a file of text, chats or token ids, a list of them, or "builtin".

        Of text it takes `samples` sequences (64) of up to `length` tokens (512). Nothing runs until they are needed.
        """
        source = self._settled()
        work = steps.calibrate.calibration_work(source, data, samples, length)
        calibrated = None
        for each in (steps.calibrate.with_backward_pass(work), work):
            model = steps.calibrate.as_model(source, each)
            calibrated = steps.quantize.Calibrated(each.statistics, model, work.tokens.sequences, calibrated)
        assert calibrated
        return lazyckpt.Calibration(calibrated, source, partial(Checkpoint, token=self._token))

    @replayed
    def lora_merge(
        self,
        adapter: Location,
        *,
        scaling: float | None = None,
        dtype: Any = None,
        strength: float = 1.0,
        expert_order: str | None = None,
        rounding: str = "stochastic",
        trained_on: str | None = None,
    ) -> "Checkpoint":
        """Merges an adapter from a folder, a file or the Hub, and adopts the tokenizer that was saved with it.

        `scaling` overrides the adapter's own scale, and `strength` multiplies it. `expert_order` is `"rank_major"` or
        `"grouped_by_expert"`, for an adapter of fused experts that does not record it. `rounding` is `"stochastic"`,
        which keeps a light delta in 16 bits, or `"nearest"`, which gives PEFT's bytes. If GPTQ has scaled the base's
        channels, `trained_on` says whether the adapter fits the `"original"` weights or the `"scaled"` ones.
        """
        source = self._adapter_model(adapter)
        merged = steps.lora.lora_merge(
            self._model,
            source,
            scaling=scaling,
            dtype=dtype,
            strength=strength,
            expert_order=expert_order,
            rounding=rounding,
            trained_on=trained_on,
        )
        return self._then(merged)

    @replayed
    def add_draft_head(self, algorithm: str = "eagle3", **options: Any) -> "Checkpoint":
        """Adds a speculative-decoding head. A new head must be trained before it speeds anything up."""
        return self._then(steps.draft.add_draft_head(self._model, algorithm, options, self._model_of))

    @replayed
    def cast(self, dtype: Any) -> "Checkpoint":
        """Converts every dense float tensor. Quantized weights and their scales stay as they are."""
        return self._then_rounded(steps.edits.cast(self._model, dtype))

    @replayed
    def select(self, *patterns: str) -> "Checkpoint":
        """Keeps only the tensors whose names match any of the patterns."""
        return self._then(steps.edits.keep(self._model, patterns, matching=True))

    @replayed
    def drop(self, *patterns: str) -> "Checkpoint":
        """Removes the tensors whose names match any of the patterns."""
        return self._then(steps.edits.keep(self._model, patterns, matching=False))

    @replayed
    def rename(self, mapping_or_function: Mapping[str, str] | Callable[[str], str]) -> "Checkpoint":
        """Renames tensors, by a function of the name or a mapping from whole tensor or module names."""
        return self._then(steps.rename.rename(self._model, mapping_or_function))

    @replayed
    def map(self, function: Callable[[Any], Any], *, include: Patterns = None) -> "Checkpoint":
        """Applies `function` to torch tensors of whole rows, from several threads. It must keep their shape.

        It gets a few rows at a time, and a function whose result depends on which rows come together is refused.
        """
        return self._then(steps.functions.map_rows(self._model, function, include))

    @replayed
    def apply(self, function: Callable[[str, Any], Any], *, include: Patterns) -> "Checkpoint":
        """Applies `function(name, tensor)` to whole torch tensors. It may change their shapes and dtypes."""
        return self._then(steps.functions.apply(self._model, function, include))

    @replayed
    def with_tensors(self, mapping: Mapping[str, Any]) -> "Checkpoint":
        """Adds or replaces tensors by name. They may be torch, NumPy or Dask arrays, or lazy tensors."""
        from lazyckpt.api.tensor import hazards_of, nodes_of

        model = steps.building.with_tensors(self._model, nodes_of(mapping, "with_tensors"))
        return self._then(replace(model, hazards=model.hazards + hazards_of(mapping)))

    @replayed
    def with_config(self, mapping: Mapping[str, Any]) -> "Checkpoint":
        """Adds or replaces settings of the config. A key may be dotted, as `text_config.rope_theta` is."""
        return self._then(steps.building.with_config(self._model, mapping))

    @replayed
    def keep_layers(self, indices: Iterable[int]) -> "Checkpoint":
        """Selects, reorders or repeats the language model's layers. Names and the config follow."""
        return self._then(steps.layers.keep_layers(self._model, indices))

    @replayed
    def text_only(self) -> "Checkpoint":
        """Extracts the language model from a multimodal model, dropping its vision and audio parts."""
        return self._then(steps.text_only.text_only(self._model))

    @replayed
    def resize_vocab(self, size: int) -> "Checkpoint":
        """Cuts tokens off the end of the vocabulary, or adds some whose rows are the mean of the old."""
        return self._then(steps.resize_vocab.resize_vocab(self._model, size))

    @replayed
    def merge(
        self,
        *others: "Checkpoint | Location",
        method: str = "linear",
        weights: ByPattern = None,
        base: "Checkpoint | Location | None" = None,
        density: ByPattern = None,
        t: ByPattern = None,
        epsilon: ByPattern = None,
        lambda_: ByPattern = None,
        normalize: bool | None = None,
        rescale: bool | None = None,
        filter_wise: bool | None = None,
        seed: int = 0,
        rounding: str = "stochastic",
    ) -> "Checkpoint":
        """Merges models by `linear`, `slerp`, `task_arithmetic`, `ties`, `dare_linear`, `dare_ties`, `della`,
        `della_linear` or `model_stock`, whose options mean what they do in mergekit.

        The first weight is this checkpoint's. The numeric options may be mappings by pattern. `rounding` is
        as for `lora_merge`. Adapters are merged by their deltas, with `linear` or `task_arithmetic`.
        """
        models = [self._model_of(other) for other in others]
        origin = None if base is None else self._model_of(base)
        merged = steps.merge.merge(
            self._model,
            models,
            origin,
            method=method,
            weights=weights,
            density=density,
            t=t,
            epsilon=epsilon,
            lambda_=lambda_,
            normalize=normalize,
            rescale=rescale,
            filter_wise=filter_wise,
            seed=seed,
            rounding=rounding,
        )
        return self._then(merged)

    def extract_lora(self, base: "Checkpoint | Location", *, rank: int) -> "Checkpoint":
        """Fits a LoRA adapter, in PEFT's format, to the difference between this checkpoint and `base`.

        It reads both models' norms, biases and embeddings, to carry whole those that differ.
        """
        return self._then(steps.extract.extract_lora(self._settled(), self._model_of(base), rank), stacklevel=3)

    def describe(self) -> Description:
        """The architecture, parameters, formats, tensors and side files. Reads no weight."""
        return Description(self._known())

    def rows(self) -> list[Row]:
        """Each tensor's name, dtype, shape, bytes and format, as `pandas.DataFrame` takes them."""
        return Description(self._settled()).rows()

    def check(self, *, target: str | None = None) -> "lazyckpt.Check":
        """Whether weights and config agree, and what each loader, or the `target`, will do. Reads no weight.

        If transformers is installed, it is asked which tensors are missing, unexpected or misshapen.
        """
        return lazyckpt.Check(self._known(), target, lists_tensors=True)

    @lists_options(SaveOptions)
    def explain(self, dst: Location | None = None, **options: Unpack[SaveOptions]) -> "lazyckpt.Plan":
        """What `save` would do with these options. Reads no weight and writes nothing."""
        if dst is None:
            return self._plan(usual_name(self._model), **options).plan
        job = self._plan(dst, **options)
        job.check()
        return job.plan

    @lists_options(SaveOptions)
    def save(self, dst: Location, **options: Unpack[SaveOptions]) -> "lazyckpt.Report":
        """Runs the recorded steps and writes the result, whole or not at all.

        Running an interrupted job again resumes it, and running a finished one again writes nothing.
        """
        started = time.monotonic()
        job = self._settled_for(dst, **options)._plan(dst, **options)
        job.started = started
        give_warnings(self._new_warnings(job.plan))
        report = job.run(options.get("progress"))
        give_warnings(report.later_warnings)
        return report

    @lists_options(SaveOptions)
    def release(
        self,
        dst: Location,
        variants: str | Iterable[str],
        *,
        calibration: "lazyckpt.Calibration | Data | None" = None,
        data: Data | None = None,
        method: str | None = None,
        target: str | None = None,
        samples: int | None = None,
        length: int | None = None,
        data_samples: int | None = None,
        data_length: int | None = None,
        dry_run: bool = False,
        **options: Unpack[SaveOptions],
    ) -> "lazyckpt.Release | lazyckpt.ReleasePlan":
        """Makes a family of builds from one read of this model, measures each on `data`, and writes their cards.

        A variant is a format's name, or `FAMILY@SIZE` for a `fit`. `calibration`, `method`, `target`,
        `samples` and `length` are as for `quantize`, and go to the variants that can use them. `{variant}` in `dst`
        stands for each one's folder or repo. Run again, it makes only what is missing. `dry_run` gives the plan.
        `data_samples` and `data_length` say how much of `data` to use, like `samples` and `length` in `evaluate`.
        """
        from lazyckpt.api.release.run import HeldOutData, ReleaseRun, SharedArguments

        with showing_progress(options.get("progress"), "Planning"):
            shared = SharedArguments(calibration, method, target, samples, length)
            run = ReleaseRun(self, dst, variants, shared, HeldOutData(data, data_samples, data_length), options)
            return run.explain() if dry_run else run.run()

    @lists_options(VerifyOptions)
    def verify(
        self,
        reference: "Checkpoint | Location",
        *,
        max_error: float | None = None,
        **options: Unpack[VerifyOptions],
    ) -> "lazyckpt.Comparison":
        """Compares each dequantized tensor with a reference checkpoint's. The result is false if any fails.

        A tensor fails if it, a row or a block of it differs by more than rounding explains. `max_error` also limits
        its relative error, and 0 asks for equal values. The default `min_cosine` is lowered for a coarsely rounded
        tensor, and one that you give is not.
        """
        from lazyckpt.reading.comparison import compare

        options = with_defaults(VerifyOptions, options, "verify")
        min_cosine = options.get("min_cosine")
        limits = _run_limits(options)
        models = (each._settled(limits, options["progress"]) for each in (self, self._checkpoint_of(reference)))
        with showing_progress(options["progress"], "Planning"):
            return compare(next(models), next(models), min_cosine, max_error, limits, options["progress"])

    @lists_options(RunOptions)
    def diff(
        self, other: "Checkpoint | Location", *, plot: Location | None = None, **options: Unpack[RunOptions]
    ) -> "lazyckpt.Diff":
        """What differs from another checkpoint: in decoded weights by layer and module, in settings and in tokens.

        It judges nothing. `plot` names a `.png`, `.svg` or `.pdf` file for a picture of the heat map.
        """
        from lazyckpt.reading.diff import diff, picture

        options = with_defaults(RunOptions, options, "diff")
        limits, progress = _run_limits(options), options["progress"]
        with showing_progress(progress, "Planning"):
            if plot is not None:
                picture.refuse_undrawable(plot)
            a, b = (each._settled(limits, progress) for each in (self, self._checkpoint_of(other)))
            return diff(a, b, plot, limits, progress)

    @lists_options(RunOptions)
    def evaluate(
        self,
        reference: "Checkpoint | Location",
        data: Data,
        *,
        samples: int | None = None,
        length: int | None = None,
        device: str = "auto",
        max_device_memory: int | str | None = None,
        **options: Unpack[RunOptions],
    ) -> "lazyckpt.Evaluation":
        """Runs this model and a reference on `data`, a layer at a time, and compares their predictions."""
        from lazyckpt.engine.budget import on_device

        options = with_defaults(RunOptions, options, "evaluate")
        limits = on_device(_run_limits(options), device, max_device_memory)
        results = evaluate_checkpoints({"": self}, reference, data, samples, length, limits, options, token=self._token)
        return results[""]

    @lists_options(RunOptions)
    def load_into(self, module: Any, *, strict: bool = True, **options: Unpack[RunOptions]) -> "UnmatchedKeys":
        """Loads the weights into a torch module, even on the meta device. A DTensor reads only its shard.

        Unless `strict` is false, names that only one side has are refused. They are returned, as by torch.
        """
        from lazyckpt.reading.filling import load_into

        options = with_defaults(RunOptions, options, "load_into")
        limits, progress = _run_limits(options), options["progress"]
        with showing_progress(progress, "Planning"):
            model = self._settled(limits, progress)
            unmatched, messages = load_into(model, module, strict=strict, limits=limits, progress=progress)
        give_warnings(messages)
        return unmatched

    def __getitem__(self, key: str) -> "lazyckpt.LazyTensor":
        node = self._settled().find(key) if isinstance(key, str) else None
        if node is None:
            raise _MissingTensorError(f"There is no tensor named {key}.")
        return lazyckpt.LazyTensor(node, self._settled().hazards)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in self._settled().items())

    def __len__(self) -> int:
        return self._settled().tensor_count

    def __bool__(self) -> bool:
        return self._model.tensor_count > 0

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        size = format_size(self._model.nbytes)
        names = "".join(f", {step.name}" for step in self._model.steps)
        return f"<Checkpoint: {self._model.tensor_count} tensors, {size}{names}>"

    def _repr_html_(self) -> str:
        description = self.describe()
        pending = "\nThe formats are provisional until fit has run." * bool(self._unsettled and self._unsettled.works)
        return as_html(f"{self!r}\n{description._caption()}{pending}", description._rows())

    def _then(self, model: Model, stacklevel: int = 4) -> "Checkpoint":
        """Wraps a transformed model as a new `Checkpoint`, and issues the transform's warnings."""
        new_steps = model.steps[len(self._model.steps) :]
        for step in new_steps if self._warns else ():
            give_warnings(step.warnings, stacklevel=stacklevel)
        return Checkpoint(model, token=self._token)

    def _then_rounded(self, model: Model) -> "Checkpoint":
        """Wraps a cast or quantized model as a `Checkpoint`, and checks that an earlier merge's change survives."""
        from lazyckpt.steps.survival.later import follow_deltas

        return self._then(follow_deltas(self._model, model), stacklevel=5)

    def _with_model(self, model: Model, *, warns: bool = True) -> "Checkpoint":
        checkpoint = Checkpoint(model, token=self._token)
        checkpoint._warns = warns
        return checkpoint

    def _fitted(self, request: "Request") -> "Checkpoint":
        """Quantizes to a size. If the model must run before the formats can be chosen, that is left for later."""
        from lazyckpt.engine.output import weight_file_sizes
        from lazyckpt.steps.quantize.fit import Fit
        from lazyckpt.steps.survival.later import follow_deltas

        fit = Fit(self._model, request, weight_file_sizes)
        follow = partial(follow_deltas, self._model)
        result = self._then(follow(fit.provisional() if fit.pending else fit.settled()), stacklevel=5)
        if fit.pending:
            result._unsettled = Unsettled(fit.pending, fit.settled, fit.recalled).then(follow)
        return result

    def _settled(self, limits: "Limits | None" = None, progress: "Progress" = None) -> Model:
        """The model with its final formats. If `fit` has yet to choose them, the model runs on the data first."""
        return self._unsettled.settle(limits, progress) if self._unsettled else self._model

    def _known(self) -> Model:
        """The model with its final formats if they can be had without running it, and else the provisional one."""
        return self._model if self._unsettled and self._unsettled.works else self._settled()

    def _settled_for(self, dst: Location, **options: Unpack[SaveOptions]) -> "Checkpoint":
        """Does the runs that `fit` needs as the first part of a save, so that a later process can resume from them."""
        from lazyckpt.engine.budget import save_limits

        if not self._unsettled:
            return self
        progress = options.get("progress")
        # After an interruption, the provisional plan would not know how much of the rest is done.
        is_resumed = all(work.was_finished() for work in self._unsettled.works)
        if not is_resumed and (decision := self._plan(dst, **options).run_earlier(progress)):
            return self._with_model(self._unsettled.recalled(decision))
        limits = save_limits(with_defaults(SaveOptions, options, "save"))
        return self._with_model(self._unsettled.settle(limits, progress, resumable=True))

    def _new_warnings(self, plan: "lazyckpt.Plan") -> list[str]:
        """The plan's warnings that the steps did not give when they were called."""
        given = {message for step in self._model.steps for message in step.warnings}
        return [message for message in plan.warnings if message not in given]

    def _checkpoint_of(self, source: "Checkpoint | Location") -> "Checkpoint":
        return source if isinstance(source, Checkpoint) else Checkpoint.open(source, token=self._token)

    def _model_of(self, source: "Checkpoint | Location") -> Model:
        """The internal `Model` of another `Checkpoint`, or of a path or repo, opened with this one's Hub token."""
        return self._checkpoint_of(source)._settled()

    def _calibration(self, calibration: Any) -> "Calibrated | Imatrix | Data | None":
        from lazyckpt.api.calibration import resolve_calibration

        return resolve_calibration(calibration, self._model_of, token=self._token)

    def _adapter_model(self, adapter: "Checkpoint | Location") -> Model:
        """Opens a LoRA adapter. In a folder that also holds a whole model, it picks the adapter's file."""
        if isinstance(adapter, Checkpoint):
            return adapter._settled()
        folder, entry = locate(adapter, token=self._token)
        return _read(folder, entry or adapter_file(folder.names))

    def _plan(self, dst: Location, group_size: int = 1, /, **options: Unpack[SaveOptions]) -> "Job":
        from lazyckpt.engine.job import Job

        options = with_defaults(SaveOptions, options, "save")
        if options["token"] is None:
            options["token"] = self._token
        with showing_progress(options["progress"], "Planning"), collector_paused():
            return Job(self._known(), dst, options, self._unsettled.works if self._unsettled else (), group_size)


def evaluate_checkpoints(
    candidates: Mapping[_Name, Checkpoint | Location],
    reference: Checkpoint | Location,
    data: Data,
    samples: int | None,
    length: int | None,
    limits: "Limits",
    options: RunOptions,
    *,
    token: str | bool | None,
) -> "lazyckpt.Evaluations[_Name]":
    """Opens the candidates and the reference, runs any `fit` that they wait for, and evaluates them."""
    from lazyckpt.api.evaluation import evaluate

    def model_of(source: Checkpoint | Location) -> Model:
        checkpoint = source if isinstance(source, Checkpoint) else Checkpoint.open(source, token=token)
        return checkpoint._settled(limits, options["progress"])

    models = {name: partial(model_of, source) for name, source in candidates.items()}
    with showing_progress(options["progress"], "Planning"):
        return evaluate(models, model_of(reference), data, samples, length, limits, options["progress"])


def _run_limits(options: RunOptions) -> "Limits":
    from lazyckpt.engine.budget import run_limits

    return run_limits(options)


def _read(folder: Folder, entry: str | None) -> Model:
    with collector_paused():
        model = read_model(folder, entry)
    model = replace(model, neighbour=folder.neighbour, repo_file=folder.repo_file, listing=folder.names)
    return replace(model, source_scaling=model.root.scaling)

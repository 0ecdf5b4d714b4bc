"""One output of a job: a model laid out as files, and the store that takes them."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lazyckpt.containers import writer_for
from lazyckpt.containers.layout import Layout, Writer
from lazyckpt.engine import disclosure
from lazyckpt.engine.budget import CapError, Limits, default_cap
from lazyckpt.engine.compute import Computation
from lazyckpt.engine.documents import OutputCard
from lazyckpt.engine.options import DEFAULT_SHARD_SIZE, SaveOptions
from lazyckpt.engine.provenance import job_identity, public_provenance
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import refuse_hazards
from lazyckpt.loaders.output import Judgement, judge_output, with_ignored_head_compared
from lazyckpt.model import Model
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.filenames import CHANNEL_SCALING
from lazyckpt.storage.identity import JobIdentity
from lazyckpt.storage.sizes import parse_size


class Output:
    """A model laid out as output files, with the destination they go to. Building it reads no weight."""

    def __init__(
        self, model: Model, location: str | os.PathLike[str], options: SaveOptions, limits: Limits, group_size: int = 1
    ) -> None:
        """`group_size` outputs, this one included, share the memory of `limits`."""
        writer, destination = _choose_writer(model, location, options)
        self._settings: dict[str, Any] = {"container": writer.container, "compression": options["compression"]}
        self.destination = destination
        self.store = destination.open_store(writer.needs, single_file=writer.single_file)
        self._local_inputs: dict[Path, None] = {}
        self.protect_inputs_of(model)
        copy = disclosure.copy_patterns(options["copy"])
        model = self._with_shareable_files(model, writer, copy)
        # A loader takes a folder, in which the config lies beside the weights.
        is_for_loaders = writer.container == "safetensors" and not writer.single_file
        model = with_ignored_head_compared(model) if is_for_loaders else model
        model = writer.prepare(model, options["pre_tokenizer"])
        judgement = judge_output(model) if is_for_loaders else Judgement({}, [], [])
        card = OutputCard(model, writer, destination, copy)
        self.model, self.layout = card.lay_out(model, writer, self.store, judgement.loaders)
        _refuse_beyond_fit(self.model, self.layout)
        self.scale_store_to((limits.max_memory or default_cap()) // group_size)
        allowed = refuse_hazards([*self.model.hazards, *judgement.hazards], limits.allowed)
        self.warnings = [*allowed, *judgement.warnings, *self.store.warnings(self.layout)]
        self.loaders: Mapping[str, str] = judgement.loaders

    @cached_property
    def identity(self) -> JobIdentity:
        """A fingerprint of the transforms, inputs and output files, by which a rerun finds progress to resume."""
        return job_identity(self.model, self.layout.files, self._settings)

    def scale_store_to(self, memory: int) -> None:
        """Sizes the store's connections for a memory cap, and sets `store_needs`."""
        self.store.scale_to(memory)
        self.store_needs = self.store.needs(self.layout.sizes)

    def protect_inputs_of(self, model: Model) -> None:
        """Has `check` refuse a destination that would replace what a model reads."""
        self.store.protect_inputs(model.sources)
        self._local_inputs |= dict.fromkeys(model.local_inputs)

    def check(self) -> None:
        """Refuses a destination that cannot be written, with an `OccupiedError` if a checkpoint is already there."""
        self.store.check(list(self._local_inputs), self.layout)

    def _with_shareable_files(self, model: Model, writer: Writer, copy: Sequence[str]) -> Model:
        """Chooses the side files to copy, and removes local paths and private repos' names from them."""
        if copy and not writer.takes_side_files:
            raise RefusedError(f"copy: {self.store.label} is one file, and takes no others. Write a folder.")
        model = disclosure.with_copies(model, copy)
        if not writer.takes_side_files:
            return model
        model = disclosure.without_outside_links(model, copy)
        hidden = self.store.private_repos(disclosure.input_repos(model), disclosure.mentioned_repos(model))
        if hidden:  # What an earlier run wrote for a private destination must not be reused.
            self._settings["private_repos"] = writer.private_repos = sorted(hidden)
        return disclosure.redacted(model, hidden)


def planned_beside(outputs: Sequence[Output], plan: Callable[[], Computation]) -> Computation:
    """Plans a computation beside the outputs' stores, which give up their further connections if the cap is short."""
    try:
        return plan()
    except CapError:
        if not any(output.store_needs.spare for output in outputs):
            raise
    for output in outputs:
        output.scale_store_to(0)
    return plan()


def weight_file_sizes(model: Model, container: str) -> list[int]:
    """The size of each file of weights that a save on a disk would write in this container, with default options."""
    name = "model" if container == "safetensors" else f"model.{container}"
    writer = writer_for(model, Destination(name), container, parse_size(DEFAULT_SHARD_SIZE, "shard"), None, None)
    writer.max_shard_size = writer.unasked_shard_size or writer.max_shard_size
    try:
        model = writer.prepare(model, None)
    except RefusedError as refusal:
        try:  # The save may yet name a pre-tokenizer that cannot be told from the model's files.
            model = writer.prepare(model, "default")
        except RefusedError:
            raise refusal from None
    return _weight_file_sizes(writer.lay_out(model, public_provenance(model)))


def _weight_file_sizes(layout: Layout) -> list[int]:
    """The sizes of the files that hold tensors, and of the record of how their channels were scaled."""
    return [
        file.size for file in layout.files if file.tensor_count or file.path.endswith((".safetensors", CHANNEL_SCALING))
    ]


def _refuse_beyond_fit(model: Model, layout: Layout) -> None:
    """Refuses weight files that are larger together than `quantize` was told to make them."""
    if model.size_limit and model.root.quantized and (size := sum(_weight_file_sizes(layout))) > model.size_limit:
        raise RefusedError(
            f"The weight files would take {size:,} bytes, and fit allows {model.size_limit:,}. A later step, or an "
            "option of save, has added to them. Make fit the last step, or write fewer files (--max-shard-size)."
        )


def destination_of(location: str | os.PathLike[str], options: SaveOptions) -> Destination:
    """A location, with those options of a save that say how to write there."""
    return Destination(
        location,
        overwrite=options["overwrite"],
        token=options["token"],
        private=options["private"],
        create_pr=options["create_pr"],
        commit_message=options["commit_message"],
    )


def _choose_writer(model: Model, location: str | os.PathLike[str], options: SaveOptions) -> tuple[Writer, Destination]:
    max_shard_size = parse_size(options.get("max_shard_size", DEFAULT_SHARD_SIZE), "max_shard_size")
    destination = destination_of(location, options)
    writer = writer_for(
        model, destination, options["container"], max_shard_size, options["compression"], options["pre_tokenizer"]
    )
    if "max_shard_size" not in options and writer.unasked_shard_size:
        writer.max_shard_size = writer.unasked_shard_size
    return writer, destination

"""Decides which outputs get a new model card, and which cards and licences at a destination may be replaced."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from posixpath import dirname
from typing import TYPE_CHECKING, Any

from lazyckpt.cards.build import describe_build
from lazyckpt.cards.plot import PLOT, PLOT_LINE, is_own_plot
from lazyckpt.cards.seal import unedited_text
from lazyckpt.containers.layout import Layout, Writer
from lazyckpt.containers.own_files import is_licence
from lazyckpt.engine.provenance import public_provenance
from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.storage.addresses import HUB_SCHEME, HubAddress
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.filenames import CARD, MANIFEST, has_model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import MemorySource
from lazyckpt.storage.store import Store

if TYPE_CHECKING:
    from lazyckpt.cards.card import Card

_BESIDE = "The folder on the Hub also gets a card and the licence, unless it has a card or a model of someone else's."


class OutputCard:
    """The card of one save. Where the source's card would be untrue of the output, it writes a new one."""

    def __init__(self, model: Model, writer: Writer, destination: Destination, copy: Collection[str]) -> None:
        self._place = "."
        self._repo = None
        if destination.on_hub:
            address = HubAddress.parse(str(destination.location))
            folder = replace(address, path=dirname(address.path)) if writer.single_file else address
            self._place, self._repo = f"{HUB_SCHEME}{folder}", address.repo
        is_model = model.adapts is not None or all(step.gives_weights for step in model.steps)  # Not a calibration.
        # A single file on the Hub shares its folder, whose card is therefore written only as the file is published.
        self._lies_beside = is_model and destination.on_hub and writer.single_file
        would_have_card = writer.carries_card and (
            CARD in model.files or (destination.on_hub and "repo" in model.origin)
        )
        self._is_new = is_model and bool(model.steps) and would_have_card and CARD not in copy

    def lay_out(self, model: Model, writer: Writer, store: Store, loaders: Mapping[str, str]) -> tuple[Model, Layout]:
        """Lays a model out with its card. Returns the model with the side files that are written, and the layout."""
        provenance = public_provenance(model)
        if not self._is_new:
            model = replace(model, files=store.side_files(model.files, model.origin, has_new_card=False))
            if not self._lies_beside:
                return model, writer.lay_out(model, provenance)

        from lazyckpt.cards.card import Card  # Here, so that a job without a card starts sooner.
        from lazyckpt.cards.subject import Subject

        recipe = provenance["recipe"]
        subject = Subject.of(model, recipe, self._repo)
        model = replace(model, notes=(*model.notes, *filter(None, [subject.card.problem])))

        def card_for(sizes: Mapping[str, int]) -> Card:
            build = describe_build(model, recipe, sizes, loaders, name=_name_of(model, recipe), place=self._place)
            return Card(subject, [build], self._place)

        if self._lies_beside:
            layout = writer.lay_out(model, provenance)
            card = card_for(layout.sizes)
            store.publish_with(partial(_beside_single_file, card))
            left = {path: why for path, why in layout.left_behind.items() if path not in (CARD, *subject.licences)}
            return replace(model, notes=(*model.notes, _BESIDE)), replace(layout, left_behind=left)

        files = {path: file for path, file in model.files.items() if path != CARD}
        files |= {path: MemorySource(data, path) for path, data in subject.licences.items() if path not in files}
        if PLOT_LINE in subject.card.text:  # The source is a build itself, and the plot is that of its own family.
            files.pop(PLOT, None)
        is_packed = writer.container != "safetensors"  # The card then lies inside, and cannot give the output's size.
        bare = None if is_packed else writer.lay_out(replace(model, files=files), provenance)
        files[CARD] = MemorySource(card_for(bare.sizes if bare else {}).to_bytes(), CARD)
        model = replace(model, files=store.side_files(files, model.origin, has_new_card=True))
        return model, bare.with_editable(CARD, files[CARD]) if bare else writer.lay_out(model, provenance)


def foreign_files(folder: Folder, files: Mapping[str, bytes]) -> list[str]:
    """Those of `files` that the folder has in another version, which is not lazyckpt's to replace.

    They are a card that someone wrote or edited, another's picture, a licence, and whatever `verify` checks against
    the manifest.
    """
    recorded = _recorded_files(folder)
    is_ours = {CARD: unedited_text, PLOT: is_own_plot}
    return [
        path
        for path in differing_files(folder, files)
        if (file := folder.neighbour(path))
        and (path in recorded or is_licence(path) or (path in is_ours and not is_ours[path](file)))
    ]


def differing_files(folder: Folder, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those of `files` that the folder lacks, or has with other content."""
    return {path: data for path, data in files.items() if not ((file := folder.neighbour(path)) and file.holds(data))}


def _recorded_files(folder: Folder) -> Collection[str]:
    manifest = folder.neighbour(MANIFEST)
    if manifest is None:
        return ()
    try:
        records = read_object(manifest).get("files")
    except RefusedError:
        records = None
    return [MANIFEST, *(records if isinstance(records, dict) else ())]


def _beside_single_file(card: "Card", folder: Folder) -> dict[str, bytes]:
    """The card and the licences to publish with a single file. Nothing, if the folder is about another model."""
    (build,) = card.builds
    if CARD in folder.names:
        text = None if CARD in _recorded_files(folder) else unedited_text(folder.file(CARD))
        joined = card.joined_to(text, folder.names) if text else None
    else:
        joined = None if has_model(set(folder.names).difference(build.files)) else card
    if joined is None:
        return {}
    joined = joined.placed_in(folder)
    return differing_files(folder, {**joined.subject.licences, CARD: joined.to_bytes()})


def _name_of(model: Model, recipe: Sequence[Mapping[str, Any]]) -> str:
    """A build's name in the table: the formats that it was quantized to, or else how its weights are stored."""
    formats = []
    for step in recipe:
        if step["step"] == "quantize":
            formats.append(str(step["format"]))
        elif step["step"] == "dequantize":
            formats.clear()
    if formats:
        return " and ".join(dict.fromkeys(formats))
    parts = model.components.values()
    with contextlib.suppress(RefusedError):  # The weights may be in a format that lazyckpt cannot read.
        if any(part.quantization_config or part.quantized for part in parts):
            return "quantized"
        if dtypes := {dtype.name for part in parts if (dtype := part.main_dtype())}:
            return " and ".join(sorted(dtypes))
    return "model"

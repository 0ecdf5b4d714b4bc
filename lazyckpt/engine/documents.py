"""Decides which outputs get a new model card, and which cards and licences at a destination may be replaced."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from posixpath import dirname
from typing import TYPE_CHECKING, Any

from lazyckpt.cards.build import describe_build
from lazyckpt.cards.seal import unedited_text
from lazyckpt.containers.layout import Layout, Writer
from lazyckpt.containers.own_files import is_licence
from lazyckpt.engine.provenance import public_provenance
from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.storage.addresses import HUB_SCHEME, HubAddress
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.filenames import CARD, MANIFEST
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.store import Store

if TYPE_CHECKING:
    from lazyckpt.cards.card import Card

_LARGEST_LICENCE = 10 * MIB


class OutputCard:
    """The card of one save. Where the source's card would be untrue of the output, it writes a new one."""

    def __init__(self, model: Model, writer: Writer, destination: Destination, copy: Collection[str]) -> None:
        self._place = "."
        self._repo = None
        if destination.on_hub:
            address = HubAddress.parse(str(destination.location))
            folder = replace(address, path=dirname(address.path)) if writer.single_file else address
            self._place, self._repo = f"{HUB_SCHEME}{folder}", address.repo
        # A single file on the Hub shares its folder, whose card is therefore written only as the file is published.
        self._lies_beside = destination.on_hub and writer.single_file
        self._is_packed = writer.container != "safetensors"
        would_have_card = CARD in model.files or (destination.on_hub and "repo" in model.origin)
        self._is_new = bool(model.steps) and would_have_card and writer.carries_card and CARD not in copy

    def lay_out(self, model: Model, writer: Writer, store: Store, loaders: Mapping[str, str]) -> tuple[Model, Layout]:
        """Lays a model out with its card. Returns the model with the side files that are written, and the layout."""
        provenance = public_provenance(model)
        if self._is_new and self._is_packed:  # The card lies inside, so it cannot give the output's size.
            model = _with_card(model, self._card(model, {}, loaders))
        elif self._is_new:
            without = replace(model, files={path: file for path, file in model.files.items() if path != CARD})
            layout = writer.lay_out(without, provenance)
            model = _with_card(model, self._card(model, layout.sizes, loaders))
            store.side_files(model.files, model.origin, has_new_card=True)
            return model, layout.with_editable(CARD, model.files[CARD])
        model = replace(model, files=store.side_files(model.files, model.origin, has_new_card=self._is_new))
        layout = writer.lay_out(model, provenance)
        if self._lies_beside:
            card = self._card(model, layout.sizes, loaders)
            store.publish_with(partial(_beside_single_file, card, licence_files(card)))
            model = _noting_problem(model, card)
        return model, layout

    def _card(self, model: Model, sizes: Mapping[str, int], loaders: Mapping[str, str]) -> "Card":
        from lazyckpt.cards.card import Card  # Here, so that a job without a card starts sooner.
        from lazyckpt.cards.subject import Subject

        recipe = public_provenance(model)["recipe"]
        build = describe_build(model, recipe, sizes, loaders, name=_name_of(model, recipe), place=self._place)
        return Card(Subject.of(model, recipe, self._repo), [build], self._place)


def licence_files(card: "Card") -> dict[str, bytes]:
    """The source's licence files, for a folder that did not get them as side files."""
    files = card.subject.licences
    return {path: file.read(0, file.size) for path, file in files.items() if file.size <= _LARGEST_LICENCE}


def foreign_files(folder: Folder, files: Mapping[str, bytes]) -> list[str]:
    """Those of `files` that the folder has in another version, which is not lazyckpt's to replace.

    They are a card that someone wrote or edited, a licence, and whatever `verify` checks against the manifest.
    """
    recorded = _recorded_files(folder)
    return [
        path
        for path in differing_files(folder, files)
        if (file := folder.neighbour(path))
        and (path in recorded or is_licence(path) or (path == CARD and unedited_text(file) is None))
    ]


def differing_files(folder: Folder, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those of `files` that the folder lacks, or has with other content."""
    return {path: data for path, data in files.items() if not _holds(folder.neighbour(path), data)}


def _holds(file: ByteSource | None, data: bytes) -> bool:
    return file is not None and file.size == len(data) and file.read(0, file.size) == data


def _recorded_files(folder: Folder) -> Collection[str]:
    manifest = folder.neighbour(MANIFEST)
    if manifest is None:
        return ()
    try:
        records = read_object(manifest).get("files")
    except RefusedError:
        records = None
    return [MANIFEST, *(records if isinstance(records, dict) else ())]


def _beside_single_file(card: "Card", licences: Mapping[str, bytes], folder: Folder) -> dict[str, bytes]:
    """The card and the licences to publish with a single file. Nothing, if the folder is about another model."""
    from lazyckpt.storage.hub.branch import is_weight_file

    (build,) = card.builds
    if CARD in folder.names:
        text = None if CARD in _recorded_files(folder) else unedited_text(folder.file(CARD))
        joined = card.joined_to(text, folder.names) if text else None
    else:
        others = set(folder.names).difference(build.files)
        joined = None if any(is_weight_file(path) and "/" not in path for path in others) else card
    if joined is None:
        return {}
    lacking = {path: data for path, data in licences.items() if path not in folder.names}
    return differing_files(folder, {**lacking, CARD: joined.to_bytes()})


def _with_card(model: Model, card: "Card") -> Model:
    model = replace(model, files={**model.files, CARD: MemorySource(card.to_bytes(), CARD)})
    return _noting_problem(model, card)


def _noting_problem(model: Model, card: "Card") -> Model:
    problem = card.subject.card.problem
    return replace(model, notes=(*model.notes, problem)) if problem else model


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
    if model.root.quantization_config or not model.root.fits_in_folder:
        return "quantized"
    dtypes = {dtype.name for part in model.components.values() if (dtype := part.main_dtype())}
    return " and ".join(sorted(dtypes)) or "model"

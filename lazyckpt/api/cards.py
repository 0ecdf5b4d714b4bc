"""The cards of a family of builds, and putting them into outputs that exist already."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lazyckpt.cards.build import Build, Evaluated, describe_build
from lazyckpt.cards.lineage import Lineage, hub_id
from lazyckpt.cards.plot import PLOT, figure_class, plot
from lazyckpt.engine import disclosure, documents
from lazyckpt.engine.options import SaveOptions, with_defaults
from lazyckpt.engine.output import destination_of
from lazyckpt.engine.provenance import public_provenance
from lazyckpt.engine.report import Plan, Report
from lazyckpt.errors import RefusedError
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor, named_repos
from lazyckpt.storage.addresses import HubAddress, is_on_hub
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.store import Store

__all__ = [
    "Build",
    "build_of",
    "family_files",
    "has_base_on_hub",
    "published_folder",
    "put_files",
    "refuse_missing_plotter",
]


def build_of(result: Report | Plan, name: str, place: str, evaluation: Evaluated | None = None) -> Build:
    """Describes what a save wrote to the folder `place`, or would write, with its figures if it was evaluated."""
    plan = result.plan if isinstance(result, Report) else result
    recipe = public_provenance(plan._model)["recipe"]
    build = describe_build(plan._model, recipe, plan.files, plan.loaders, name=name, place=place)
    return build if evaluation is None else build.measured(evaluation)


def has_base_on_hub(source: Model) -> bool:
    """Whether any model that `source` was made from has a Hub id, by which a card could name it."""
    return any(map(hub_id, Lineage.of(source.origin, public_provenance(source)["recipe"]).bases))


def refuse_missing_plotter() -> None:
    """Refuses, with the install command, if the card of a measured family could not get its plot."""
    figure_class()


def family_files(
    source: Model,
    builds: Sequence[Build],
    place: str,
    location: str | os.PathLike[str],
    options: SaveOptions,
    *,
    calibration: str | None = None,
    data: str | None = None,
) -> dict[str, bytes]:
    """The licence files, the plot and the card for the folder `location`, which the builds know as `place`.

    All builds were quantized from `source`. `calibration` and `data` describe those texts in a few words.
    """
    from lazyckpt.cards.card import Card
    from lazyckpt.cards.subject import Subject

    source = disclosure.without_outside_links(source, disclosure.copy_patterns(options.get("copy")))
    siblings = {build.place: _repo_of(build.place) for build in builds}
    mentioned = [*disclosure.mentioned_repos(source), *named_repos([list(build.recipe) for build in builds])]
    mentioned += filter(None, siblings.values())
    store = _store_at(location, options)
    hidden = store.private_repos(disclosure.input_repos(source), mentioned)
    source = disclosure.redacted(source, hidden)
    redactor = Redactor(hidden)
    shown = [
        replace(build, recipe=redactor.data(list(build.recipe)))
        for build in builds
        if siblings[build.place] not in hidden
    ]
    subject = Subject.of(source, public_provenance(source)["recipe"], _repo_of(place))
    folder = store.published()
    picture = {PLOT: plot(shown)} if any(build.kl is not None for build in shown) else {}
    has_plot = bool(picture) and not documents.foreign_files(folder, picture)
    calibration, data = (text and redactor.text(text) for text in (calibration, data))
    card = Card(subject, shown, place, calibration, data, has_plot=has_plot).placed_in(folder)
    return {**card.subject.licences, **picture, CARD: card.to_bytes()}


def put_files(location: str | os.PathLike[str], files: Mapping[str, bytes], options: SaveOptions) -> list[str]:
    """Puts small files into an output's folder, in one commit on the Hub. Returns those that it may not replace.

    It never replaces someone's own card or picture, a licence, or a file that `lazyckpt.json` lists.
    """
    if outside := [path for path in files if {"", ".", ".."} & set(path.replace("\\", "/").split("/"))]:
        raise RefusedError(f"Expected a path within the output's folder, found {outside[0]!r}.")
    kept: list[str] = []

    def changes(folder: Folder) -> dict[str, bytes]:
        kept[:] = documents.foreign_files(folder, files)
        return documents.differing_files(folder, {path: data for path, data in files.items() if path not in kept})

    _store_at(location, options).amend(changes)
    return kept


def published_folder(location: str | os.PathLike[str], options: SaveOptions) -> Folder:
    """The files in an output's folder. There are none if the folder or repo does not exist."""
    return _store_at(location, options).published()


def _store_at(location: str | os.PathLike[str], options: SaveOptions) -> Store:
    return destination_of(location, with_defaults(SaveOptions, options, "save")).open_store((), single_file=False)


def _repo_of(place: str) -> str | None:
    return HubAddress.parse(place).repo if is_on_hub(place) else None

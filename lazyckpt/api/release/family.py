"""The builds of a release as its folders record them, from this run and from earlier ones, and their cards."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lazyckpt.api import cards
from lazyckpt.api.release.record import RECORD, RecordedBuild, ReleaseRecord
from lazyckpt.api.release.variants import SHARED_FOLDER, ReleasePlaces, Variant
from lazyckpt.cards.plot import PLOT
from lazyckpt.engine.options import SaveOptions
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import give_warnings
from lazyckpt.model import Model
from lazyckpt.storage.credentials import without_credentials
from lazyckpt.storage.filenames import CARD, MANIFEST
from lazyckpt.storage.folder import Folder


class ReleasedFamily:
    """Every build of one model at a release's destination."""

    def __init__(
        self, places: ReleasePlaces, variants: Sequence[Variant], source: str | None, options: SaveOptions
    ) -> None:
        """Reads the records in the variants' folders, and in those that they name. It drops changed builds."""
        self.source = source
        """The digest of the model that is being released. None if it cannot be recognised again."""
        self._variants = variants
        self._places = places
        self._options = options
        self._entries: dict[str, dict[str, RecordedBuild]] = {}
        """By folder, and then by the variant's name in lower case."""
        waiting = [SHARED_FOLDER, *(variant.folder for variant in variants)]
        while waiting:
            if (name := waiting.pop(0)) in self._entries:
                continue
            folder = self.listing(name)
            record = ReleaseRecord.read(folder)
            waiting += record.siblings
            self._entries[name] = {}
            for entry in record.entries:
                if entry.is_in(folder):
                    # The family may have been moved or copied since.
                    self.put(name, replace(entry, build=replace(entry.build, place=places.public_place(name))))

    def __iter__(self) -> Iterator[tuple[str, RecordedBuild]]:
        """Yields each build with its folder, from the largest to the smallest."""
        pairs = [(folder, entry) for folder, entries in self._entries.items() for entry in entries.values()]
        return iter(sorted(pairs, key=lambda pair: (-pair[1].build.size, pair[1].build.name)))

    def find(self, folder: str, name: str) -> RecordedBuild | None:
        return self._entries[folder].get(name.lower())

    def put(self, folder: str, entry: RecordedBuild) -> None:
        self._entries[folder][entry.build.name.lower()] = entry

    def listing(self, folder: str) -> Folder:
        """The files that one of the folders has now."""
        return cards.published_folder(self._places.location(folder), self._options)

    def remove(self, folder: str, entry: RecordedBuild) -> None:
        del self._entries[folder][entry.build.name.lower()]

    def location_of(self, folder: str, entry: RecordedBuild) -> str:
        """The path or address by which a build is opened: its first file if that loads by itself, else its folder."""
        location = self._places.location(folder)
        return f"{location}/{next(iter(entry.build.files))}" if entry.build.has_own_file else location

    def is_of_other_model(self, entry: RecordedBuild) -> bool:
        """Whether a build's source is not known to be this one."""
        return entry.source is None or entry.source != self.source

    def _left_behind(self) -> list[tuple[str, RecordedBuild]]:
        """The builds that were not asked for, and may be of another model, with their folders."""
        asked = {variant.name.lower() for variant in self._variants}
        return [pair for pair in self if pair[1].build.name.lower() not in asked and self.is_of_other_model(pair[1])]

    def refuse_other_models(self) -> None:
        """Refuses to take another model's cards unasked, or to replace a build that such a card will go on listing."""
        left = self._left_behind()
        named = (self.find(variant.folder, variant.name) for variant in self._variants)
        # Without `overwrite`, saving such a build again is refused, or else shows that the source is the same.
        is_remade = any(entry and self.is_of_other_model(entry) for entry in named)
        if left and not is_remade and not self._options.get("overwrite"):
            raise RefusedError(
                f"The destination has {some(entry.build.name for _, entry in left)} from another source, or from files "
                "whose times have changed. If the source is the same, name one of those variants too. Otherwise choose "
                "another destination, or pass overwrite=True (--overwrite), which takes them out of the cards."
            )
        renewed = {variant.folder for variant in self._variants}
        stale = [entry for folder, entry in left if folder not in renewed and not self._places.holds_others(folder)]
        if stale and is_remade and self._options.get("overwrite"):
            raise RefusedError(
                f"The cards of {some(entry.build.name for entry in stale)}, which are from another source, list builds "
                "that this would replace. Name those variants too, or delete them first."
            )

    def forget_other_models(self) -> None:
        """Drops the builds that may be of another model and were not made again, with a warning."""
        left = self._left_behind()
        for folder, entry in left:
            self.remove(folder, entry)
        if names := some(entry.build.name for _, entry in left):
            give_warnings([f"The source has changed since {names} was made. Name it again to have it in the card."])

    def forget_other_data(self) -> None:
        """Drops all figures if some are of other tokens than others, since one table cannot compare those."""
        if len({entry.tokens for _, entry in self if entry.tokens}) > 1:
            for folder, entry in self:
                build = replace(entry.build, kl=None, kl_p99=None, top1=None, tokens=None)
                self.put(folder, replace(entry, build=build, data=None, tokens=None))

    def publish(self, source: Model) -> tuple[list[str], list[str]]:
        """Gives each folder that has a build, or holds the others, its record, the family's card and the plot.

        Returns the paths or addresses of those cards, and of those plots.
        """
        published: dict[str, list[str]] = {CARD: [], PLOT: []}
        entries = [entry for _, entry in self]
        calibration = _if_all_agree(entry.calibration for entry in entries)
        data = _if_all_agree(entry.data for entry in entries)
        builds = [entry.build for entry in entries]
        folders = [folder for folder, own in self._entries.items() if own or self._places.holds_others(folder)]
        for folder in folders:
            location, place = self._places.location(folder), self._places.public_place(folder)
            options = self._options
            files = cards.family_files(source, builds, place, location, options, calibration=calibration, data=data)
            own = [entry for name, entry in self if name == folder]
            files[RECORD] = ReleaseRecord(own, sorted(set(folders) - {folder})).to_bytes()
            kept = []
            if folder == SHARED_FOLDER and {MANIFEST, CARD} <= set(self.listing(folder).names):
                # The card is that of a model which was saved there, such as the source.
                files, kept = {RECORD: files[RECORD]}, [CARD]
            kept += [path for path in cards.put_files(location, files, options) if path in (CARD, PLOT)]
            give_warnings(f"{path} in {without_credentials(location)} is someone's own, and stays." for path in kept)
            for path in published.keys() & files.keys() - set(kept):
                published[path].append(f"{without_credentials(location)}/{path}")
        return published[CARD], published[PLOT]


def _if_all_agree(names: Iterable[str | None]) -> str | None:
    given = set(filter(None, names))
    return given.pop() if len(given) == 1 else None

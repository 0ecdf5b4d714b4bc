"""A model card: its metadata, by huggingface_hub's own class, and its text.

See https://huggingface.co/docs/hub/model-cards#model-card-metadata. `ModelCard` is not used to write one, since
importing it takes five times as long as `ModelCardData`, and 14 MiB more.
"""

import json
import posixpath
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import Any

from huggingface_hub import ModelCardData

from lazyckpt.cards import markdown
from lazyckpt.cards.build import Build
from lazyckpt.cards.examples import examples
from lazyckpt.cards.lineage import OWN_REPO, Recipe, hub_id, relation_of
from lazyckpt.cards.markdown import code, link, words
from lazyckpt.cards.plot import PLOT_LINE
from lazyckpt.cards.seal import sealed
from lazyckpt.cards.subject import Subject
from lazyckpt.cards.terms import Terms
from lazyckpt.errors import RefusedError, some
from lazyckpt.loaders import LOADERS, Outcome
from lazyckpt.storage.addresses import HubAddress, is_on_hub
from lazyckpt.storage.filenames import CARD, has_model
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.sizes import format_size

_HUB = "https://huggingface.co"
_RECORD = "<!-- lazyckpt's record, by which a later build joins this card: {} -->\n"
_CONTENT_WARNING = "not-for-all-audiences"
_LONGEST_OPTION = 200
_MOST_LISTED = 20
_UNNAMED = "local or private"
_NO_LICENCE = "has no card that states its licence"
_OPENINGS = {
    "quantized": "Quantized from {}",
    "merge": "A merge of {}",
    "finetune": "A fine-tune of {}",
    "adapter": "A LoRA adapter for {}",
    None: "Made from {}",
}
_COLUMNS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "Size": ("size", format_size),
    "Bits a weight": ("bits_per_weight", "{:.2f}".format),
    "KL": ("kl", "{:.3g}".format),
    "KL, 99th percentile": ("kl_p99", "{:.3g}".format),
    "Top-1 agreement": ("top1", "{:.1%}".format),
}


@dataclass(frozen=True)
class Card:
    """The card for the folder `place`, which holds some of the `builds`, or their folders."""

    subject: Subject
    builds: Sequence[Build]
    place: str
    calibration: str | None = None
    """A few words on the calibration data."""
    data: str | None = None
    """A few words on the data that the builds were measured on."""
    has_plot: bool = False
    other_files: Sequence[str] = ()
    """The files of weights in this folder that belong to none of the builds."""

    @property
    def here(self) -> list[Build]:
        return [build for build in self._by_size if same_place(build.place, self.place)]

    def to_bytes(self) -> bytes:
        blocks = [
            *self._opening(),
            *self._files(),
            *self._running(),
            *self._recipe(),
            *self._licence(),
            *self._source_card(),
        ]
        return sealed(f"---\n{self._metadata().to_yaml()}\n---\n", self._record() + "\n" + "\n\n".join(blocks) + "\n")

    def placed_in(self, folder: Folder) -> "Card":
        """A copy for a folder that may hold other terms, and files of weights that belong to none of the builds."""
        own = {path for build in self.here for path in build.files}
        # Weights in a folder of their own are all of that one build.
        others = [path for path in folder.names if has_model([path]) and path not in own] if self._is_shared else []
        return replace(self, subject=self.subject.placed_in(folder), other_files=others)

    @property
    def _is_shared(self) -> bool:
        """Whether further builds can join those in this folder."""
        return all(build.has_own_file for build in self.here)

    def joined_to(self, text: str, present: Sequence[str]) -> "Card | None":
        """Adds the builds of an earlier card whose files are still `present`.

        If that card is about another model, returns None while it is still true, and otherwise this card alone.
        """
        match = re.search(f"^{_RECORD.format('(.*)')}", text, re.MULTILINE)
        try:
            record = json.loads(match[1] if match else "")
            earlier = replace(self, builds=[Build.from_dict(build) for build in record["builds"]])
            is_same_model = record["subject"] == self.subject.fingerprint
            calibration, data = (record[key] and str(record[key]) for key in ("calibration", "data"))
            has_plot = bool(record["has_plot"])
        except (ValueError, LookupError, TypeError, RecursionError, RefusedError):
            return None
        written = {path for build in self.builds for path in build.files}
        gone = [build for build in earlier.here if not build.files.keys() <= set(present) - written]
        if not is_same_model:
            return self if gone == earlier.here or any(written & build.files.keys() for build in gone) else None
        builds = [*(build for build in earlier.builds if build not in gone), *self.builds]
        has_plot = has_plot and all(build.kl is None for build in gone)
        return replace(self, builds=builds, calibration=calibration, data=data, has_plot=has_plot)

    @property
    def _by_size(self) -> list[Build]:
        return sorted(self.builds, key=lambda build: (build.size, build.name))

    @property
    def _relation(self) -> str | None:
        """The relation in which all builds here stand to their bases. A mere conversion among them does not count."""
        builds = self.here or self.builds
        found = {relation_of(build.recipe, is_adapter=self.subject.kind.is_adapter) for build in builds} - {None}
        return found.pop() if len(found) == 1 else None

    def _metadata(self) -> ModelCardData:
        subject = self.subject
        bases, relation = subject.base_ids, self._relation
        library = self.here[0].library if self.here else None
        stated = subject.card.metadata
        if self.here and library is None and subject.keeps_library and isinstance(stated.get("library_name"), str):
            library = stated["library_name"]
        tags = [tag for build in self.here for tag in build.tags if tag != "transformers"]
        tags += ["merge"] * (relation == "merge")
        their_tags = [terms.card.metadata.get("tags") for terms in (subject.terms, *subject.other_terms)]
        tags += [_CONTENT_WARNING] * (_CONTENT_WARNING in str(their_tags))
        return ModelCardData(
            **subject.metadata,
            base_model=(bases if len(bases) > 1 else bases[0]) if bases else None,
            base_model_relation=relation if bases else None,
            library_name=library,
            tags=[*tags, "lazyckpt"],
        )

    def _record(self) -> str:
        if not self._is_shared:
            return ""
        record = {name: getattr(self, name) for name in ("calibration", "data", "has_plot")}
        record |= {"subject": self.subject.fingerprint, "builds": [build.to_dict() for build in self._by_size]}
        return _RECORD.format(markdown.json_for_comment(record))

    def _opening(self) -> Iterator[str]:
        lineage = self.subject.lineage
        if is_on_hub(self.place):
            name = HubAddress.parse(self.place).repo.partition("/")[2]
        elif len(lineage.bases) == 1 and self.subject.base_ids and self._relation == "quantized":
            name = f"{self.subject.base_ids[0].partition('/')[2]} quantized"
        else:
            name = "Model card"
        yield f"# {words(name)}"
        opening = _OPENINGS[self._relation].format(_named(lineage.bases, "model"))
        if lineage.adapters:
            opening += f", with {_named(lineage.adapters, 'adapter')} merged in"
        yield f"{opening}. lazyckpt wrote the files, by the steps under [Recipe](#recipe)."

    def _files(self) -> Iterator[str]:
        builds = [build for build in self._by_size if build.files]
        if not builds:
            return
        columns = {
            title: (key, show)
            for title, (key, show) in _COLUMNS.items()
            if any(getattr(build, key) is not None for build in builds)
        }
        rows = []
        for build in builds:
            figures = [(getattr(build, key), show) for key, show in columns.values()]
            cells = ["" if figure is None else show(figure) for figure, show in figures]
            rows.append([words(build.name), self._where(build), *cells])
        yield "## Files"
        yield markdown.table(["Build", "Files", *columns], rows, numbers=list(columns))
        if self.other_files:
            names = some(map(code, self.other_files), _MOST_LISTED)
            yield f"This card does not describe {names}, which may be of another model, under other terms."
        yield from self._measurements()

    def _where(self, build: Build) -> str:
        """A table cell that names a build's files, and links to them."""
        is_here = same_place(build.place, self.place)
        if not build.has_own_file and is_here:
            # Not by name, so that this stays true of a copy in other shards.
            return code(f"*{posixpath.splitext(next(iter(build.files)))[1]}")
        paths = list(build.files) if build.has_own_file else [""]
        if is_on_hub(build.place):
            address = HubAddress.parse(build.place)
            origin = {"repo": address.repo, "revision": address.revision or "main", "subfolder": address.path}
            folder = "" if is_here else posixpath.join(address.repo, address.path)
            links = [_hub_link(posixpath.join(folder, path).rstrip("/"), origin, path) for path in paths]
        else:
            folder = posixpath.relpath(f"/{build.place}", f"/{self.place}")
            paths = [posixpath.normpath(posixpath.join(folder, path)) for path in paths]
            links = [link(code(path), path.split("/")) for path in paths]
        return ", ".join(links) if len(links) <= 2 else f"{links[0]} and {len(links) - 1} more"

    def _measurements(self) -> Iterator[str]:
        measured = [build for build in self.builds if build.kl is not None]
        if not measured:
            return
        counts = {build.tokens for build in measured}
        count = counts.pop() if len(counts) == 1 else None
        extent = (f" on {count:,} tokens" if count else "") + (f" of {code(self.data)}" if self.data else "")
        yield (
            f"lazyckpt measured the builds{extent}, against the model that they were quantized from. It ran their "
            "decoded weights in transformers, so an engine's own rounding is not included. KL is the Kullback-Leibler "
            "divergence of the predictions, in nats a token: lower is better. Top-1 agreement is the share of tokens "
            "for which both models predict the same likeliest token."
            + " An empty cell was not measured."
            * (len(measured) < len(self.builds))
        )
        if self.has_plot:
            yield PLOT_LINE

    def _running(self) -> Iterator[str]:
        alike: dict[str, list[str]] = {}
        for build in self._by_size:
            known = {name: outcome for name, outcome in build.loaders.items() if name in LOADERS}
            if set(known.values()) - {Outcome.UNKNOWN}:
                verdicts = "; ".join(f"{LOADERS[name].name}: {words(outcome)}" for name, outcome in known.items())
                alike.setdefault(verdicts, []).append(words(build.name))
        if not alike:
            return
        yield "## Running it"
        yield "What each loader does with the files, as lazyckpt predicts from their headers and configs:"
        yield markdown.table(["Build", "Loaders"], [[", ".join(names), verdicts] for verdicts, names in alike.items()])
        if not (here := self.here):
            return
        shown = here[len(here) // 2]
        blocks = list(examples(shown, self.subject.kind))
        if blocks and len(here) > 1:
            yield f"These commands run {words(shown.name)}. For another build, change the file's name."
        yield from blocks

    def _recipe(self) -> Iterator[str]:
        builds = self._by_size
        in_step = zip(*(build.recipe for build in builds), strict=False)
        shared = [steps[0] for steps in takewhile(lambda steps: steps.count(steps[0]) == len(steps), in_step)]
        yield "## Recipe"
        if shared:
            yield "\n".join(f"{number}. {step}" for number, step in enumerate(_described(shared), start=1))
        if own := [(build.name, build.recipe[len(shared) :]) for build in builds if build.recipe[len(shared) :]]:
            rows = [[words(name), ", then ".join(_described(steps))] for name, steps in own]
            yield markdown.table(["Build", "Further steps" if shared else "Steps"], rows)
        if self.calibration:
            yield f"Where a step names a calibration, it was made on {code(self.calibration)}."

    def _licence(self) -> Iterator[str]:
        subject = self.subject
        first, *others = [*subject.lineage.bases, *subject.lineage.adapters]
        sentences = []
        if names := subject.terms.licence_names:
            whose = "first source's" if others else "source's"
            sentences.append(f"The {whose} card gives its licence as {', '.join(map(code, names))}.")
        sentences += _licence_sentences(subject.other_terms)
        if subject.licences:
            links = (link(code(path), path.split("/")) for path in sorted(subject.licences))
            sentences.append(f"See {', '.join(links)}.")
        if repo := hub_id(first):
            page = _hub_link(repo, first, CARD if subject.card.text.strip() else "")
            sentences.append(f"For the source's terms, notices and intended use, see {page}.")
        if others and not subject.other_terms:
            sentences.append("The other models and adapters named above may have terms of their own.")
        if sentences:
            yield "## Licence"
            yield " ".join(sentences)

    def _source_card(self) -> Iterator[str]:
        card = self.subject.card
        if self.subject.quotes_card or card.unread_metadata:
            yield "## The source's card"
            yield "The rest of this page is from the source's card. It describes that model, and not these files."
        if card.unread_metadata:
            yield markdown.code_block(card.unread_metadata.strip("\n"), "yaml")
        if self.subject.quotes_card:
            yield card.text.replace(PLOT_LINE, "").strip("\n")


def same_place(first: str, second: str) -> bool:
    """Whether two values of `Build.place` are the same folder."""

    def normalized(place: str) -> object:
        if not is_on_hub(place):
            return posixpath.normpath(place)
        address = HubAddress.parse(place)
        return address.repo.lower(), address.revision or "main", address.path

    return normalized(first) == normalized(second)


def _licence_sentences(others: Sequence[Terms]) -> Iterator[str]:
    """States the licences of the models and adapters that were merged in. Those without a Hub id are counted."""
    for (repo, licence), count in Counter((terms.repo, tuple(terms.licence_names)) for terms in others).items():
        stated = f"gives its licence as {', '.join(map(code, licence))}" if licence else _NO_LICENCE
        if repo:
            yield f"{_hub_link(repo, {'repo': repo})} {stated}."
        elif count == 1:
            yield f"One other input {stated}."
        else:
            yield f"Each of {count} other inputs {stated}."


def _hub_link(label: str, origin: Mapping[str, str], file: str = "") -> str:
    """A link to a file or folder of a Hub repo. `origin` gives the repo, and may give a revision and a subfolder."""
    revision = origin.get("revision", "main")
    path = posixpath.join(origin.get("subfolder", ""), file).rstrip("/")
    page = ["blob" if file else "tree", revision, *path.split("/")] if path or revision != "main" else []
    return link(code(label), [*origin["repo"].split("/"), *page], _HUB)


def _named(origins: Sequence[Mapping[str, str]], noun: str) -> str:
    """Lists models by their Hub ids, and counts those that have none."""
    names = [_hub_link(repo, {"repo": repo}) for origin in origins if (repo := hub_id(origin))]
    own = origins.count(OWN_REPO)
    unnamed = len(origins) - len(names) - own
    if own:
        names.append(f"a {noun} in this repo" if own == 1 else f"{own} {noun}s in this repo")
    if unnamed:
        names.append(f"a {_UNNAMED} {noun}" if unnamed == 1 else f"{unnamed} {_UNNAMED} {noun}s")
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def _described(recipe: Recipe) -> Iterator[str]:
    """Yields each step as a call in a code span, without the options that were left out."""
    for step in recipe:
        options = {key: value for key, value in step.items() if key != "step" and value not in (None, [], (), {})}
        if isinstance(inputs := options.get("inputs"), dict):
            options["inputs"] = {role: _input_in_words(recorded) for role, recorded in inputs.items()}
        shown = (f"{key}={_shortened(value)}" for key, value in options.items())
        yield code(f"{step['step']}({', '.join(shown)})")


def _input_in_words(recorded: Any) -> Any:
    """Names another input of a step, and the steps that made it. A record of any other form is returned as it is."""
    try:
        origin, steps = recorded["source"], [step["step"] for step in recorded.get("recipe", ())]
        name = f"a {_UNNAMED} model"
        if repo := hub_id(origin):
            revision = f"@{origin['revision']}" if "revision" in origin else ""
            name = posixpath.join(repo + revision, origin.get("subfolder", "")).rstrip("/")
        return f"{name}, after {' and '.join(steps)}" if steps else name
    except (LookupError, TypeError, AttributeError):
        return recorded


def _shortened(value: Any) -> str:
    """A value as JSON. Of a long one, it shows only whole items or whole words, and then an ellipsis."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_OPTION:
        return text
    if isinstance(value, dict):
        items = [json.dumps({key: item}, ensure_ascii=False)[1:-1] for key, item in value.items()]
    elif isinstance(value, list | tuple):
        items = [json.dumps(item, ensure_ascii=False) for item in value]
    else:
        words_kept = textwrap.shorten(
            str(value), _LONGEST_OPTION, placeholder=" ...", break_on_hyphens=False, break_long_words=False
        )
        return json.dumps(words_kept, ensure_ascii=False)
    count = sum(end <= _LONGEST_OPTION for end in accumulate(len(item) + len(", ") for item in items))
    return f"{text[0]}{', '.join([*items[:count], '...'])}{text[-1]}"

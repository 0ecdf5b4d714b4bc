"""Keeps private data out of an output: chooses its side files, and removes local paths and private repos' names."""

import fnmatch
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from posixpath import basename

from lazyckpt.containers.folder_model import NEMO_CONFIG, NOT_OF_THE_MODEL
from lazyckpt.containers.opened_paths import opened_settings
from lazyckpt.containers.own_files import is_documentation_or_image
from lazyckpt.engine.provenance import provenance
from lazyckpt.errors import RefusedError, some
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Model
from lazyckpt.model.redaction import Redactor, named_repos, parsed_json
from lazyckpt.storage import filenames
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.sizes import MIB
from lazyckpt.storage.source import ByteSource, MemorySource

_LARGEST_REDACTED = 16 * MIB  # Real configs and cards are far smaller.
_CARD = re.compile(r"(?i:readme|model_?card).*\.md")
_BASE_MODEL_LINES = re.compile(r"base_model.*(?:\n[\s-].*)*")


def copy_patterns(copy: str | Iterable[str] | None) -> list[str]:
    """Normalizes the `copy` option to a list of glob patterns. Refuses any other value."""
    if copy is None:
        return []
    patterns = list(copy) if isinstance(copy, Iterable) and not isinstance(copy, str) else [copy]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise RefusedError(f"copy: expected a pattern or a list of patterns, found {copy!r}.")
    return patterns


def with_copies(model: Model, patterns: Collection[str]) -> Model:
    """Adds to the output the source files that match the `copy` option's globs. Refuses a glob that matches none."""
    paths = {*model.spare_files, *model.files, *model.linked_configs}
    for pattern in patterns:
        if not any(_matches(path, [pattern]) for path in paths):
            raise RefusedError(
                f"copy: {pattern!r} matches no file that can be copied. "
                f"Those that are left out: {some(sorted(model.spare_files), 6) or 'none'}."
            )
    wanted = [path for path in model.spare_files if path not in model.files and _matches(path, patterns)]
    added = {path: model.spare_files[path]() for path in wanted}
    # Those of another input, such as the base of `like`, are listed too, unless a step reports them itself.
    accounted = {*model.files, *(path for step in model.steps for path in step.other_files)}
    unwanted = {path: NOT_OF_THE_MODEL for path in model.spare_files if path not in accounted}
    left_behind = {path: reason for path, reason in {**unwanted, **model.left_behind}.items() if path not in added}
    return replace(model, files={**model.files, **added}, left_behind=left_behind)


def without_outside_links(model: Model, patterns: Collection[str]) -> Model:
    """Drops docs and images that are symlinks out of the model's folder. Refuses other files linked so."""
    linked = [path for path, file in model.files.items() if file.links_outside]
    linked += model.linked_configs
    linked = [path for path in dict.fromkeys(linked) if not _matches(path, patterns)]
    if needed := [path for path in linked if not is_documentation_or_image(path)]:
        raise RefusedError(
            f"The model needs {some(needed)}, which a link brings in from outside its folder. To put that in the "
            f"output, pass copy={needed} ({' '.join(f'--copy {shlex.quote(path)}' for path in needed)})."
        )
    files = {path: file for path, file in model.files.items() if path not in linked}
    reasons = dict.fromkeys(linked, "it is a link that leads outside the folder, and copy (--copy) does not name it")
    return replace(model, files=files, left_behind={**model.left_behind, **reasons})


def input_repos(model: Model) -> Iterator[str]:
    """The Hub repos whose files the job reads. It resolves each local file's links."""
    yield from filter(None, (model.origin.get("repo"), *(source.repo for source in model.sources)))


def mentioned_repos(model: Model) -> Iterator[str]:
    """Yields the Hub repos that the output's provenance, configs and model card would mention."""
    yield from named_repos([provenance(model), *(part.config for part in model.components.values())])
    for path, data in _redactable(model):
        if path.endswith(".json"):
            yield from named_repos(parsed_json(data))
        elif path.endswith(".md"):
            from lazyckpt.storage.hub.card import base_models

            yield from named_repos({"base_model": base_models(data.decode(errors="replace"))})


def redacted(model: Model, private_repos: Collection[str]) -> Model:
    """Removes local paths from a checkpoint's side files, and the names of `private_repos` from all of it.

    Paths in the model's main configs are kept: the original ones were removed on opening, so the user set these.
    """
    files = dict(model.files)
    hazards = list(model.hazards)
    for path, data in _redactable(model):
        redactor = Redactor(private_repos)
        files[path] = _redacted_file(path, data, redactor) or files[path]
        for key in opened_settings(redactor.changed):
            cause = f"{key} in {path} is a local path or a private repo, which this output does not carry."
            hazards.append(Hazard(Risk.UNLOADABLE, cause, "Name that model's repo there, in the source."))
    original, model = model.files, replace(model, files=files, hazards=tuple(hazards))
    notes = model.notes
    if changed := [path for path in files if files[path] is not original[path]]:
        notes += (f"Local paths, logins and private repos' names are taken out of {some(changed, 6)}.",)
    if not private_repos:
        return replace(model, notes=notes)

    of_repos = Redactor.of_repos_alone(private_repos)
    components = {}
    for folder, part in model.components.items():
        part = part.with_config(of_repos.data(part.config))
        if (metadata := of_repos.metadata(part.metadata)) != part.metadata:
            part = replace(part, metadata=metadata, weight_files={})
        components[folder] = part
    notes += (f"The destination is public, so the output does not name {some(sorted(private_repos))}.",)
    return replace(
        model,
        components=components,
        origin=of_repos.data(model.origin),
        notes=notes,
        hidden_repos=sorted(private_repos),
    )


def _redactable(model: Model) -> Iterator[tuple[str, bytes]]:
    """Yields the path and bytes of each config file and model card that may have to be stripped of private data."""
    for path, file in model.files.items():
        name = basename(path)
        is_config = name in (*filenames.CONFIGS, NEMO_CONFIG) or name.endswith("_config.json")
        if (is_config or _CARD.fullmatch(name)) and file.size <= _LARGEST_REDACTED:
            yield path, file.read(0, file.size)


def _redacted_file(path: str, data: bytes, redactor: Redactor) -> ByteSource | None:
    """A config or card without local paths and private repos' names. None if it needs no change."""
    if path.endswith(".json"):
        value = parsed_json(data)
        cleaned = redactor.data(value)
        return None if cleaned == value else json_source(cleaned, path)
    text = data.decode(errors="surrogateescape")
    paths = []
    edited = text
    words = re.findall(r"""[^\s\[\]{},'"]+""", " ".join(_BASE_MODEL_LINES.findall(text)))
    if path.endswith(".md") and not all(map(redactor.keeps_name, words)):  # Most jobs then need no YAML parser.
        from lazyckpt.storage.hub.card import base_models, with_base_models

        bases = base_models(text)
        paths = [base for base in bases if not Redactor().keeps_name(base)]
        if (kept := list(filter(redactor.keeps_name, bases))) != bases:
            edited = with_base_models(text, kept)
    edited = redactor.text(edited, paths)
    return None if edited == text else MemorySource(edited.encode(errors="surrogateescape"), path)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    """Whether a path matches any of the globs. `*` also spans folders, and a folder matches all within it."""
    globs = (pattern.removeprefix("./").rstrip("/") for pattern in patterns)
    return any(
        path == glob or fnmatch.fnmatchcase(path, glob) or fnmatch.fnmatchcase(path, f"{glob}/*") for glob in globs
    )

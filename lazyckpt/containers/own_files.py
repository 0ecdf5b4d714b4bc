"""Tells which files of a folder belong to its model, and which only lie beside it, as a training run's logs do.

A file belongs if it has a name that loaders look for, or if a config, the model's code or its card refers to it.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from posixpath import basename, dirname, join, normpath, splitext
from typing import Any
from urllib.parse import unquote

from lazyckpt.containers.opened_paths import reads_setting
from lazyckpt.errors import RefusedError
from lazyckpt.storage import filenames
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.sizes import MIB

_LARGEST_TEXT = 8 * MIB
_LOADED = re.compile(
    "|".join(
        [
            *map(re.escape, (*filenames.CONFIGS, *filenames.OTHER_SIDE_FILES)),
            r"sentence_[\w-]+_config\.json|tokenizer\.[\d.]+\.json|tokenizer\.model\.\w+|tekken\w+\.json",
            r".+\.(tiktoken|spm|jinja)|.*(tokenizer|vocab|spiece|sentencepiece|bpe|spm).*\.model",
            r"(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)(_\w+)?\.py",
            # Weights that are no copy of the model, but an addition: a value head, a projector, a language's adapter.
            r".+\.safetensors(\.index\.json)?|model_head\.pkl|adapter\.[\w-]+\.bin",
            r"(\w+_)?(projector|head|linear|trainables|embeds|spk_dict|modelopt_state)\.(bin|pt|pth)",
        ]
    )
)
_LICENCE = re.compile(
    r"([\w .-]+[-_ ])?(licen[cs]es?|notices?|copying|use[-_ ]policy|eula)(?![-_ ]keys?\b)"
    r"([-_ ]([\w -]|\.\d)+)?(\.(md|txt|rst|pdf|html))?",
    re.IGNORECASE,
)
_PAPERWORK = re.compile(
    rf"(readme|model_?card)([-_.][\w-]+)?\.md|readme(\.txt)?|modelcard\.json|citation\.(cff|bib)|{_LICENCE.pattern}",
    re.IGNORECASE,
)
# Subfolders that loaders know by name. Of the first kind they read the usual files, and of the second all.
_USUAL_FOLDER = re.compile(
    r"(\w+_)?(tokenizer|processor|feature_extractor)(_\d+)?|\d_[A-Z]\w+|(speech|vision)-lora|original|(?i:licen[cs]es)"
)
_WHOLE_FOLDER = re.compile(r"additional_chat_templates|speaker_embeddings|custom_generate")
_VOICE = re.compile(r"(voices|voice_embeddings?)/[^/]+\.(pt|bin|npy|npz|safetensors)")
# Files and folders whose names a user's data may have too. They belong only beside the file that gives them a meaning.
_COMPANIONS = {
    "context/model.yaml": "context",
    "alphabet.json": "language_model",
    "head.safetensors": "calibration.json",
    "readout.safetensors": "calibration.json",
}
# A trainer's own folders, at any depth, and hidden ones.
_RUN_FOLDER = re.compile(
    r"(^|/)((checkpoint|(global_)?step|epoch|iter)[-_]?\d+|(best|final|last)([-_](model|checkpoint))?"
    r"|wandb|\.[^/]*)(/|$)"
)
# Code has these words in quotes for many reasons besides naming a folder.
_WORK_FOLDER = re.compile(r"(data(set)?|train|test|eval|val|out(put)?|cache|log|run|result|model|base|ema|tmp)s?")
_NEMO_ARTEFACT = re.compile(r"[0-9a-f]{32}_.+")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif", ".bmp", ".mp4", ".webm", ".wav", ".mp3")
# Code may name one of these in an example, and loads no model from it, unless it is a vocabulary.
_DATA = re.compile(r"(?!(tokenizer|vocab)\w*\.)[^/]*\.(jsonl|csv|tsv|parquet|arrow)|.*\.(log|out|sh)")
_CODE_KEYS = {"auto_map", "custom_pipelines", "model_file"}
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+(?P<dots>\.*)(?P<package>[\w.]*)[ \t]+)?import[ \t]+(?P<names>\([^)]*\)|.*)", re.MULTILINE
)
_LITERAL = re.compile(r"""["']([\w./-]{1,255})["']""")
_LINK = re.compile(r"""\]\(\s*<([^>\n]+)>|(?:src|href|poster)=["']([^"'\n]+)|([^\s"'()<>\[\]=,]+)""")


def is_documentation_or_image(path: str) -> bool:
    """Whether a file is a card, a licence or a picture, which no loader reads."""
    return bool(_PAPERWORK.fullmatch(basename(path))) or path.lower().endswith(_PICTURES)


def is_licence(path: str) -> bool:
    """Whether a file is a licence, a notice or a use policy."""
    return bool(_LICENCE.fullmatch(basename(path)))


def is_run_folder(subfolder: str) -> bool:
    """Whether a subfolder's name is that of a training run's checkpoints or logs, such as `checkpoint-500`."""
    return _RUN_FOLDER.search(subfolder) is not None


def own_files(folder: Folder, candidates: Collection[str], components: Collection[str]) -> set[str]:
    """Picks the `candidates` that are part of the model, such as its tokenizer and code, and not logs or data.

    `components` are the subfolders that hold weights. Files are read only when needed, as each read may be a request.
    """
    return _Search(folder, candidates, components).found


def declared_folders(folder: Folder) -> set[str]:
    """The subfolders that a diffusers pipeline or a sentence-transformers model lists as its parts."""
    parts = {name for name, entry in _read_json(folder, "model_index.json").items() if isinstance(entry, list)}
    for path in re.findall(r'"path"\s*:\s*"([^"]+)"', _read_text(folder, "modules.json")):
        parts.add(normpath(path))
        routes = _read_json(folder, normpath(join(path, "router_config.json"))).get("types")
        parts.update(normpath(join(path, name)) for name in (routes if isinstance(routes, dict) else ()))
    routes = _read_json(folder, "router_config.json").get("types")
    return parts.union(routes if isinstance(routes, dict) else ())


class _Search:
    """Finds a model's own files: first by name, and then by what the files found so far refer to."""

    def __init__(self, folder: Folder, candidates: Collection[str], components: Collection[str]) -> None:
        self._folder = folder
        self._undecided = {path for path in candidates if not any(part.startswith(".") for part in path.split("/"))}
        self.found: set[str] = set()
        self._homes = {"", *components}
        """The folders in which a loader looks."""
        self._take_by_name()
        if any("/" in path for path in self._undecided):
            declared = declared_folders(folder)
            self._homes |= declared
            self._take_by_name()
            self._take(lambda path: dirname(path) in declared and path.endswith((".json", ".bin", ".txt")))
        if "model_config.yaml" in folder.names:
            named = set(re.findall(r"nemo:([^\s'\"]+)", _read_text(folder, "model_config.yaml")))
            self._take(lambda path: path in named or _NEMO_ARTEFACT.fullmatch(path))
        if self._undecided:
            self._take_code()
        self._take_pictures()

    def _take(self, belongs: Callable[[str], object]) -> set[str]:
        taken = set(filter(belongs, self._undecided))
        self._undecided -= taken
        self.found |= taken
        return taken

    def _take_by_name(self) -> None:
        companions = {name for sign, name in _COMPANIONS.items() if sign in self._folder.names}

        def belongs(path: str) -> object:
            parent, name = dirname(path), basename(path)
            top = path.partition("/")[0]
            if top in companions or (parent and _WHOLE_FOLDER.fullmatch(top)):
                return not _DATA.fullmatch(name)
            if parent in self._homes or (dirname(parent) in self._homes and _USUAL_FOLDER.fullmatch(basename(parent))):
                is_licence = basename(parent).lower() in ("licenses", "licences")
                return _LOADED.fullmatch(name) or _PAPERWORK.fullmatch(name) or is_licence
            return _VOICE.fullmatch(path)

        self._take(belongs)

    def _take_code(self) -> None:
        """Keeps the model's custom code: the Python files that its configs name, their imports, and files they name."""
        modules = set(self._named_modules()) if any(path.endswith(".py") for path in self._undecided) else set()
        self._take(modules.__contains__)
        unread = [path for path in self.found if path.endswith(".py")]
        while unread and self._undecided:
            path = unread.pop()
            code = _read_text(self._folder, path)
            unread += self._take(set(_imported_paths(path, code)).__contains__)
            self._take_named_by(code, dirname(path))

    def _take_named_by(self, code: str, home: str) -> None:
        """Keeps with the model the files that its Python `code` names, in a string or through a config field."""
        texts = set(_LITERAL.findall(code))
        texts.update(value for key, value in self._file_settings if reads_setting(code, key))
        paths = {normpath(join(home, text)) for text in texts}

        def belongs(path: str) -> object:
            parent, name = dirname(path), basename(path)
            is_in_named_folder = parent in paths and not is_run_folder(parent) and not _WORK_FOLDER.fullmatch(parent)
            is_named = path in paths or (is_in_named_folder and (name in texts or _LOADED.fullmatch(name)))
            return is_named and splitext(name)[1] not in ("", ".py") and not _DATA.fullmatch(name)

        self._take(belongs)

    @cached_property
    def _file_settings(self) -> list[tuple[str, str]]:
        """The key and value of each config field whose value names a file or subfolder not yet classified."""
        present = {*self._undecided, *map(dirname, self._undecided)}
        configs = (_read_json(self._folder, path) for path in filenames.CONFIGS)
        return [(keys[-1], text) for config in configs for keys, text in _texts(config) if normpath(text) in present]

    def _named_modules(self) -> Iterator[str]:
        for path in self._folder.names:
            home, name = dirname(path), basename(path)
            if home not in self._homes:
                continue
            references: list[str] = []
            if name == "modules.json":
                references = re.findall(r'"type"\s*:\s*"([^"]+)"', _read_text(self._folder, path))
            elif name == "model_index.json":
                yield join(home, "pipeline.py")
                for part, entry in _read_json(self._folder, path).items():
                    module = entry[0] if isinstance(entry, list) and entry else None
                    yield from (join(home, f"{module}.py"), join(home, part, f"{module}.py"))
            elif name.endswith("config.json") and name in filenames.CONFIGS:
                texts = _texts(_read_json(self._folder, path))
                references = [text for keys, text in texts if _CODE_KEYS.intersection(keys)]
            for reference in references:  # As in `org/repo--module.Class`, or `module.py`.
                module = reference.rpartition("--")[2].rpartition(".")[0]
                yield from _module_paths(home, module)

    def _take_pictures(self) -> None:
        """Marks as the model's own the image files that its model card links to."""
        if not any(path.lower().endswith(_PICTURES) for path in self._undecided):
            return
        for card in [path for path in self.found if path.lower().endswith(".md")]:
            links = _LINK.findall(_read_text(self._folder, card))
            targets = (re.split(r"[?#]", max(groups))[0] for groups in links)
            pictures = (target for target in targets if target.lower().endswith(_PICTURES))
            self._take({normpath(join(dirname(card), unquote(target))) for target in pictures}.__contains__)


def _texts(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each string of a config, at any depth, with the keys that lead to it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, (*keys, key))
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, keys)
    elif isinstance(value, str):
        yield keys, value


def _imported_paths(path: str, code: str) -> Iterator[str]:
    """Yields the possible paths of the modules that the Python file `path` imports, without running its code."""
    for match in _IMPORT.finditer(code):
        home = join(dirname(path), *[".."] * (len(match["dots"] or ".") - 1))
        for name in re.findall(r"[\w.]+|\*", re.sub(r"#.*|\bas\s+\w+", "", match["names"])):
            yield from _module_paths(home, f"{match['package'] or ''}.{name}")


def _module_paths(home: str, module: str) -> Iterator[str]:
    """The files that importing a dotted name may run."""
    for part in filter(None, module.split(".")):
        home = normpath(join(home, part))
        yield from (f"{home}.py", f"{home}/__init__.py")


def _read_text(folder: Folder, path: str) -> str:
    if path not in folder.names:
        return ""
    file = folder.file(path)
    return file.read(0, min(file.size, _LARGEST_TEXT)).decode(errors="replace")


def _read_json(folder: Folder, path: str) -> dict[str, Any]:
    """Reads a JSON file of the folder, or returns an empty dict if the file is missing or damaged."""
    try:
        return read_object(folder.file(path)) if path in folder.names else {}
    except RefusedError:
        return {}

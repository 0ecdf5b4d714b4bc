"""Takes out of configs, metadata and cards what an output must not name: local paths, logins and private repos."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lazyckpt.storage.credentials import split_credentials
from lazyckpt.storage.jsonfile import is_too_deep
from lazyckpt.storage.local.reading import cached_origin

_ABSOLUTE = re.compile(r"(/[\w.@-]+/|~\w*[/\\]|[A-Za-z]:[\\/]|\\\\[\w?]|file://)[^\n]*")
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Two parts, as a repo's name has, and yet plainly a folder.
_RUN_FOLDER = re.compile(
    r"(out(put)?s?|runs?|checkpoints?|ckpts?|models?|saves?|results?|experiments?|tmp|data)/.*|.*/checkpoint-\d+"
)
_NAME_KEY = re.compile(r"(.*_)?name_or_path|base_model")
_PATH_KEY = re.compile(r".*[_.](file|dir|folder|path)|quantize\.imatrix\.dataset")
# Under these lies text for the model or its users, such as the label /Arts/Music.
_TEXT_KEY = re.compile(
    r".*(label|template|prompt|regex).*|(.*_)?(tokens?|stop|stop_strings|vocab|classes|class_names|categories|topics)"
    r"|added_tokens_decoder|id2\w+|\w+2id"
)
_SIGNED = re.compile(r"(^|&)[\w-]*(sig|signature|token|key|secret|credential|password)=", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
_SECRET_KEYS = ("password", "api_key", "secret", "secret_key", "access_key", "auth_token", "hub_token", "hf_token")
_URL = re.compile(r"\b[a-z][a-z0-9+]{1,15}://[^\s\"'<>()\[\]]+")
_ROOTS = (
    *("/home/", "/Users/", "/root/", "/mnt/", "/scratch/", "/workspace/", "/data/", "/fsx/", "/nfs/", "/gpfs/"),
    *("/content/drive/", "/kaggle/", "/lustre/", "/raid/", "/Volumes/"),
)
# What a card's example prompt writes as "Q:\n" is no drive, but "D:\training\" is.
_DRIVE = r"[A-Za-z]:\\{1,2}(?![nt\\])|(?![QA])[A-Za-z]:\\{1,2}(?=[nt][a-z][\w.-]*\\)|[A-Za-z]:/(?=[\w.-]+/)"
_PATH_IN_TEXT = re.compile(
    r"(?:https://huggingface\.co/|(?<![\w/.:-]))"
    rf"(?:(?:[A-Za-z]:)?(?:{'|'.join(_ROOTS)})|{_DRIVE})[^\s\"'`<>()\[\],]*"
)


class _Gone:
    """A sentinel for a JSON value that redaction deletes together with its key, such as a password."""


class Redactor:
    """Removes local paths, passwords and private repos' names from plain data, and lists them in `changed`."""

    def __init__(self, private_repos: Collection[str] = ()) -> None:
        self.changed: dict[str, str] = {}
        self._private = private_repos
        repos = "|".join(map(re.escape, private_repos)) or "(?!)"
        self._mention = re.compile(rf"(?<![\w.-])({repos})(?![\w]|\.\w|-[^-])", re.IGNORECASE)
        self._takes_paths = True

    @classmethod
    def of_repos_alone(cls, private_repos: Collection[str]) -> "Redactor":
        """A redactor that removes only private repos' names, for a config whose remaining paths the user has set."""
        redactor = cls(private_repos)
        redactor._takes_paths = False
        return redactor

    def data(self, value: Any, keys: tuple[str, ...] = ()) -> Any:
        """Copies JSON data without local paths, passwords or private repo names, deleting or blanking such values."""
        if isinstance(value, str):
            cleaned = self._value(value, keys)
            if cleaned != value:
                self.changed[".".join(keys)] = value
            return cleaned
        if isinstance(value, list):
            return [item for item in (self.data(item, keys) for item in value) if item is not _Gone]
        if not isinstance(value, Mapping):
            return value
        if isinstance(value.get("repo"), str) and self._mention.fullmatch(value["repo"]):  # A source's provenance.
            value = {key: inner for key, inner in value.items() if key not in ("repo", "revision", "subfolder")}
        # Keys are paths where a trainer counts its samples by folder, for example.
        paths = {key for key in value if str(key).startswith(_ROOTS)}
        if paths and self._takes_paths and not _is_text(keys):
            self.changed[".".join(keys)] = min(paths)
            value = {key: inner for key, inner in value.items() if key not in paths}
        entries = ((key, self.data(inner, (*keys, str(key)))) for key, inner in value.items())
        return {key: inner for key, inner in entries if inner is not _Gone}

    def metadata(self, metadata: Mapping[str, str]) -> dict[str, str]:
        """A redacted copy of a safetensors header's metadata, in which trainers also keep JSON as text."""
        cleaned: dict[str, str] = {}
        for key, text in metadata.items():
            nested = parsed_json(text) if text.startswith(("{", "[")) else None
            if nested is None:
                cleaned |= self.data({key: text})
                if cleaned.get(key) and not _is_text((key,)):  # Such as the command that started a run.
                    cleaned[key] = self.text(cleaned[key])
            else:
                inner = self.data(nested, (key,))
                cleaned[key] = text if inner == nested else json.dumps(inner)
        return cleaned

    def text(self, text: str, paths: Collection[str] = ()) -> str:
        """A redacted copy of prose, such as a model card. `paths` are known to be local, whatever they look like."""
        for path in sorted(paths, key=len, reverse=True):
            text = re.sub(rf"(https://huggingface\.co/|(?<![\w/.-])){re.escape(path)}(?![\w/-])", "local-path", text)
        text = _HUB_TOKEN.sub("hf_***", _URL.sub(lambda url: _without_login(url[0]), text))
        may_have_drive = ":\\" in text or text.count(":/") > text.count("://")
        if may_have_drive or any(root in text for root in _ROOTS):  # Far quicker than the pattern.
            text = _PATH_IN_TEXT.sub("local-path", text)
        if self._private:
            text = self._mention.sub("private-repo", text)
        for name in (repo.partition("/")[2] for repo in self._private):
            # A name that is an ordinary word, such as "model", gives nothing away unless it is the title.
            start = r"(?<![\w/.-])" if re.search(r"[-_\d]", name) else r"(?<=^# )"
            text = re.sub(rf"{start}{re.escape(name)}(?![\w-]|\.\w)", "private-repo", text, flags=re.I | re.M)
        return text

    def keeps_name(self, name: str) -> bool:
        """Whether the name of a base model may be published."""
        return bool(self._value(name, ("base_model",)) == name)

    def _value(self, text: str, keys: tuple[str, ...]) -> Any:
        key = keys[-1] if keys else ""
        if _HUB_TOKEN.fullmatch(text) or (text and key.lower().endswith(_SECRET_KEYS) and not _is_text(keys[:-1])):
            return _Gone
        if "/" not in text and "\\" not in text:  # Nearly all values, and a config may have many thousands.
            return text
        is_name = _NAME_KEY.fullmatch(key)
        if not _PATH_KEY.fullmatch(key) and not is_name and _is_text(keys):
            return text
        if self._takes_paths and _is_local(text, key):
            origin = cached_origin(re.split(r"[/\\]", text))
            repo = None if "subfolder" in origin else origin.get("repo")  # A repo's name alone means its top folder.
            if repo is None or (_PATH_KEY.fullmatch(key) and not is_name):
                return _emptied(key)
            text = repo
        if mention := self._mention.search(text):
            before, code = text[: mention.start()], text[mention.end() :]
            # `org/repo--module.Class` is code of another repo, which is then looked for beside the config.
            return code.removeprefix("--") if not before and code.startswith("--") else _emptied(key)
        return _without_login(text) if _URL.fullmatch(text) else text


def named_repos(value: Any, key: str = "") -> Iterator[str]:
    """Yields the Hub repo ids that JSON data gives under keys such as `base_model` or `_name_or_path`."""
    if isinstance(value, Mapping):
        for inner_key, inner in value.items():
            yield from named_repos(inner, str(inner_key))
    elif isinstance(value, list):
        for inner in value:
            yield from named_repos(inner, key)
    elif isinstance(value, str) and (key == "repo" or _NAME_KEY.fullmatch(key)) and _REPO.fullmatch(value):
        yield value


def parsed_json(text: str | bytes) -> Any:
    """A JSON object or array. None for anything else, or for one that is nested beyond the limit."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) and not is_too_deep(value) else None


def _is_text(keys: tuple[str, ...]) -> bool:
    return any(map(_TEXT_KEY.fullmatch, keys))


def _is_local(text: str, key: str) -> bool:
    if _ABSOLUTE.fullmatch(text):
        return True
    if "://" in text:
        return False
    if _NAME_KEY.fullmatch(key):
        return not _REPO.fullmatch(text) or bool(_RUN_FOLDER.fullmatch(text))
    # Another relative path may be one within the model's own folder.
    is_of_saving = key.endswith(("tokenizer_file", "vocab_file", "merges_file", "map_file")) or ".imatrix." in key
    return is_of_saving or (bool(_PATH_KEY.fullmatch(key)) and text.startswith(("../", "..\\", "/")))


def _emptied(key: str) -> Any:
    """The value that replaces a redacted path in a config: null, an empty string, or a marker to delete the key."""
    if key in ("base_model_name_or_path", "name_or_path"):
        return None
    return _Gone if _NAME_KEY.fullmatch(key) or key.endswith("_file") else ""


def _without_login(url: str) -> str:
    scheme, login, location, query = split_credentials(url)
    is_signed = _SIGNED.search(query)
    if ":" not in login and not login.startswith("hf_") and not is_signed:  # As in ssh://git@host, or hf://a/b@main.
        return url
    return scheme + location + (f"?{query}" if query and not is_signed else "")

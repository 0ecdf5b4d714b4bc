"""The variants of a release: what each name means, and where its build goes."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.conventions.gguf import ggml_format
from lazyckpt.formats.ggml_mixes import MIXES, mix_named
from lazyckpt.formats.schemes import SCHEMES, make_scheme
from lazyckpt.model import Model
from lazyckpt.model.weights import Capability
from lazyckpt.namings.arrangements import Arrangement
from lazyckpt.storage import splits
from lazyckpt.storage.addresses import HubAddress, is_on_hub, is_url, local_path
from lazyckpt.storage.credentials import without_credentials

SHARED_FOLDER = "GGUF"
"""The name of the folder that all GGUFs share."""
_PLACEHOLDER = "{variant}"
_NAME = re.compile(r"([a-z][a-z0-9_-]{0,39})(?:\s*@\s*([0-9][0-9.]{0,23})\s*([a-z]{0,3}))?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Variant:
    """One build that a release is asked for: a format such as `q4_k_m`, or a family and a size, as in `gguf@12GB`."""

    format: str
    fit: str | None = None

    @classmethod
    def parse(cls, text: object) -> "Variant":
        found = _NAME.fullmatch(text.strip()) if isinstance(text, str) else None
        if not found:
            raise RefusedError(f"variants: expected a format, or FAMILY@SIZE as in gguf@4.5bpw, found {text!r}.")
        format = found[1].lower().replace("_", "-")
        if found[2]:
            return cls(format, found[2] + found[3].replace("BPW", "bpw"))
        if mix := mix_named(found[1]):
            return cls(mix.name)
        if make_scheme(found[1], {}) is None:
            raise RefusedError(
                f"Unknown variant {text!r}. Choose from: {', '.join([*SCHEMES, *MIXES])}; "
                "or give a family and a size, as in gguf@4.5bpw."
            )
        # An alias, such as w4a16-asym, may imply options that the scheme's own name lacks.
        return cls(format)

    @property
    def name(self) -> str:
        return f"{self.format}@{self.fit}" if self.fit else self.format

    @property
    def is_gguf(self) -> bool:
        return self.format == "gguf" or mix_named(self.format) is not None

    @property
    def takes_imatrix(self) -> bool:
        """Whether the format's own tool could make this variant from a published imatrix."""
        return self.is_gguf

    @property
    def folder(self) -> str:
        """What stands for `{variant}`. It has no `@`, which would name a branch on the Hub."""
        return SHARED_FOLDER if self.is_gguf else self.name.replace("@", "-")

    @property
    def has_own_loader(self) -> bool:
        """Whether only one program reads the format, so that there is no `target` to choose."""
        scheme = make_scheme(self.format, {})
        return self.is_gguf or bool(scheme and scheme.own_loader)

    def gains_by(self, model: Model, method: str) -> bool:
        """Whether a calibration improves this variant of the model, by `"search"` or by `"gptq"`."""
        if self.fit:
            return True
        if mix := mix_named(self.format):
            codec = ggml_format(Arrangement(), (mix.usual,)).codec
            return not codec.cast_dtype and (method == "gptq" or codec.uses_importance)
        scheme = make_scheme(self.format, {})
        assert scheme
        needed = Capability.GPTQ if method == "gptq" else Capability.SEARCH
        return needed in scheme.for_component(model.root).format.codec.capabilities


def parse_variants(variants: str | Iterable[str]) -> list[Variant]:
    """Reads a list of names, or one text with commas between them."""
    names = [name for name in variants.split(",") if name.strip()] if isinstance(variants, str) else variants
    parsed = list(map(Variant.parse, names if isinstance(names, Iterable) else [names]))
    if not parsed:
        raise RefusedError("variants: name at least one, such as q4_k_m, fp8 or gguf@4.5bpw.")
    spelled = [variant.name.lower() for variant in parsed]
    if twice := sorted({name for name in spelled if spelled.count(name) > 1}):
        raise RefusedError(f"variants: {some(twice)} is named twice.")
    return parsed


class ReleasePlaces:
    """Where a release's folders and files lie, given its destination."""

    def __init__(self, dst: str | os.PathLike[str]) -> None:
        is_remote = is_on_hub(dst) or is_url(dst)
        self._pattern = (str(dst) if is_remote else local_path(dst, "destination").as_posix()).rstrip("/")
        if self._pattern.lower().endswith(splits.ENDING):
            raise RefusedError(f"A release goes to a folder or a repo, and {without_credentials(dst)} names a file.")
        if other := re.search(r"\{ *\w+ *\}", self._pattern.replace(_PLACEHOLDER, "")):
            raise RefusedError(f"The destination has {other[0]}, and the only placeholder is {_PLACEHOLDER}.")

    def holds_others(self, folder: str) -> bool:
        """Whether the other variants' folders lie within this one."""
        return folder == SHARED_FOLDER and _PLACEHOLDER not in self._pattern

    def location(self, folder: str) -> str:
        """The path or address of a `Variant.folder`."""
        if _PLACEHOLDER in self._pattern:
            return self._pattern.replace(_PLACEHOLDER, folder)
        return self._pattern if folder == SHARED_FOLDER else f"{self._pattern}/{folder}"

    def public_place(self, folder: str) -> str:
        """The same as a card may name it: a Hub address, or else a path from the folder that holds the family."""
        if is_on_hub(self._pattern):
            return self.location(folder)
        before, found, after = self._pattern.partition(_PLACEHOLDER)
        if not found:
            return "." if folder == SHARED_FOLDER else folder
        return (before.rpartition("/")[2] + found + after).replace(_PLACEHOLDER, folder)

    def destination(self, variant: Variant) -> str:
        """Where a variant is saved. llama.cpp and Ollama pick a repo's file by the type at the end of its name."""
        location = self.location(variant.folder)
        if not variant.is_gguf:
            return location
        return f"{location}/{self._stem()}-{variant.fit or variant.format.upper()}{splits.ENDING}"

    @property
    def imatrix(self) -> str:
        return f"{self.location(SHARED_FOLDER)}/imatrix{splits.ENDING}"

    def _stem(self) -> str:
        """The model's name, with which its GGUFs' names begin: that of their folder, or of the one above."""
        location = self.location(SHARED_FOLDER)
        if is_on_hub(location):
            address = HubAddress.parse(location)
            location = f"{address.repo.partition('/')[2]}/{address.path}"
        _, without_drive = os.path.splitdrive(without_credentials(location))
        parts = reversed(PurePosixPath(without_drive).parts)
        names = (re.sub(r"(?i)[-_. ]*\bgguf\b|_gguf$", "", part).strip("-_./ ") for part in parts)
        return next(filter(None, names), "model")

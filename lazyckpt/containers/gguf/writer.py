"""Lays a model out as one GGUF file or as splits, with an `mmproj` file for its vision tower."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.containers.checks import MAX_BYTES
from lazyckpt.containers.gguf import header
from lazyckpt.containers.gguf.contents import contents_of
from lazyckpt.containers.gguf.header import GgufTensor, Keys, padded
from lazyckpt.containers.gguf.projector import PROCESSOR_FILES
from lazyckpt.containers.gguf.reader import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS, split_files
from lazyckpt.containers.gguf.source import ARCHITECTURE, PROVENANCE_KEY, SCALING_KEY, TOKENIZER_FILES
from lazyckpt.containers.layout import Layout, OutputFile, Placement, Writer
from lazyckpt.containers.safetensors_seal import BLANK, RecordedChecksum, with_blank_seal
from lazyckpt.errors import RefusedError
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import Model, Step
from lazyckpt.model.redaction import Redactor
from lazyckpt.storage import splits
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.source import ByteSource, MemorySource
from lazyckpt.storage.store import Ability

SEAL_KEY = "lazyckpt.crc32"
_MOST_SPLITS = 65535
_SPLIT_ON_HUB = 48 * 10**9  # The Hub advises against files of over 50 GB, and an upload resumes only by whole files.
_ENTRY_BYTES = 56  # What a tensor takes in the table, apart from its name.
_FEW_KEYS_BYTES = 256


class GgufFile(OutputFile):
    """One GGUF file to write. With `is_sealed`, its last metadata key holds the CRC32 of the file itself.

    The last of `keys` may be a lazy tensor of text, which is computed while the file is written.
    """

    def __init__(self, path: str, keys: Keys, tensors: Mapping[str, GgufTensor], *, is_sealed: bool) -> None:
        start = header.keys_as_bytes({**keys, SEAL_KEY: BLANK} if is_sealed else keys, len(tensors))
        table = header.table_as_bytes(tensors)
        self._lazy = [value for value in list(keys.values())[-1:] if isinstance(value, Node)]
        self._lazy_start = len(header.keys_as_bytes(keys, 0)) if self._lazy else 0
        lazy_bytes = sum(node.nbytes for node in self._lazy)
        length = len(start) + lazy_bytes + len(table)
        if length > header.MAX_HEADER_BYTES:
            raise RefusedError(f"{path} would need a header beyond the limit, {format_size(header.MAX_HEADER_BYTES)}.")
        self.path = path
        self.tensor_count = len(tensors)
        self.size = padded(length) + sum(padded(tensor.nbytes) for tensor in tensors.values())
        self._header = b"".join([start, table, bytes(padded(length) - length)])
        self._tensors = list(tensors.values())
        self.seal_start = len(start) + lazy_bytes - len(BLANK) if is_sealed else None

    def nodes(self) -> Iterator[Node]:
        yield from self._lazy
        yield from (piece for tensor in self._tensors for piece in tensor.pieces)

    def placements(self) -> Iterator[Placement]:
        known = self._header[: self._lazy_start], self._header[self._lazy_start :]
        before, after = (whole_file(MemorySource(data)) for data in known)
        offset = 0
        for node in (before, *self._lazy, after) if self._lazy else (after,):
            yield Placement(offset, node)
            offset += node.nbytes
        for tensor in self._tensors:
            for piece in tensor.pieces:
                yield Placement(offset, piece)
                offset += piece.nbytes
            if gap := padded(offset) - offset:
                yield Placement(offset, whole_file(MemorySource(bytes(gap))))
                offset += gap


class GgufWriter(Writer):
    container = "gguf"
    single_file = True
    carries_card = False

    def __init__(self, destination: Destination, max_shard_size: int, compression: str | None) -> None:
        super().__init__(destination, max_shard_size, compression)
        if not self.name.endswith(splits.ENDING) or self.name == splits.ENDING:
            raise RefusedError(f"A GGUF is a file whose name ends in {splits.ENDING}, unlike {destination.label}.")
        if splits.count_in(self.name):
            raise RefusedError(
                f"Name the output {splits.whole_name(self.name)}. Splits get their numbers by themselves."
            )
        self._seals = destination.offers(Ability.AMENDS)
        self.unasked_shard_size = _SPLIT_ON_HUB if destination.on_hub else MAX_BYTES

    def prepare(self, model: Model, pre_tokenizer: str | None) -> Model:
        if extraction := model.extraction:
            model = replace(model, hazards=tuple(one for one in model.hazards if one not in extraction.hazards))
        self._contents = contents = contents_of(model, pre_tokenizer)
        options = {} if pre_tokenizer is None else {"pre_tokenizer": pre_tokenizer}
        notes, warnings, hazards = tuple(contents.notes), tuple(contents.warnings), tuple(contents.hazards)
        step = Step("gguf", options, contents.fates, notes=notes, warnings=warnings, hazards=hazards)
        return model.after(step, {})

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        tensors, projector = self._contents.tensors, self._contents.projector
        keys = {**_redacted(self._contents.keys, self.private_repos), PROVENANCE_KEY: json.dumps(provenance)}
        del self._contents
        lazy = {SCALING_KEY: model.root.scaling.as_json()} if model.root.scaling else {}
        keys_size = len(header.keys_as_bytes(keys | lazy, 0)) + sum(node.nbytes for node in lazy.values())
        groups = self._fill_splits(tensors, keys_size)
        files = []
        for number, (path, group) in enumerate(zip(splits.names(self.name, len(groups)), groups, strict=True)):
            own = dict(keys) if number == 0 else {}
            if len(groups) > 1:
                own |= {SPLIT_NUMBER: np.uint16(number), SPLIT_COUNT: np.uint16(len(groups))}
                own[SPLIT_TENSORS] = np.int32(len(tensors))
            files.append(GgufFile(path, own | lazy if number == 0 else own, group, is_sealed=self._seals))
        used = [*TOKENIZER_FILES, "generation_config.json"]
        published_last = []
        if projector:
            if splits.is_projector(self.name):
                raise RefusedError(
                    f"{self.name} would hold the language model. Name the output without mmproj: the vision tower "
                    "is written beside it, with mmproj- before that name."
                )
            own = projector.keys | {key: keys[key] for key in ("general.name", PROVENANCE_KEY) if key in keys}
            files.append(GgufFile(splits.projector_name(self.name), own, projector.tensors, is_sealed=self._seals))
            used += PROCESSOR_FILES
            published_last = [files[-1].path, files[0].path]  # The language model would load without its tower.
        unused = [path for path in model.files if not path.startswith(tuple(used))]
        left_behind = dict.fromkeys(unused, "a GGUF holds only the config and the tokenizer")
        return Layout(files, left_behind=left_behind, published_last=published_last)

    def _fill_splits(self, tensors: Mapping[str, GgufTensor], keys_size: int) -> list[dict[str, GgufTensor]]:
        """Groups the tensors into split files of up to `max_shard_size`. A larger tensor gets its own file."""
        groups: list[dict[str, GgufTensor]] = [{}]
        size = keys_size + _FEW_KEYS_BYTES
        for name, tensor in tensors.items():
            added = padded(tensor.nbytes) + len(name.encode()) + _ENTRY_BYTES
            if size + added > self.max_shard_size:
                groups.append({})
                size = _FEW_KEYS_BYTES
            groups[-1][name] = tensor
            size += added
        if len(groups) > _MOST_SPLITS:
            raise RefusedError(f"A GGUF has at most {_MOST_SPLITS} splits. Raise max_shard_size.")
        return groups


def _redacted(keys: Keys, private_repos: Collection[str]) -> dict[str, Any]:
    """Drops the GGUF metadata keys whose values name a local path or a private repo."""
    redactor = Redactor(private_repos)
    names = {_letters(repo.partition("/")[2]) for repo in private_repos}

    def is_fit(key: str, value: Any) -> bool:
        if not isinstance(value, str) or not key.startswith(("general.", "quantize.")) or key == ARCHITECTURE:
            return True
        # llama.cpp's converter makes "My Model" of the repo my-model.
        is_private_name = key.endswith("name") and _letters(value) in names
        return not is_private_name and redactor.data({key: value}) == {key: value}

    return {key: value for key, value in keys.items() if is_fit(key, value)}


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def unseal_splits(folder: Folder, path: str) -> dict[str, RecordedChecksum]:
    """The checksum of each split of a GGUF, and of its `mmproj` file."""
    files = split_files(folder, path)
    projector = folder.neighbour(splits.projector_name(path))
    # Another program may have written that one.
    if projector and (projector.sha256 or SEAL_KEY in header.read_header(projector).keys):
        files[splits.projector_name(path)] = projector
    return {name: _unseal(source) for name, source in files.items()}


def _unseal(source: ByteSource) -> RecordedChecksum:
    """Reads the CRC32 stored in one GGUF file. One that was streamed to the Hub has none, but has a hash there."""
    found = header.read_header(source)
    digits = found.keys.get(SEAL_KEY)
    if digits is None and source.sha256:
        return source
    if not isinstance(digits, str) or len(digits) != len(BLANK):
        raise RefusedError(f"{source.label} records no checksum of its own. Name a reference to compare it with.")
    return with_blank_seal(source, found.ends[SEAL_KEY] - len(BLANK)), digits

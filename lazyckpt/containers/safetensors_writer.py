"""Lays a model out as safetensors shards. The layout depends on names, shapes and dtypes alone."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lazyckpt.architectures.drafts import needed_by_draft_head
from lazyckpt.containers.checks import METADATA
from lazyckpt.containers.folder_model import MANIFEST
from lazyckpt.containers.layout import ComputedFile, CopiedFile, Layout, OutputFile, Placement, Writer
from lazyckpt.containers.safetensors_header import MAX_HEADER_BYTES, entries_length, header_entry, quoted
from lazyckpt.containers.safetensors_reader import EXTENSION, PROVENANCE_KEY
from lazyckpt.containers.safetensors_seal import BLANK, SEAL_KEY, SEAL_START
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.order import SizedTensor, in_file_order
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import whole_file
from lazyckpt.model import ROOT, Component, Model, key_of
from lazyckpt.storage.destination import Destination
from lazyckpt.storage.jsonfile import json_source
from lazyckpt.storage.sink import Receipt
from lazyckpt.storage.source import MemorySource
from lazyckpt.storage.store import Ability, Store

# Beside the components' own configs: an index of shards, a pipeline's index, and another loader's config.
_KEYSTONE = re.compile(r".*\.safetensors\.index\.json|model_index\.json|config\.json|params\.json")
_ALIGNMENT = 8
_LENGTH_BYTES = 8  # The header's length, with which a file starts.
_PIECES_AT_ONCE = 2000
_AXIS_BYTES = 11  # What one axis of a shape may add to a header entry.
_ENTRY_BYTES = 80  # More than a header entry takes, apart from its name and shape.


def _place_text(pieces: Iterator[str], offset: int) -> Iterator[Placement]:
    """Yields a long text, such as a header or an index, in batches with their file offsets, never holding all of it."""
    while batch := "".join(itertools.islice(pieces, _PIECES_AT_ONCE)).encode():
        yield Placement(offset, whole_file(MemorySource(batch)))
        offset += len(batch)


@dataclass
class _Run:
    """The names, lazy tensors and byte sizes of consecutive tensors in a shard, as three lists to save memory."""

    names: list[str] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)


class _Contents:
    """Collects one shard's tensors in file order. Those whose size is no multiple of 8 go last, for alignment."""

    def __init__(self) -> None:
        self._aligned = _Run()
        self._odd_by_width: defaultdict[int, _Run] = defaultdict(_Run)

    def extend(self, tensors: Iterable[SizedTensor]) -> None:
        for size, name, node in tensors:
            run = self._odd_by_width[node.dtype.itemsize] if size % _ALIGNMENT else self._aligned
            run.names.append(name)
            run.nodes.append(node)
            run.sizes.append(size)

    def joined(self) -> _Run:
        """All of the shard's tensors, in file order."""
        whole = self._aligned
        for width in sorted(self._odd_by_width, reverse=True):
            run = self._odd_by_width.pop(width)
            whole.names += run.names
            whole.nodes += run.nodes
            whole.sizes += run.sizes
        return whole


class Shard(OutputFile):
    """One safetensors file. See https://github.com/huggingface/safetensors#format."""

    def __init__(self, path: str, contents: _Contents, metadata: Mapping[str, str]) -> None:
        run = contents.joined()
        self.path = path
        self.names = run.names
        self.tensor_count = len(run.names)
        self.data_size = sum(run.sizes)
        self._nodes = run.nodes
        self._opening = f'{{"{METADATA}":{json.dumps(metadata, separators=(",", ":"))}'

        length = len(self._opening) + entries_length(run.names, run.nodes, run.sizes) + len("}")
        self._padding = -length % _ALIGNMENT
        self._header_length = length + self._padding
        if self._header_length > MAX_HEADER_BYTES:
            raise RefusedError(f"{path} would need a header beyond safetensors' limit. Write a sharded folder.")
        self.size = _LENGTH_BYTES + self._header_length + self.data_size

    def _text(self) -> Iterator[str]:
        yield self._opening
        start = 0
        for name, node in zip(self.names, self._nodes, strict=True):
            stop = start + node.nbytes
            yield header_entry(name, node, start, stop)
            start = stop
        yield "}" + " " * self._padding

    def nodes(self) -> Iterator[Node]:
        return iter(self._nodes)

    def placements(self) -> Iterator[Placement]:
        yield Placement(0, whole_file(MemorySource(self._header_length.to_bytes(_LENGTH_BYTES, "little"))))
        yield from _place_text(self._text(), _LENGTH_BYTES)
        offset = _LENGTH_BYTES + self._header_length
        for node in self._nodes:
            yield Placement(offset, node)
            offset += node.nbytes


class Index(OutputFile):
    """The JSON file that says which shard holds each tensor."""

    _CLOSING = "\n  }\n}\n"

    def __init__(self, path: str, shards: Sequence[Shard]) -> None:
        self.path = path
        total_size = sum(shard.data_size for shard in shards)
        self._opening = f'{{\n  "metadata": {{\n    "total_size": {total_size}\n  }},\n  "weight_map": {{'
        self._names = {shard.path.rpartition("/")[2]: shard.names for shard in shards}

        # Added up, since that is several times faster than writing the text. The first line has no comma.
        self.size = len(self._opening) + len(self._CLOSING) - len(",")
        for file_name, names in self._names.items():
            self.size += len(names) * len(f',\n    : "{file_name}"')
            self.size += sum(map(len, map(quoted, names)))

    def _text(self) -> Iterator[str]:
        yield self._opening
        separator = "\n"
        for file_name, names in self._names.items():
            for name in names:
                yield f'{separator}    {quoted(name)}: "{file_name}"'
                separator = ",\n"
        yield self._CLOSING

    def nodes(self) -> Iterator[Node]:
        return iter(())

    def placements(self) -> Iterator[Placement]:
        return _place_text(self._text(), 0)


class SafetensorsWriter(Writer):
    """Writes a folder of shards, or one file if the destination's name ends in `.safetensors`."""

    container = "safetensors"

    def __init__(self, destination: Destination, max_shard_size: int, compression: str | None) -> None:
        super().__init__(destination, max_shard_size, compression)
        # A place on the Hub is always a folder, whatever it is called.
        self.single_file = self.name.lower().endswith(EXTENSION) and not destination.on_hub
        self.takes_side_files = self.carries_card = not self.single_file
        if self.single_file:
            self.needs = (Ability.AMENDS,)  # For the seal.

    def lay_out(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        if self.single_file:
            return self._lay_out_file(model, provenance)
        return self._lay_out_folder(model, provenance)

    def _lay_out_folder(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        limit = self.max_shard_size
        files: list[OutputFile] = []
        for folder, component in model.components.items():
            originals = component.weight_files
            if folder != ROOT and originals and all(file.size <= limit for file in originals.values()):
                files += [CopiedFile(key_of(folder, name), file) for name, file in originals.items()]
            elif component.tensors:
                files += _shard(folder, component, limit)
            files += [ComputedFile(key_of(folder, name), text) for name, text in component.scaling_records.items()]
        files += [CopiedFile(path, source) for path, source in model.files.items()]
        published_last = [file.path for file in files if _KEYSTONE.fullmatch(file.path)]
        # Configs come last, so that an unfinished folder does not load.
        for folder, component in reversed(list(model.components.items())):
            if component.config is not None and (component.tensors or folder == ROOT):
                path = key_of(folder, component.config_name)
                files.append(CopiedFile(path, component.config_file or json_source(component.config, path)))
                published_last.append(path)
        return Layout(
            files, partial(_write_manifest, provenance), closing_paths=[MANIFEST], published_last=published_last
        )

    def _lay_out_file(self, model: Model, provenance: Mapping[str, Any]) -> Layout:
        name = self.name
        root = model.root
        if root.setting("quantization_config"):
            raise RefusedError(f"{name} cannot hold the quantization config that these weights need. Write a folder.")
        if root.scaling:
            raise RefusedError(
                f"{name} cannot hold the record of how these weights' channels were scaled. "
                "Write a folder, or call dequantize (--dequantize) first."
            )
        if subfolders := [folder for folder, part in model.components.items() if folder and part.tensors]:
            raise RefusedError(f"{name} cannot hold the tensors of {some(subfolders)}/. Write a folder, or drop them.")
        if needed := needed_by_draft_head(root.config, root.tensors, model.files):
            raise RefusedError(f"{name} cannot hold {needed}. Write a folder.")
        metadata = {SEAL_KEY: BLANK, PROVENANCE_KEY: json.dumps(provenance), **_metadata(root)}
        contents = _Contents()
        contents.extend(itertools.chain.from_iterable(in_file_order(root)))
        left = list(model.files)
        if root.config is not None:
            left.append(root.config_name)
        shard = Shard(name, contents, metadata)
        shard.seal_start = SEAL_START
        return Layout([shard], left_behind=dict.fromkeys(left, "the destination is a single file"))


def _write_manifest(provenance: Mapping[str, Any], store: Store, receipts: Sequence[Receipt]) -> list[Receipt]:
    """Writes `lazyckpt.json`, which records how the output was made, and each file's size and CRC32."""
    files: dict[str, dict[str, int | str]] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.path):
        files[receipt.path] = {"size": receipt.size}
        if receipt.crc32 is not None:
            files[receipt.path]["crc32"] = f"{receipt.crc32:08x}"
    return [store.put(MANIFEST, json_source({**provenance, "files": files}, MANIFEST).data)]


def _metadata(component: Component) -> dict[str, str]:
    return dict(sorted({"format": "pt", **component.metadata}.items()))


def _shard(folder: str, component: Component, limit: int) -> list[OutputFile]:
    """Plans the safetensors files of one model or sub-model: a single file, or several shards with an index."""
    metadata = _metadata(component)
    groups = _fill_shards(component, limit)
    stem = key_of(folder, component.stem)
    if len(groups) == 1:
        return [Shard(stem + EXTENSION, groups[0], metadata)]
    shards = [
        Shard(f"{stem}-{number:05d}-of-{len(groups):05d}{EXTENSION}", contents, metadata)
        for number, contents in enumerate(groups, start=1)
    ]
    return [*shards, Index(f"{stem}{EXTENSION}.index.json", shards)]


def _fill_shards(component: Component, limit: int) -> list[_Contents]:
    """Groups tensors into shards of up to `limit` bytes. A quantized weight and its scales share one shard."""
    empty_header = len(json.dumps(_metadata(component))) + _ENTRY_BYTES
    groups: list[_Contents] = []
    data_bytes = 0
    header_bytes = empty_header
    for weight in in_file_order(component):
        added_data = 0
        added_header = 0
        for size, name, node in weight:
            added_data += size
            added_header += len(quoted(name)) + _ENTRY_BYTES + _AXIS_BYTES * len(node.shape)
        data_bytes += added_data
        header_bytes += added_header
        is_over = data_bytes + header_bytes > limit or header_bytes > MAX_HEADER_BYTES
        if is_over or not groups:
            groups.append(_Contents())
            data_bytes = added_data
            header_bytes = empty_header + added_header
        groups[-1].extend(weight)
    return groups

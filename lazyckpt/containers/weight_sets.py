"""Works out from file names which files of a folder make up one set of weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from posixpath import basename
from typing import TypeAlias

from lazyckpt.containers.members import inner_path
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.node import Node
from lazyckpt.model import key_of
from lazyckpt.storage.folder import Folder
from lazyckpt.storage.jsonfile import read_object

Tensors: TypeAlias = Mapping[str, Node]

ADAPTER_STEM = "adapter_model"
# In order of preference, when a folder holds several sets.
KNOWN_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "consolidated", ADAPTER_STEM)
TORCH_EXTENSIONS = (".bin", ".pt", ".pth", ".ckpt")

_TORCH_FILE = re.compile(rf".+({'|'.join(map(re.escape, TORCH_EXTENSIONS))})(\.index(\.[^.]+)?\.json)?")
_TRAINING_FILE = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state|random_states|modelopt_state|common\.")
_RANK = re.compile(r"consolidated\.\d+\.|mp_rank_\d+|model_world_size_\d+_rank_\d+")
_ONE_OF_SEVERAL_RANKS = re.compile(r"(consolidated\.|mp_rank_)0*[1-9]|model_world_size_(?!1_)")
_SHARD_NUMBER = re.compile(r"-\d{1,9}-of-\d{1,9}")
_SHARD = re.compile(r"(?P<stem>.+?)-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(?P<variant>\..+)?")
_INDEX = r"(?P<stem>.+?){extension}\.index(?P<variant>\.[^.]+)?\.json"


@dataclass(frozen=True)
class WeightSet:
    """Paths are relative to the folder that was opened."""

    stem: str
    files: Sequence[str]
    index: str | None = None
    weight_map: Mapping[str, str] | None = None

    @property
    def paths(self) -> list[str]:
        return [*self.files, *([self.index] if self.index else [])]


def find_weight_set(
    folder: Folder, subfolder: str, names: Sequence[str], extension: str, chosen_index: str | None = None
) -> WeightSet | None:
    """`names` are the files directly in `subfolder`. Other sets, such as variants, are left out."""
    indexes = {
        match["stem"] + (match["variant"] or ""): name
        for name in names
        if (match := re.fullmatch(_INDEX.format(extension=re.escape(extension)), name))
    }
    groups: dict[str, list[str]] = {}
    for name in names:
        if name.endswith(extension):
            shard = _SHARD.fullmatch(name.removesuffix(extension))
            label = shard["stem"] + (shard["variant"] or "") if shard else name.removesuffix(extension)
            groups.setdefault(label, []).append(name)

    where = f"{folder.label}/{subfolder}".rstrip("/")
    if chosen_index:
        label = next((label for label, name in indexes.items() if name == chosen_index), None)
        return None if label is None else _from_index(folder, subfolder, _stem(label), chosen_index)
    label = _preferred({*indexes, *groups}, indexes, where)
    if label and label in indexes:
        found = _from_index(folder, subfolder, _stem(label), indexes[label])
        lone = key_of(subfolder, label + extension)
        if label + extension in names and lone not in found.files:
            raise RefusedError(
                f"{where} holds both {label}{extension} and {indexes[label]}, which names other files, so one of "
                "them is stale. Delete that one, or open the index or the file by its own path."
            )
        return found
    for group in [groups[label]] if label else groups.values():
        _refuse_missing_shards(group, extension, where)
    files = groups[label] if label else sorted(name for group in groups.values() for name in group)
    return WeightSet(_stem(label), [key_of(subfolder, name) for name in files]) if files else None


def find_torch_set(
    folder: Folder, subfolder: str, names: Sequence[str], chosen_index: str | None = None
) -> WeightSet | None:
    """Much else is saved with these extensions, so beside a known name, or in a subfolder, no other counts."""
    files = [name for name in names if _TORCH_FILE.fullmatch(name) and not _TRAINING_FILE.match(name)]
    if not chosen_index:
        known = [name for name in files if stem_of(name)]
        files = [name for name in known if stem_of(name) != ADAPTER_STEM] or known or ([] if subfolder else files)
        files = [name for name in files if stem_of(name) == "pytorch_model"] or files  # As transformers chooses.
    where = f"{folder.label}/{subfolder}".rstrip("/")
    if len(ranks := [name for name in files if _RANK.match(name)]) > 1:
        raise RefusedError(
            f"{where} is split over {len(ranks)} ranks ({some(ranks)}), and only the model's own code knows how they "
            "join. Merge them with that, or convert each file by its own path."
        )
    if later := [name for name in ranks if _ONE_OF_SEVERAL_RANKS.match(name)]:
        raise RefusedError(f"{where} holds only {later[0]}, one rank of several. To convert it alone, open its path.")
    labels = {_SHARD_NUMBER.sub("", name).partition(".index.")[0] for name in files}
    if len(labels) > 1 and not chosen_index and not stem_of(files[0]):
        raise RefusedError(f"{where} holds several torch files ({some(files)}). Open one by its own path.")
    sets = (find_weight_set(folder, subfolder, files, extension, chosen_index) for extension in TORCH_EXTENSIONS)
    return next(filter(None, sets), None)


def stem_of(name: str) -> str | None:
    """The known stem that a weight file or index is named after, if any."""
    stem = _SHARD_NUMBER.sub("", basename(name).partition(".")[0])
    return stem if stem in KNOWN_STEMS else None


def is_shard(name: str) -> bool:
    return bool(_SHARD_NUMBER.search(name))


def merge_shards(
    weights: WeightSet, shards: Sequence[Tensors], where: str, note: Callable[[str], None]
) -> dict[str, Node]:
    """One tensor for each name. Where a name is in two shards, the index decides."""
    weight_map = weights.weight_map or {}
    merged: dict[str, Node] = {}
    unlisted, shadowed = [], []
    for path, tensors in zip(weights.files, shards, strict=True):
        for name, node in tensors.items():
            if weight_map.get(name, path) != path:
                shadowed.append(f"{name} in {path}")
                continue
            if name in merged:
                first = next(file for file, shard in zip(weights.files, shards, strict=True) if name in shard)
                raise RefusedError(
                    f"{where}: tensor {name} is in both {first} and {path}, and no index says which counts. "
                    "Remove the stale file, or open one file by its own path."
                )
            merged[name] = node
            if weights.index and name not in weight_map:
                unlisted.append(name)
    if absent := [f"{name} (in {path})" for name, path in weight_map.items() if name not in merged]:
        raise RefusedError(f"{where}: {weights.index} lists tensors that their shards lack: {some(absent)}.")
    if unlisted:
        note(f"Kept tensors that {weights.index} does not list: {some(unlisted)}.")
    if shadowed:
        note(f"Ignored copies that {weights.index} overrules: {some(shadowed)}.")
    return merged


def _stem(label: str | None) -> str:
    stem = (label or "").partition(".")[0]
    return stem if stem in KNOWN_STEMS and stem != "pytorch_model" else "model"


def _preferred(labels: set[str], indexes: Mapping[str, str], where: str) -> str | None:
    """None when no file has a known name, so that all of them form one set."""
    others = {label for label in labels if label.partition(".")[0] != ADAPTER_STEM}
    for stem in KNOWN_STEMS:
        variants = [label for label in sorted(labels) if re.fullmatch(rf"{stem}\.[^.]*[^.\d][^.]*", label)]
        if stem == ADAPTER_STEM and others:
            break
        if stem in labels:
            return stem
        if len(variants) > 1:
            raise RefusedError(f"{where} holds several variants ({some(variants)}). Open one by its own path.")
        if variants:
            return variants[0]
    if len(indexes) > 1:
        raise RefusedError(f"{where} holds several indexes ({some(indexes.values())}). Open one by its own path.")
    if len(others) == 1:
        return next(iter(others))
    if others != labels and not indexes:
        raise RefusedError(f"{where} holds an adapter among other weight files. Move it to a folder of its own.")
    return next(iter(indexes), None)


def _from_index(folder: Folder, subfolder: str, stem: str, index_name: str) -> WeightSet:
    index = folder.file(key_of(subfolder, index_name))
    weight_map = read_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(path, str) for path in weight_map.values()):
        raise RefusedError(f"{index.label}: expected a weight_map from tensor names to file names.")
    paths = {}
    for written in set(weight_map.values()):
        paths[written] = key_of(subfolder, inner_path(written, index.label))
    if missing := sorted(set(paths.values()) - set(folder.names)):
        raise RefusedError(f"{index.label} names shards that are missing: {some(missing)}. Download or copy them.")
    for name, written in weight_map.items():
        weight_map[name] = paths[written]
    return WeightSet(stem, sorted(set(paths.values())), key_of(subfolder, index_name), weight_map)


def _refuse_missing_shards(group: Sequence[str], extension: str, where: str) -> None:
    shards = [match for name in group if (match := _SHARD.fullmatch(basename(name).removesuffix(extension)))]
    if not shards:
        return
    counts = {int(match["count"]) for match in shards}
    if len(counts) > 1 or len(shards) < len(group):
        raise RefusedError(f"{where} mixes files of different saves ({some(group, 6)}). Remove the stale ones.")
    numbers = {int(match["number"]) for match in shards}
    first = 0 if 0 in numbers else 1
    expected = range(first, max(first + counts.pop(), max(numbers) + 1))
    if (missing := next((number for number in expected if number not in numbers), None)) is not None:
        raise RefusedError(f"{where}: shard {missing} of {shards[0]['stem']} is missing. Download or copy it.")

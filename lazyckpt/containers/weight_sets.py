"""Works out from file names which files of a folder make up one set of weights.

The files of a set share a label: a stem and perhaps a variant, without shard numbers or extension.
`model-00001-of-00002.fp16.safetensors` and `model.safetensors.index.fp16.json` both have `model.fp16`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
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
_ADAPTER_FILE = re.compile(rf"{ADAPTER_STEM}(\.\w+)?\.(safetensors|bin|pt|pth|ckpt)(\.index\.json)?")
MLX_ADAPTER = "adapters.safetensors"
_RANK = re.compile(r"consolidated\.\d+\.|mp_rank_\d+|model_world_size_\d+_rank_\d+")
_ONE_OF_SEVERAL_RANKS = re.compile(r"(consolidated\.|mp_rank_)0*[1-9]|model_world_size_(?!1_)")
_SHARD_NUMBER = re.compile(r"-\d{1,9}-of-\d{1,9}")
_SHARD = re.compile(r"(?P<stem>.+?)-(?P<number>\d{1,9})-of-(?P<count>\d{1,9})(?P<variant>\..+)?")
_VARIANT = r"\.[^.]*[^.\d][^.]*"  # Such as .fp16. Digits alone number a rank.


@dataclass(frozen=True)
class WeightSet:
    """The weight files and shard index of one model or sub-model. Paths are relative to the opened folder."""

    stem: str
    files: Sequence[str]
    index: str | None = None
    weight_map: Mapping[str, str] | None = None
    """The file of each tensor, as the index gives it."""

    @property
    def paths(self) -> list[str]:
        """The weight files, then the index if there is one."""
        if self.index:
            return [*self.files, self.index]
        return list(self.files)


def find_weight_set(
    folder: Folder,
    subfolder: str,
    names: Sequence[str],
    extension: str,
    chosen_index: str | None = None,
) -> WeightSet | None:
    """Chooses the safetensors files to open, among the files `names` that lie directly in `subfolder`.

    `chosen_index` is an index that the user named. Other sets, such as variants, are left out.
    """
    indexes = _indexes_by_label(names, extension)
    if chosen_index:
        for index_label, name in indexes.items():
            if name == chosen_index:
                return _from_index(folder, subfolder, _output_stem(index_label), name)
        return None

    where = _place_name(folder, subfolder)
    groups = _files_by_label(names, extension)
    label = _preferred_label({*indexes, *groups}, indexes, where)
    if label and label in indexes:
        weights = _from_index(folder, subfolder, _output_stem(label), indexes[label])
        unsharded = label + extension
        if unsharded in names and key_of(subfolder, unsharded) not in weights.files:
            raise RefusedError(
                f"{where} holds both {unsharded} and {indexes[label]}, which names other files, so one of "
                "them is stale. Delete that one, or open the index or the file by its own path."
            )
        return weights

    if label:
        _refuse_missing_shards(groups[label], extension, where)
        files = groups[label]
    else:
        for group in groups.values():
            _refuse_missing_shards(group, extension, where)
        files = sorted(name for group in groups.values() for name in group)
    if not files:
        return None
    return WeightSet(_output_stem(label), [key_of(subfolder, name) for name in files])


def find_torch_set(
    folder: Folder,
    subfolder: str,
    names: Sequence[str],
    chosen_index: str | None = None,
) -> WeightSet | None:
    """Chooses the `torch.save` files to open, among the files that lie directly in a subfolder."""
    files = [name for name in names if _TORCH_FILE.fullmatch(name) and not _TRAINING_FILE.match(name)]
    if not chosen_index:
        files = _likeliest_torch_files(files, subfolder)
    where = _place_name(folder, subfolder)
    _refuse_ranks(files, where)
    unsharded_names = {_SHARD_NUMBER.sub("", name).partition(".index.")[0] for name in files}
    if len(unsharded_names) > 1 and not chosen_index and not stem_of(files[0]):
        raise RefusedError(f"{where} holds several torch files ({some(files)}). Open one by its own path.")
    for extension in TORCH_EXTENSIONS:
        if weights := find_weight_set(folder, subfolder, files, extension, chosen_index):
            return weights
    return None


def stem_of(name: str) -> str | None:
    """The standard base name of a weight file or index, such as `pytorch_model`. None for any other name."""
    stem = _SHARD_NUMBER.sub("", basename(name).partition(".")[0])
    return stem if stem in KNOWN_STEMS else None


def adapter_file(names: Sequence[str]) -> str | None:
    """Finds an adapter's weight file or index among a folder's sorted `names`, preferring safetensors."""
    if MLX_ADAPTER in names:
        return MLX_ADAPTER
    return next((name for name in reversed(names) if _ADAPTER_FILE.fullmatch(name)), None)


def is_trainer_state(name: str) -> bool:
    """Whether a file is one from which a trainer resumes, such as `optimizer.pt`."""
    return _TRAINING_FILE.match(name) is not None


def is_shard(name: str) -> bool:
    """Whether a file is numbered as in `model-00001-of-00004`."""
    return bool(_SHARD_NUMBER.search(name))


def merge_shards(
    weights: WeightSet, shards: Sequence[Tensors], where: str, note: Callable[[str], None]
) -> dict[str, Node]:
    """Merges the tensors of all shards. Where a name is in two shards, the index decides."""
    weight_map = weights.weight_map or {}
    merged: dict[str, Node] = {}
    unlisted = []
    shadowed = []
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
    if len(merged) - len(unlisted) < len(weight_map):
        absent = [f"{name} (in {path})" for name, path in weight_map.items() if name not in merged]
        raise RefusedError(f"{where}: {weights.index} lists tensors that their shards lack: {some(absent)}.")
    if unlisted:
        note(f"Kept tensors that {weights.index} does not list: {some(unlisted)}.")
    if shadowed:
        note(f"Ignored copies that {weights.index} overrules: {some(shadowed)}.")
    return merged


def _place_name(folder: Folder, subfolder: str) -> str:
    return f"{folder.label}/{subfolder}".rstrip("/")


def _indexes_by_label(names: Sequence[str], extension: str) -> dict[str, str]:
    pattern = re.compile(rf"(?P<stem>.+?){re.escape(extension)}\.index(?P<variant>\.[^.]+)?\.json")
    return {_label_of(match): name for name in names if (match := pattern.fullmatch(name))}


def _files_by_label(names: Sequence[str], extension: str) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        if not name.endswith(extension):
            continue
        label = name.removesuffix(extension)
        if shard := _SHARD.fullmatch(label):
            label = _label_of(shard)
        groups[label].append(name)
    return dict(groups)


def _label_of(match: re.Match[str]) -> str:
    return match["stem"] + (match["variant"] or "")


def _likeliest_torch_files(files: list[str], subfolder: str) -> list[str]:
    """Picks the torch files most likely to hold weights, by name. Unknown names count only at the top level."""
    as_transformers_chooses = [name for name in files if stem_of(name) == "pytorch_model"]
    models = [name for name in files if stem_of(name) not in (None, ADAPTER_STEM)]
    adapters = [name for name in files if stem_of(name) == ADAPTER_STEM]
    unknown = [] if subfolder else files
    return as_transformers_chooses or models or adapters or unknown


def _refuse_ranks(files: Sequence[str], where: str) -> None:
    ranks = [name for name in files if _RANK.match(name)]
    if len(ranks) > 1:
        raise RefusedError(
            f"{where} is split over {len(ranks)} ranks ({some(ranks)}), and only the model's own code knows how they "
            "join. Merge them with that."
        )
    if ranks and _ONE_OF_SEVERAL_RANKS.match(ranks[0]):
        raise RefusedError(f"{where} holds only {ranks[0]}, one rank of several. Copy every rank's file.")


def _output_stem(label: str | None) -> str:
    """The base name of the output's safetensors files, such as `model` for a source named `pytorch_model`."""
    stem = (label or "").partition(".")[0]
    if stem in KNOWN_STEMS and stem != "pytorch_model":
        return stem
    return "model"


def _preferred_label(labels: set[str], indexes: Mapping[str, str], where: str) -> str | None:
    """Chooses which set of weight files to open, such as `model.fp16`. None means all files together."""
    others = {label for label in labels if label.partition(".")[0] != ADAPTER_STEM}
    for stem in KNOWN_STEMS:
        if stem == ADAPTER_STEM and others:
            break
        if stem in labels:
            return stem
        variants = [label for label in sorted(labels) if re.fullmatch(stem + _VARIANT, label)]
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
    paths = {written: key_of(subfolder, inner_path(written, index.label)) for written in set(weight_map.values())}
    if missing := sorted(set(paths.values()) - set(folder.names)):
        advice = _advice_on_missing_shards(folder, missing[0], paths.values())
        raise RefusedError(f"{index.label} names shards that are missing: {some(missing)}. {advice}")
    for name, written in weight_map.items():  # In place, since it may name millions of tensors.
        weight_map[name] = paths[written]
    return WeightSet(stem, sorted(set(paths.values())), key_of(subfolder, index_name), weight_map)


def _advice_on_missing_shards(folder: Folder, missing: str, listed: Collection[str]) -> str:
    """Advice for an index that names missing shards, as when a resharded model kept its old index."""
    unsharded = _SHARD_NUMBER.sub("", missing)
    present = sorted(path for path in folder.names if _SHARD_NUMBER.sub("", path) == unsharded)
    if present and set(present).isdisjoint(listed):
        return f"The folder holds {some(present)} instead, so the index is stale. Delete it to open those."
    return "Download or copy them."


def _refuse_missing_shards(group: Sequence[str], extension: str, where: str) -> None:
    shards = [match for name in group if (match := _SHARD.fullmatch(basename(name).removesuffix(extension)))]
    if not shards:
        return
    counts = {int(match["count"]) for match in shards}
    if len(counts) > 1 or len(shards) < len(group):
        raise RefusedError(f"{where} mixes files of different saves ({some(group, 6)}). Remove the stale ones.")
    numbers = {int(match["number"]) for match in shards}
    first = min(1, *numbers)  # Some writers count from 0.
    last = max(first + counts.pop() - 1, *numbers)
    for number in range(first, last + 1):
        if number not in numbers:
            raise RefusedError(f"{where}: shard {number} of {shards[0]['stem']} is missing. Download or copy it.")

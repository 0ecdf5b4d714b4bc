"""The files that lie with an adapter, and what becomes of each."""

import re
from collections import Counter
from collections.abc import Collection

from lazyckpt.containers import read_model
from lazyckpt.containers.folder_model import MANIFEST, is_in_copy_folder
from lazyckpt.containers.members import MemberFolder
from lazyckpt.containers.weight_sets import (
    ADAPTER_STEM,
    MLX_ADAPTER,
    TORCH_EXTENSIONS,
    is_shard,
    is_trainer_state,
    stem_of,
)
from lazyckpt.errors import RefusedError
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import Config, Model
from lazyckpt.model.text import USUAL_FILES, is_text_file
from lazyckpt.steps.lora.adapter import Adapter, read_replacements
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.source import ByteSource

_WEIGHTS = (".safetensors", *TORCH_EXTENSIONS)
_UNREAD_WEIGHTS = (".npy", ".npz", ".pkl", ".pickle", ".h5", ".msgpack")
_WHOLE_MODEL = re.compile(r"pytorch_model_fsdp\b.*")
_MOST_FILES_TRIED = 16


class AdapterFolder:
    """The other files in a LoRA adapter's folder, such as a tokenizer, and whether merging uses or skips each.

    If the user named the adapter's file, and not its folder, only files of well-known names are looked at.
    """

    def __init__(self, source: Model) -> None:
        self._source = source
        self.sources: list[ByteSource] = []
        """The files that were read or taken, besides the adapter's own."""
        self.hazards: list[Hazard] = []
        self.fates: dict[str, str] = {}
        """What becomes of each file, by its path."""
        self._further: list[str] = []
        for path in source.listing:
            self._sort(path)

    def _sort(self, path: str) -> None:
        source = self._source
        name = path.rpartition("/")[2]
        if path not in source.files and path not in source.left_behind:
            is_weights = path not in (MANIFEST, source.root.config_name)
            self.fates[path] = "merged" if is_weights else "left out, as the base's config is kept"
        elif is_trainer_state(name):
            self.fates[path] = "left out, as only training uses it"
        elif is_in_copy_folder(path) or stem_of(name) == ADAPTER_STEM or name.endswith(MLX_ADAPTER):
            self.fates[path] = "left out, as it belongs to another adapter, or another copy of this one"
        elif name == path and (stem_of(name) or is_shard(name) or _WHOLE_MODEL.fullmatch(name)):
            self.fates[path] = "left out, as it belongs to a whole model"
        elif name.endswith(_UNREAD_WEIGHTS):
            self.leave_out_weights(path, "lazyckpt does not read that kind of file.")
        elif not name.endswith(_WEIGHTS):
            self.fates[path] = "left out, as it is the adapter's, and no part of the merged model"
        elif name != path:
            self.leave_out_weights(path, "It lies in a subfolder.")
        elif source.steps:
            self.leave_out_weights(path, "The adapter was changed after it was opened.")
        else:
            self._further.append(path)

    def further_weights(self, *, scoped: bool) -> dict[str, Adapter]:
        """Reads the extra weight files in a LoRA adapter's folder, such as trained embeddings, by path."""
        found = {}
        for path in self._further:
            try:
                found[path] = self._read_weights(path, scoped=scoped)
            except RefusedError as error:
                self.leave_out_weights(path, str(error))
        claims = Counter(address for weights in found.values() for address in weights.replacements)
        for path, weights in list(found.items()):
            if shared := [address.path for address in weights.replacements if claims[address] > 1]:
                self.leave_out_weights(path, f"Another file there holds {shared[0]} too.")
                del found[path]
        return found

    def _read_weights(self, path: str, *, scoped: bool) -> Adapter:
        if len(self._further) > _MOST_FILES_TRIED:
            raise RefusedError(f"There are more than {_MOST_FILES_TRIED} such files.")
        file = self._take(path)
        assert file is not None
        model = read_model(MemberFolder(file.label, {}, {path: file}), path)
        return read_replacements(model.root.tensors, path, scoped=scoped)

    def leave_out_weights(self, path: str, reason: str) -> None:
        self.fates[path] = "left out, though it may hold trained weights"
        cause = f"{path} lies with the adapter and may hold trained weights, but is not merged. {reason}"
        remedy = "If it is no part of the model, name the adapter's own file instead of its folder."
        self.hazards.append(Hazard(Risk.UNUSED_WEIGHTS, cause, remedy))

    def leave_out_further_weights(self, reason: str) -> None:
        for path in self._further:
            self.leave_out_weights(path, reason)

    def tokenizer_files(self, base_files: Collection[str]) -> dict[str, ByteSource]:
        """The tokenizer, chat template and generation config beside the adapter. Records their use."""
        files = {}
        for path in sorted({*USUAL_FILES, *filter(is_text_file, self._source.listing)}):
            if file := self._take(path):
                files[path] = file
                self.fates[path] = "replaces the base's" if path in base_files else "added to the model"
        return files

    def model_config(self) -> Config:
        """The model's config as some trainers save it with the adapter. Empty if there is none."""
        file = self._take("config.json")
        if file is None:
            return {}
        self.fates["config.json"] = "read for the names of the labels"
        return read_object(file)

    def _take(self, path: str) -> ByteSource | None:
        if file := self._source.neighbour(path):
            self.sources.append(file)
        return file

"""ModelOpt's layout: the head among the base's tensors, and a state file that tells how to rebuild it.

The state is what `modelopt.torch.opt.modelopt_state` returns, with one mode whose config is an
`EagleConfig`: https://github.com/NVIDIA/Model-Optimizer
"""

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace

from lazyckpt.architectures import architecture_of
from lazyckpt.architectures.configs import language_setting
from lazyckpt.architectures.drafts import EMBEDDED_PREFIX as PREFIX
from lazyckpt.architectures.drafts import EMBEDDED_STATE_FILE as STATE_FILE
from lazyckpt.architectures.drafts import HEAD_EMBEDDING, HEAD_OUTPUT, LLAMA_LIKE_EMBEDDINGS
from lazyckpt.containers.pytorch.files import read_plain_object
from lazyckpt.errors import RefusedError, some
from lazyckpt.model import ROOT, Component, Config, Dense, Model
from lazyckpt.steps.draft.base_model import BaseModel
from lazyckpt.steps.draft.eagle3 import AUX_KEY, DraftHead
from lazyckpt.storage.source import ByteSource, MemorySource

_MODE = "eagle"
_VERSION = "0.49.0"
_LARGEST_SETTING = 500  # Values; the two lists of LongRoPE fit.
# How the keys begin that an exported head has in its `eagle_config`.
_NESTED_KEYS = ("eagle_", "use_", "parallel_", "has_")
_KEYS_FROM_BASE = ("hidden_size", "vocab_size", "max_position_embeddings")
# What ModelOpt's `default_eagle_config` assumes where a state is silent, whatever the base.
_DEFAULTS = {
    "num_hidden_layers": 1,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_scaling": {"rope_type": "default", "rope_theta": 10000},
}


def embedded_names(head: DraftHead, base: BaseModel) -> dict[str, str]:
    """Maps a draft head's tensor names to the prefixed ones that ModelOpt stores them under in the base model.

    The embedding is left out, since ModelOpt uses the base model's. So is an output head that equals the base's.
    """
    left_out = [HEAD_EMBEDDING, "t2d"]
    if HEAD_OUTPUT in head.borrowed and head.draft_vocab_size == base.settings["vocab_size"]:
        left_out.append(HEAD_OUTPUT)
    return {name: PREFIX + name for name in head.tensors if name not in left_out}


def embed(model: Model, base: BaseModel, head: DraftHead) -> Model:
    """Adds a draft head in ModelOpt's layout: among the model's own tensors, with a state file that describes it."""
    if obstacle := _obstacle(model, base, head):
        raise RefusedError(f'The modelopt layout cannot be used: {obstacle}. Use layout="subfolder".')
    names = embedded_names(head, base)
    root = model.root.replacing(Dense(new, head.tensors[old]) for old, new in names.items())
    state = _state_file(head, has_output_head=HEAD_OUTPUT in names)
    model = model.with_components({ROOT: root})
    return replace(model, files={**model.files, STATE_FILE: state})


def extract(model: Model) -> Component:
    """Reads a draft head that is stored in ModelOpt's layout as a component of its own, with a flat config."""
    modes = _modes_of(model)
    if _MODE not in modes:
        raise RefusedError(f"The {PREFIX}* tensors come without the {STATE_FILE} that describes them. Restore it.")
    mode = modes[_MODE].get("config")
    described = mode.get("eagle_architecture_config", {}) if isinstance(mode, dict) else None
    if not isinstance(described, dict):
        raise RefusedError(f"{model.files[STATE_FILE].label}: expected an eagle_architecture_config in it.")
    config = dict(_DEFAULTS)
    nested = {}
    for key, value in described.items():
        if not isinstance(key, str) or not _is_setting(value):
            continue
        if key.startswith(_NESTED_KEYS):
            nested[key] = value
        else:
            config[key] = value
    embedded = [weight for name, weight in model.root.weights.items() if name.startswith(PREFIX)]
    weights = [replace(weight, name=weight.name.removeprefix(PREFIX)) for weight in embedded]
    inherited = {key: model.root.setting(key) for key in _KEYS_FROM_BASE}
    return Component.of(weights, config | inherited | {"eagle_config": nested})


def remove(model: Model) -> Model:
    """The base model without the draft head and the state file that ModelOpt added to it."""
    if modes := _other_modes(model):
        raise RefusedError(
            f"{STATE_FILE} records {modes} along with the head, and lazyckpt cannot part them. "
            'Save the head by itself, with layout="alone".'
        )
    root = model.root.with_weights(weight for name, weight in model.root.weights.items() if PREFIX not in name)
    config = root.config or {}
    classes = config.get("architectures")
    if isinstance(classes, list):
        # ModelOpt saves the model under a class of its own, named after the base's.
        originals = [str(name).removeprefix("Eagle") for name in classes]
        root = root.with_config({**config, "architectures": originals})
    files = {path: file for path, file in model.files.items() if path != STATE_FILE}
    return replace(model, files=files).with_components({ROOT: root})


def _obstacle(model: Model, base: BaseModel, head: DraftHead) -> str | None:
    """Why ModelOpt could not load or run this draft head on this base model, or None if it could."""
    if model.root.config_name != "config.json" or not base.embedding.endswith(LLAMA_LIKE_EMBEDDINGS):
        return f"it is for transformers models laid out like Llama, not {model.root.config_name} and {base.embedding}"
    if base.output_head not in (base.embedding, HEAD_OUTPUT):
        return f"ModelOpt would not rename {base.output_head} as transformers does, and so would load no output head"
    rope = language_setting(base.config, "rope_parameters")
    architecture = architecture_of(language_setting(base.config, "model_type"), {})
    if architecture.rope_varies_by_layer or (isinstance(rope, dict) and "full_attention" in rope):
        return "ModelOpt cannot run a head on a base whose RoPE differs from layer to layer"
    if head.own_config is not None:
        return "ModelOpt builds only plain Llama layers, and this head's config asks for more"
    if "d2t" in head.tensors and head.draft_vocab_size == base.settings["vocab_size"]:
        return "ModelOpt has no d2t for a full vocabulary, and this head's reorders it"
    if modes := _other_modes(model):
        return f"the base's {STATE_FILE} records {modes}, which a new one would lose"
    return None


def _other_modes(model: Model) -> str:
    """Names what ModelOpt's state file records besides a draft head, such as quantization. Empty if nothing."""
    return some(mode for mode in _modes_of(model) if mode != _MODE)


def _state_file(head: DraftHead, *, has_output_head: bool) -> ByteSource:
    """Builds the state file from which ModelOpt rebuilds a draft head, in the zip format of `torch.save`."""
    layer = {key: value for key, value in head.layer.items() if key != "model_type"}
    # ModelOpt's own default for rope_scaling has a rope_theta, which would overrule ours.
    scaling = layer["rope_scaling"] or {}
    architecture = layer | {
        "rope_scaling": {"rope_type": "default", **scaling, "rope_theta": layer["rope_theta"]},
        "draft_vocab_size": head.draft_vocab_size,
        "has_lm_head": has_output_head,
        "use_aux_hidden_state": True,
        "use_last_layernorm": True,
        AUX_KEY: head.aux_layers,
    }
    # Left at its default, an export would add YaRN scaling that the head was never trained with.
    mode = {"eagle_architecture_config": architecture, "eagle_export_rope_scaling": {}}
    # A pickle notes which objects are the same one. A copy through JSON keeps that from changing its bytes.
    entry = json.loads(json.dumps({"config": mode, "metadata": {}}))
    state = {"modelopt_state_dict": [(_MODE, entry)], "modelopt_version": _VERSION}
    members = {"data.pkl": pickle.dumps(state, 2), "byteorder": b"little", "version": b"3\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(f"modelopt_state/{name}")
            member.create_system = 3  # Unix, which is the default everywhere but on Windows.
            archive.writestr(member, data)
    return MemorySource(buffer.getvalue(), STATE_FILE)


def _is_setting(value: object) -> bool:
    """Whether a value is plain data of modest size. A pickle may also hold objects, or cycles."""
    pending = [value]
    for _ in range(_LARGEST_SETTING):
        item = pending.pop()
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            item = list(item.values())
        if isinstance(item, list | tuple):
            pending += item[:_LARGEST_SETTING]
        elif not isinstance(item, str | int | float | None):
            return False
        if not pending:
            return True
    return False


def _is_mode(entry: object) -> bool:
    """Whether an entry of ModelOpt's state file is well formed: a pair of a name, such as `eagle`, and a dict."""
    if not isinstance(entry, list | tuple) or len(entry) != 2:
        return False
    name, description = entry
    return isinstance(name, str) and isinstance(description, dict)


def _modes_of(model: Model) -> Mapping[str, Config]:
    """Reads ModelOpt's state file: each conversion that it applied, such as `eagle`, with its config. Or nothing."""
    if STATE_FILE not in model.files:
        return {}
    file = model.files[STATE_FILE]
    state = read_plain_object(file)
    entries = state.get("modelopt_state_dict") if isinstance(state, dict) else None
    if not isinstance(entries, list) or not all(map(_is_mode, entries)):
        raise RefusedError(f"{file.label}: expected a modelopt_state_dict of modes and their configs.")
    return dict(entries)

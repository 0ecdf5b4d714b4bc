"""How a model is to be used: its sampling settings, and an embedding model's pooling. Both as keys and as files."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from lazyckpt.containers.gguf.header import Keys, plain
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model.text import pooling_path
from lazyckpt.storage.jsonfile import json_source, parse_object, read_object
from lazyckpt.storage.source import ByteSource

_SAMPLING: dict[str, tuple[str, type[np.int32 | np.float32]]] = {
    "temperature": ("general.sampling.temp", np.float32),
    "top_k": ("general.sampling.top_k", np.int32),
    "top_p": ("general.sampling.top_p", np.float32),
    "min_p": ("general.sampling.min_p", np.float32),
    "repetition_penalty": ("general.sampling.penalty_repeat", np.float32),
}
_ONLY_LLAMA_CPP: dict[str, tuple[str, type[np.int32 | np.float32]]] = {
    **{name: (f"general.sampling.{name}", np.int32) for name in ("penalty_last_n", "mirostat")},
    **{
        name: (f"general.sampling.{name}", np.float32)
        for name in ("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")
    },
}
"""transformers keeps these in a generation config, and ignores them."""
_PROMPTS_FILE = "config_sentence_transformers.json"
_PROMPTS_KEY = "sentence_transformers.prompts"
_PROMPT_SETTINGS = ("prompts", "default_prompt_name")
_POOLING_FOLDER = "1_Pooling"
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
"""llama.cpp's number for each mode of sentence-transformers that it has."""
_FLAGS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}


def sampling_keys(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the sampling settings of `generation_config.json` to a GGUF's `general.sampling.*` keys."""
    stated = generation_config.items()
    numbers = {name: value for name, value in stated if type(value) in (int, float) and abs(value) < 2**31}
    if generation_config.get("do_sample") is False:  # llama.cpp samples unless the temperature is zero.
        numbers["temperature"] = 0
    return {key: kind(numbers[name]) for name, (key, kind) in (_SAMPLING | _ONLY_LLAMA_CPP).items() if name in numbers}


def sampling_settings(keys: Keys) -> dict[str, Any]:
    """The generation config's sampling settings, from a GGUF's keys. A temperature of zero means greedy search."""
    stated = {name: keys.get(key) for name, (key, _) in _SAMPLING.items()}
    settings = {name: plain(value) for name, value in stated.items() if isinstance(value, np.number) and value > 0}
    penalty = {name: value for name, value in settings.items() if name == "repetition_penalty"}
    is_greedy = settings == penalty or (stated["temperature"] is not None and "temperature" not in settings)
    if isinstance(stated["top_k"], np.number) and stated["top_k"] <= 0:  # Left out, it would be 50 in transformers.
        settings["top_k"] = 0
    others = {name: keys.get(key) for name, (key, _) in _ONLY_LLAMA_CPP.items()}
    kept = {name: plain(value) for name, value in others.items() if isinstance(value, np.number) and np.isfinite(value)}
    if stated["temperature"] is not None and is_greedy:
        kept["do_sample"] = False
    return kept | (penalty if is_greedy else {"do_sample": True, **settings})


def pooling_type(files: Mapping[str, ByteSource]) -> np.uint32 | Hazard | None:
    """llama.cpp's code for a sentence-transformers model's pooling mode, or a hazard if llama.cpp lacks it."""
    path = pooling_path(files)
    if path is None:
        return None
    config = read_object(files[path])
    chosen = [flag for flag, is_on in config.items() if flag.startswith("pooling_mode_") and is_on]
    for mode, number in _POOLING_TYPES.items():
        is_mode = config.get("pooling_mode") in (mode, [mode]) or chosen == [_FLAGS[mode]]
        if is_mode and config.get("include_prompt") is not False:
            return np.uint32(number)
    cause = f"llama.cpp pools all tokens by their mean, the first or the last, and {path} asks for none of these."
    return Hazard(Risk.MISREAD, cause, "You would have to pool the tokens' vectors yourself.")


def pooling_files(number: object, width: int) -> dict[str, ByteSource]:
    """Builds the sentence-transformers config files for a GGUF's pooling type, with a Normalize module."""
    mode = next((mode for mode, known in _POOLING_TYPES.items() if known == plain(number)), None)
    if mode is None:
        return {}
    folders = {"Transformer": "", "Pooling": _POOLING_FOLDER, "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": folder, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, folder) in enumerate(folders.items())
    ]
    config = {"word_embedding_dimension": width, **{flag: name == mode for name, flag in _FLAGS.items()}}
    documents: dict[str, Any] = {"modules.json": modules, f"{_POOLING_FOLDER}/config.json": config}
    return {path: json_source(document, path) for path, document in documents.items()}


def prompt_keys(files: Mapping[str, ByteSource], notes: list[str], hazards: list[Hazard]) -> dict[str, str]:
    """Keeps the prefixes that an embedding model expects, such as `query: `, in a key. llama.cpp does not add them."""
    config = read_object(files[_PROMPTS_FILE]) if _PROMPTS_FILE in files else {}
    prompts = config.get("prompts")
    if not isinstance(prompts, dict) or not any(prompts.values()):
        return {}
    default = config.get("default_prompt_name")
    notes.append(f"With llama.cpp, put the model's prompt before each text yourself: {prompts!r:.300}")
    if isinstance(default, str) and prompts.get(default):
        cause = f"sentence-transformers puts {prompts[default]!r:.80} before every text, and llama.cpp does not."
        hazards.append(Hazard(Risk.MISREAD, cause, "You would have to add it yourself."))
    return {_PROMPTS_KEY: json.dumps({name: config.get(name) for name in _PROMPT_SETTINGS})}


def prompt_files(keys: Keys) -> dict[str, ByteSource]:
    """Builds sentence-transformers' file of prompts from a GGUF that lazyckpt wrote with them."""
    text = keys.get(_PROMPTS_KEY)
    if not isinstance(text, str):
        return {}
    stated = parse_object(text.encode(errors="replace"), _PROMPTS_KEY)
    return {_PROMPTS_FILE: json_source({name: stated.get(name) for name in _PROMPT_SETTINGS}, _PROMPTS_FILE)}

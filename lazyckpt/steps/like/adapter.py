"""Splits a run that trained a PEFT adapter into that adapter and the model beneath it."""

import re
from collections.abc import Mapping
from dataclasses import replace

from lazyckpt.architectures.names import without_wrappers
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.node import Node
from lazyckpt.model import ROOT, Model
from lazyckpt.storage.jsonfile import json_source, read_object
from lazyckpt.storage.source import ByteSource

_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(
    r"(?P<factor>.*\.lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<leaf>\.weight|\.bias)?"
)
# PEFT keeps a layer that it adapts under `base_layer`, and the copy of one that it trains whole beside the original.
_HOLDER = re.compile(r"\.(?:base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_CONFIG = "adapter_config.json"
_CONFIG_PLACES = (_CONFIG, f"lora_adapter/{_CONFIG}")
_VERL_SETTINGS = "lora_train_meta.json"


def factors_in(tensors: Mapping[str, Node]) -> dict[str, str]:
    """Maps each LoRA factor in a training checkpoint to its name in a PEFT adapter's file."""
    found = {
        name: match for name in tensors if "lora_" in name and (match := _FACTOR.fullmatch(without_wrappers(name)))
    }
    if len(adapters := {match["adapter"] or "" for match in found.values()}) > 1:
        raise RefusedError(
            f"like: the run holds several adapters ({some(sorted(adapters))}). Open it without like, drop all but one, "
            "and save that first."
        )
    names = {name: match["factor"] + (match["leaf"] or "") for name, match in found.items()}
    return {stored: _PEFT_PREFIX + name.rpartition(_PEFT_PREFIX)[2] for stored, name in names.items()}


def refuse_learned_prompts(tensors: Mapping[str, Node]) -> None:
    """Refuses a checkpoint from PEFT's prompt or prefix tuning, as a learned prompt cannot be merged into weights."""
    if learned := some(name for name in tensors if ".prompt_encoder." in f".{name}"):
        raise RefusedError(
            f"like: the run learned a prompt ({learned}), which no weight of the base can hold. "
            "Save it with PEFT's save_pretrained, and load that on the base."
        )


def plain_names(names: list[str]) -> dict[str, str]:
    """Maps tensor names to the same without PEFT's `.base_layer` and such. Omits a `modules_to_save` original."""
    trained = {_HOLDER.sub("", name) for name in names if ".modules_to_save." in name}
    plain = {name: _HOLDER.sub("", name) for name in names}
    return {name: bare for name, bare in plain.items() if ".original_module." not in name or bare not in trained}


def adapter_of(run: Model, factors: Mapping[str, str]) -> Model:
    """The LoRA factors in a training checkpoint, as an adapter that had been saved by itself."""
    config = _adapter_config(run)
    tensors = {name: run.root.tensors[stored] for stored, name in factors.items()}
    return replace(
        run,
        components={ROOT: as_stored(tensors, None)},
        files={},
        left_behind={},
        listing=(),
        neighbour={_CONFIG: config}.get,
    )


def _adapter_config(run: Model) -> ByteSource:
    """Finds the LoRA config beside a training checkpoint. Refuses without it, as the scale is then unknown."""
    if config := next(filter(None, map(run.neighbour, _CONFIG_PLACES)), None):
        return config
    if file := run.neighbour(_VERL_SETTINGS):
        settings = read_object(file)
        return json_source({"peft_type": "LORA", **{key: settings.get(key) for key in ("r", "lora_alpha")}}, file.label)
    raise RefusedError(
        f"like: the run trained a LoRA adapter, whose scale is unknown, since no {_CONFIG} lies with it. "
        'Put one there, such as {"peft_type": "LORA", "r": 16, "lora_alpha": 32} with the values of the run.'
    )

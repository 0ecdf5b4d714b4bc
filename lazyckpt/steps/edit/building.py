"""`from_tensors` and `with_tensors`: a model from the caller's own values."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyckpt.containers.checks import MAX_TENSORS, checked_name, refuse_broken_text
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.dtypes import DENSE_FLOATS
from lazyckpt.graph.evaluate import upstream
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.model import ROOT, Component, Dense, Model, Step, key_of
from lazyckpt.steps.token_rows import with_tokens_followed
from lazyckpt.storage.jsonfile import read_object
from lazyckpt.storage.local.reading import LocalFile
from lazyckpt.storage.source import MemorySource


def from_tensors(tensors: Mapping[str, Node], config: Any) -> Model:
    _check_names(tensors, "from_tensors")
    if config is not None:
        config = as_json_object(config.to_dict() if hasattr(config, "to_dict") else config, "from_tensors: the config")
    component = as_stored(tensors, config)
    notes = []
    # A module's state has a tied weight under both names. As in `save_pretrained`, only the embedding's is kept.
    if config and len(set(tensors.values())) < len(tensors):
        for head, table in component.ties.embeddings.items():
            if head in tensors and tensors[head] is tensors.get(table):
                tensors = {name: node for name, node in tensors.items() if name != head}
                notes.append(f"{head} is the same tensor as {table}, and the config ties them, so it is stored once.")
        component = as_stored(tensors, config)
    model = Model(
        {ROOT: component},
        source_keys=tuple(tensors),
        source_bytes=sum(node.nbytes for node in tensors.values()),
        steps=(Step("from_tensors", notes=tuple(notes), repeatable=False),),
    )
    return _reading(model, tensors.values())


def with_tensors(model: Model, tensors: Mapping[str, Node]) -> Model:
    _check_names(tensors, "with_tensors")
    by_folder: dict[str, dict[str, Node]] = {}
    for key, node in tensors.items():
        folder, name = located(model, key)
        by_folder.setdefault(folder, {})[name] = node

    components = {}
    actions: dict[str, str] = {}
    added: dict[str, str] = {}
    notes = []
    for folder, given in by_folder.items():
        before = model.components[folder]
        after, remarks = with_tokens_followed(before, _with_tensors(before, given), given)
        components[folder] = after
        notes += remarks
        gone = before.tensors.keys() - after.tensors.keys()
        actions |= {key_of(folder, name): "dropped, as its weight is now dense" for name in gone}
        actions |= {key_of(folder, name): "replaced" for name in given if name in before.tensors}
        added |= {key_of(folder, name): "added" for name in given if name not in before.tensors}
    step = Step("with_tensors", {"tensors": len(tensors)}, actions, other_inputs=added, repeatable=False)
    return _reading(model.after(replace(step, notes=tuple(notes)), components), tensors.values())


def _with_tensors(component: Component, given: Mapping[str, Node]) -> Component:
    """Adds the user's tensors to a model's weights, or replaces those of the same names.

    A float tensor replaces a whole quantized weight. One shaped like its codes or scales replaces only those.
    """
    owners = {part: weight for weight in component.quantized.values() for part in weight.tensors()}
    dense = []
    parts = {}
    for name, node in given.items():
        old = component.tensors.get(name)
        if name in component.quantized and node.dtype in DENSE_FLOATS:
            dense.append(Dense(name, node))
        elif name in owners and old is not None and (old.shape, old.dtype) == (node.shape, node.dtype):
            parts[name] = node
        elif name in owners or name in component.quantized:
            weight = owners.get(name) or component.quantized[name]
            raise RefusedError(
                f"with_tensors: {name} belongs to the quantized {weight.name}, and {node.dtype}{list(node.shape)} does "
                "not fit there. Give a part its old shape and dtype, or give the whole weight as floats."
            )
        else:
            dense.append(Dense(name, node))
    result = component.replacing(dense)
    if both := some(name for name in parts if name not in result.tensors):
        raise RefusedError(f"with_tensors: {both} is part of a weight that is also given whole. Give one of them.")
    if not parts and result.quantized:
        return result
    return recognised_again(result, {**result.tensors, **parts})


def recognised_again(component: Component, tensors: Mapping[str, Node]) -> Component:
    """Detects anew which of a model's tensors form quantized weights, as saving and reopening it would."""
    files = component.weight_files if tensors is component.tensors else {}
    holdings = as_stored(tensors, component.config, component.config_name).holdings
    return replace(component, holdings=holdings, weight_files=files)


def located(model: Model, key: str) -> tuple[str, str]:
    """Splits a tensor's full name into its subfolder and the rest: `unet/conv.weight` gives `unet`, `conv.weight`."""
    folder = max((folder for folder in model.components if key.startswith(key_of(folder, ""))), key=len)
    return folder, key.removeprefix(key_of(folder, ""))


def as_json_object(settings: object, what: str) -> dict[str, Any]:
    """A copy of a mapping as it would be read back from JSON. Refuses what JSON cannot hold."""
    if not isinstance(settings, Mapping):
        raise RefusedError(f"{what}: expected a mapping from keys to values, found {settings!r:.200}.")
    try:
        text = json.dumps(dict(settings), ensure_ascii=False, default=_python_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError(f"{what}: JSON cannot hold it ({error}).") from error
    refuse_broken_text(text, what)
    return read_object(MemorySource(text.encode(), what))


def _python_value(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it has a {type(value).__name__}")


def _check_names(tensors: Mapping[str, Node], step: str) -> None:
    if not 0 < len(tensors) <= MAX_TENSORS:
        raise RefusedError(f"{step}: expected from 1 to {MAX_TENSORS} tensors, found {len(tensors)}.")
    for name in tensors:
        if not isinstance(name, str) or not name or name.endswith("/"):
            raise RefusedError(f"{step}: expected a tensor's name, found {name!r:.200}.")
        checked_name(name, step)


def _reading(model: Model, nodes: Iterable[Node]) -> Model:
    """Adds the files that lazy tensors are read from to the model's inputs, so that no output overwrites them."""
    read = dict.fromkeys(link.source for link in upstream(nodes) if isinstance(link, Stored))
    found = dict.fromkeys(each for source in read for each in (*source.inputs, source))
    files = [source for source in found if not isinstance(source, MemorySource) and source not in model.sources]
    paths = [source.path.resolve() for source in files if isinstance(source, LocalFile)]
    return replace(model, sources=(*model.sources, *files), local_inputs=(*model.local_inputs, *paths))

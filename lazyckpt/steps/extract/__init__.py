"""`extract_lora`: turns a tuned model into a PEFT adapter for its base, and reports how much that captures."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lazyckpt.architectures.sizes import is_size
from lazyckpt.containers.weight_sets import ADAPTER_STEM
from lazyckpt.errors import RefusedError, some
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.device import Findings
from lazyckpt.graph.node import Node
from lazyckpt.graph.regions import Shape
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Conclusion, Dense, Model, Step
from lazyckpt.model.text import is_text_file
from lazyckpt.namings.loaded import LoadedNaming
from lazyckpt.steps.extract.adapter import Parameter, PeftAdapter
from lazyckpt.steps.extract.fitting import measured_squares
from lazyckpt.steps.peers import Peers
from lazyckpt.steps.survival.verdict import LEAST_SHARE
from lazyckpt.steps.token_rows import TokenRows
from lazyckpt.storage.jsonfile import json_source

LARGEST_RANK = 4096
_CONFIG = "adapter_config.json"
_OF_SCALED_BASE = (
    "GPTQ has scaled the base's channels, and the adapter fits the base with that scaling undone. "
    "So merge it with lora_merge (--lora), or serve it on the dequantized base."
)


@collector_paused()
def extract_lora(model: Model, base: Model, rank: Any) -> Model:
    if not is_size(rank) or rank > LARGEST_RANK:
        raise RefusedError(f"rank: expected a whole number from 1 to {LARGEST_RANK}, found {rank!r}.")
    rank = int(rank)
    if subfolders := some(folder for folder, part in model.components.items() if folder and part.tensors):
        raise RefusedError(
            f"extract_lora takes one model, but {subfolders}/ holds tensors too. Drop them, or open that subfolder."
        )
    peers = Peers("extract_lora", model, {"the base": base}, may_resize=True)
    root = peers.dense.root
    naming = LoadedNaming(root.modules, root.weights)
    loaded = naming.sources(root.weights)
    adapter = PeftAdapter(root, _parameters(peers, naming, loaded), rank)
    if not adapter.fitted:
        raise RefusedError("extract_lora: the model has no linear weight to fit factors to.")

    fates = dict.fromkeys(adapter.fitted, f"fitted at rank {rank}") | dict.fromkeys(adapter.whole, "carried whole")
    actions = {key: "dropped with the quantization" for key, _ in model.items()}
    for name, sources in loaded.items():
        for source in sources:
            weight = model.root.weights.get(source) or root.weights[source]
            actions |= dict.fromkeys(weight.tensors(), fates.get(name, "left out, as it equals the base's"))
    is_scaled = bool(base.root.scaling or base.source_scaling)
    step = Step(
        "extract_lora",
        {"rank": rank},
        actions,
        notes=(*_notes(root, base.root), *[_OF_SCALED_BASE] * is_scaled),
        conclude=partial(_conclude, adapter, rank),
    )
    return peers.after(step, _as_adapter(model, adapter, None if is_scaled else base.origin.get("repo")))


def _parameters(peers: Peers, naming: LoadedNaming, loaded: Mapping[str, list[str]]) -> dict[str, Parameter]:
    root = peers.dense.root
    shapes = _stack_shapes(root, loaded)

    def version(name: str, which: int) -> Node:
        return naming.forward(name, {stored: peers.tensors(ROOT, stored)[which] for stored in loaded[name]}, shapes)

    return {name: Parameter(name, sources[0], version(name, 0), version(name, 1)) for name, sources in loaded.items()}


def _stack_shapes(root: Component, loaded: Mapping[str, list[str]]) -> dict[str, Shape]:
    """The shape, `[experts, out, in]`, that transformers gives each stored stack of experts on loading."""
    shapes = {}
    for name, (source, *_) in loaded.items():
        node = root.dense[source].node
        if stack := root.expert_stack(source):
            count, rows, columns = node.shape
            shapes[name] = (count, columns, rows) if stack.layout.transposed else node.shape
    return shapes


def _as_adapter(model: Model, adapter: PeftAdapter, base_repo: str | None) -> Model:
    """Builds the checkpoint of an extracted LoRA adapter: its tensors, adapter_config.json and the tokenizer files."""
    files = {path: file for path, file in model.files.items() if is_text_file(path)}
    left_behind = {path: "it belongs to the whole model" for path in model.files if path not in files}
    files[_CONFIG] = json_source(adapter.config(base_repo), _CONFIG)
    component = Component.of(Dense(name, node) for name, node in adapter.tensors.items())
    return replace(
        model,
        components={ROOT: replace(component, stem=ADAPTER_STEM)},
        files=files,
        left_behind={**model.left_behind, **left_behind},
        container=None,
        neighbour=files.get,
        listing=list(files),
    )


def _notes(tuned: Component, base: Component) -> tuple[str, ...]:
    new = TokenRows(tuned).size
    old = TokenRows(base).size
    if new == old:
        return ()
    return (f"The base has {old} tokens, and the adapter {new}. For PEFT, call resize_token_embeddings({new}) first.",)


def _conclude(adapter: PeftAdapter, rank: int, findings: Findings) -> Conclusion:
    """Reports what share of `tuned - base`, in squared norm, an extracted adapter captures. Objects if it is low."""
    squares = {name: found for name in adapter.fitted if (found := measured_squares(findings, name))}
    if not squares:
        return {}, ()
    shares = {name: _share(*pair) for name, pair in squares.items()}
    captured = sum(pair[0] for pair in squares.values())
    total = sum(pair[1] for pair in squares.values())
    share = _share(captured, total)
    figures = {"share_captured": share, "least_share_captured": min(shares.values()), "shares_captured": shares}
    if not total:
        cause = "No linear weight differs from the base's, so all the adapter's factors are zero."
        return figures, (cause if adapter.whole else Hazard(Risk.LOST_DELTA, cause, "Is this the base itself?"),)
    if share < LEAST_SHARE:
        cause = f"Rank {rank} captures only {share:.0%} of the difference."
        return figures, (Hazard(Risk.LOST_DELTA, cause, "A higher rank captures more."),)
    return figures, ()


def _share(captured: float, total: float) -> float:
    return min(1.0, captured / total) if total else 1.0

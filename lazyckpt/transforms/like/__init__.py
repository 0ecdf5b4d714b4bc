"""`open(..., like=BASE)`: a training run's weights, under the names, config and side files of a transformers model."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from lazyckpt.architectures import megatron_layout
from lazyckpt.architectures.configs import with_stated_setting
from lazyckpt.architectures.renaming import Operation
from lazyckpt.containers.ranks.pieces import first_values
from lazyckpt.containers.weight_sets import ADAPTER_STEM, is_shard
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import sliced
from lazyckpt.hazards import Hazard, Risk
from lazyckpt.model import ROOT, Component, Model, Step
from lazyckpt.model.text import is_text_file
from lazyckpt.transforms.like.adapter import adapter_of, factors_in, plain_names
from lazyckpt.transforms.like.namings import BestFit, LoadedNaming, find_best_fit
from lazyckpt.transforms.like.trained_with import with_settings_of_run, with_text_of_run
from lazyckpt.transforms.lora import lora_merge

_TRAINING_STATE = re.compile(
    r"((app|state)\.)?(optim(izer)?s?|(lr_)?schedulers?|rng(_state)?|(grad_)?scaler|dataloader|train_state|step)"
    r"(_\d+)?([./].*)?|(.*\.)?_extra_state.*"
)
# Buffers that follow from the config. Old checkpoints store them, and today's models do not.
_DERIVED = re.compile(r"(.*\.)?(inv_freq|position_ids|rope\.freqs|freqs_cis|(attn|attention)\.(masked_)?bias)")
_COMPARED_ROWS = 16
_BASE_WINS = "the base's config and other side files are taken"


@collector_paused()
def like(model: Model, base: Model) -> Model:
    """docs/training.md says what becomes of each part of the run."""
    _refuse_unfit(model, base)
    run = model.root
    wanted = base.root.tensors
    actions = dict.fromkeys(filter(_TRAINING_STATE.fullmatch, run.tensors), "left out: it is training state")
    factors = factors_in(run.tensors)
    actions |= dict.fromkeys(factors, "taken as the adapter")
    weights = [name for name in run.tensors if name not in actions]
    plain = plain_names(weights)
    actions |= {name: "left out: the adapter's copy replaces it" for name in weights if name not in plain}
    fit = find_best_fit(plain, base.root)
    config, notes = with_settings_of_run(base.root.config or {}, model, fit.naming)

    tensors, origins = _take(run, base.root, fit)
    warnings = []
    for head, embedding in _tied_pairs(base.root):
        stored = _stored_name(head, fit)
        if embedding not in tensors and stored is not None and not factors:  # It was saved under the other name.
            tensors[embedding] = _part(head, wanted[embedding], run, fit)
            origins[embedding] = stored
        elif stored is None:
            if head in wanted and embedding in tensors:
                tensors[head] = tensors[embedding]
        elif embedding in origins and _look_equal(run.tensors[stored], run.tensors[origins[embedding]]):
            actions[stored] = f"left out: it is tied to {embedding}"
        else:
            tensors[head] = _part(head, wanted[embedding], run, fit)
            origins[head] = stored
            config = with_stated_setting(config, "tie_word_embeddings", False)
            warnings.append(f"The run's {stored} differs from its embedding, so the config no longer ties them.")
    frozen = [name for name in wanted if name not in tensors and not _DERIVED.fullmatch(name)]
    if frozen and not (isinstance(fit.naming, LoadedNaming) and (tensors or factors)):
        raise RefusedError(
            f"like: the run has nothing for {len(frozen)} of the base's {len(wanted)} tensors: {some(frozen)}. "
            f"Its own are {some(run.tensors)}. Name the model that it was trained from."
        )
    tensors |= {name: node for name, node in wanted.items() if name not in tensors}

    renamed: dict[str, str] = {}
    for name, stored in origins.items():
        renamed.setdefault(stored, name)
    for stored, name in renamed.items():
        actions[stored] = "taken" if tensors[name] is run.tensors[stored] else "split or reordered as the base has it"
    unused = [name for name in run.tensors if name not in actions]
    actions |= dict.fromkeys(unused, "left out: the base has no such tensor")
    unused = _beside_the_model(unused, fit, origins)
    if frozen:
        notes.append(f"The run lacks {some(frozen)}, which counts as frozen and is taken from the base.")
    elif unused:
        warnings.append(f"The base has no place for the run's {some(unused)}, which is left out.")

    root = replace(as_stored(tensors, base.root.config), config_file=base.root.config_file).with_config(config)
    step = Step(
        "like",
        {"base": dict(base.origin)},
        actions,
        {stored: name for stored, name in renamed.items() if stored != name},
        other_inputs=dict.fromkeys(frozen, "taken from the base"),
        notes=(*_notes(root, fit), *_padding_notes(run, tensors, renamed), *notes),
        warnings=tuple(warnings),
        hazards=tuple(_guesses(fit, origins, frozen, unused)),
    )
    result = _with_side_files(base, model, step, root)
    if not factors:
        return result
    adapter = adapter_of(model, factors)
    return lora_merge(result, adapter, scaling=None, dtype=None, strength=1.0, expert_order=None, rounding="stochastic")


def _refuse_unfit(run: Model, base: Model) -> None:
    if run.root.stem == ADAPTER_STEM:
        raise RefusedError("like: this is an adapter, and no run. Merge it into its base with lora_merge (--lora).")
    if len(run.listing) == 1 and is_shard(run.listing[0]):  # The rest would pass for frozen.
        raise RefusedError(f"like: {run.listing[0]} is one shard of several. Open its folder.")
    root = base.root
    if not root.tensors or root.config_name != "config.json" or not root.setting("model_type"):
        raise RefusedError("like: the base must be a transformers model, with weights and a config.json.")
    if root.quantization_config:
        raise RefusedError("like: the base is quantized. Name the dense model, or pass the base after dequantize().")


def _stored_name(name: str, fit: BestFit) -> str | None:
    spelling = _spelling(name, fit)
    return None if spelling is None else fit.stored_names[spelling]


def _spelling(name: str, fit: BestFit) -> str | None:
    return next((one for one in fit.naming.spellings(name) if one in fit.stored_names), None)


def _take(run: Component, base: Component, fit: BestFit) -> tuple[dict[str, Node], dict[str, str]]:
    """Those of the base's tensors that the run has, and the run's name for what each came from."""
    tensors = {}
    origins = {}
    for name, expected in base.tensors.items():
        if stored := _stored_name(name, fit):
            tensors[name] = _part(name, expected, run, fit)
            origins[name] = stored
    return tensors, origins


def _part(name: str, expected: Node, run: Component, fit: BestFit) -> Node:
    spelling = _spelling(name, fit)
    assert spelling is not None
    node = fit.naming.part(name, spelling, _Spelled(run.tensors, fit.stored_names))
    if node is None or node.shape != expected.shape:
        stored = fit.stored_names[spelling]
        raise RefusedError(
            f"like: the run's {stored} is {list(run.tensors[stored].shape)}, which does not give the base's {name}, "
            f"{list(expected.shape)}. Name a base with the run's sizes, such as one after resize_vocab."
        )
    return node


class _Spelled(Mapping[str, Node]):
    """A run's tensors, by their names without wrappers or prefix."""

    def __init__(self, tensors: Mapping[str, Node], stored_names: Mapping[str, str]) -> None:
        self._tensors = tensors
        self._stored_names = stored_names

    def __getitem__(self, name: str) -> Node:
        return self._tensors[self._stored_names[name]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __len__(self) -> int:
        return len(self._stored_names)


def _tied_pairs(base: Component) -> Iterator[tuple[str, str]]:
    """The name of each weight that the config ties to another, and the name that the base stores that one under."""
    modules = base.modules
    if not modules.is_tied:
        return
    stored = {modules.short_name(modules.loaded(name).names[0]): name for name in base.tensors}
    for head, embedding in modules.facts.ties.items():
        if f"{embedding}.weight" in stored:
            unstored = modules.full_name(f"{head}.weight")
            yield stored.get(f"{head}.weight", unstored), stored[f"{embedding}.weight"]


def _look_equal(head: Node, embedding: Node) -> bool:
    """Some trainers store a tied weight twice. A head that was trained apart differs in every row, so a few tell."""
    if head is embedding:
        return True
    if (head.shape, head.dtype) != (embedding.shape, embedding.dtype) or not head.nbytes:
        return False
    rows = head.shape[0]
    for row in range(0, rows, max(1, rows // _COMPARED_ROWS)):
        ranges = [range(row, row + 1), *map(range, head.shape[1:])]
        left = sliced(head, ranges)
        right = sliced(embedding, ranges)
        if not isinstance(left, Stored) or not isinstance(right, Stored):
            return False
        if first_values(left).tobytes() != first_values(right).tobytes():
            return False
    return True


def _beside_the_model(unused: list[str], fit: BestFit, origins: Mapping[str, str]) -> list[str]:
    """The unused weights that may go, such as a critic's. Refuses those that the model computed with."""
    spelled = {stored: name for name, stored in fit.stored_names.items()}
    modules = {spelled[stored].partition(".")[0] for stored in origins.values()}
    unused = [name for name in unused if not _DERIVED.fullmatch(name)]
    if within := [name for name in unused if name in spelled and spelled[name].partition(".")[0] in modules]:
        raise RefusedError(
            f"like: the base has no place for the run's {some(within)}, and would be another model without. "
            "Name the model that the run was trained from."
        )
    return unused


def _guesses(fit: BestFit, taken: Collection[str], frozen: list[str], unused: list[str]) -> Iterator[Hazard]:
    """What names and shapes cannot settle."""
    if frozen and unused:
        yield Hazard(
            Risk.UNUSED_WEIGHTS,
            f"like: the base has no place for the run's {some(unused)}, and the run has nothing for the base's "
            f"{some(frozen)}. These may be frozen, or they may be those under other names.",
            "Name the model that the run was trained from.",
        )
    base = fit.naming.base
    may_rearrange = isinstance(fit.naming, LoadedNaming) and base.modules.rules
    if may_rearrange and (unsure := [name for name in taken if _is_rearranged_in_place(name, base)]):
        yield Hazard(
            Risk.UNKNOWN_LAYOUT,
            f"like: transformers rearranges {some(unsure)} on loading, under the same name. The run's values are taken "
            "as they are, which is right only if it saved them as the base's files have them.",
            "Save the trained model with save_pretrained.",
        )


def _is_rearranged_in_place(name: str, base: Component) -> bool:
    loaded = base.modules.loaded(name)
    return loaded.operation is Operation.REARRANGE and loaded.names == (name,)


def _notes(root: Component, fit: BestFit) -> Iterator[str]:
    under = f", under {fit.prefix}" if fit.prefix else ""
    yield f"The run has {fit.naming.label}{under}."
    declared = root.declared_dtype
    stored = root.main_dtype()
    if declared and stored and declared is not stored:
        yield f"The weights are {stored}, and the config has them loaded as {declared}. To store that, add a cast."


def _padding_notes(run: Component, tensors: Mapping[str, Node], renamed: Mapping[str, str]) -> Iterator[str]:
    for stored, name in renamed.items():
        if megatron_layout.has_vocabulary(stored) and (cut := run.tensors[stored].shape[0] - tensors[name].shape[0]):
            yield f"The last {cut} rows of {stored} lie beyond the base's vocabulary, and are taken for padding."


def _with_side_files(base: Model, run: Model, step: Step, root: Component) -> Model:
    """The result: it has the base's side files, but for those that say how the run was prompted and when it stops."""
    # A subfolder's component, such as a draft head, was made for the base's weights.
    components = tuple(f"{folder}/" for folder in base.components if folder)
    files = {path: file for path, file in base.files.items() if not path.startswith(components)}
    bare = replace(run, components={ROOT: root}, files=files, container=None)
    adoption = with_text_of_run(bare, run)
    own_files = [*run.files, *([run.root.config_name] if run.root.config is not None else [])]
    unused = [
        path
        for path in own_files
        if not is_text_file(path) and adoption.files.get(path, True) is not run.files.get(path)
    ]
    result = adoption.model
    result = replace(result, left_behind={**result.left_behind, **dict.fromkeys(unused, _BASE_WINS)})
    dropped = [key for key, _ in run.items() if key not in run.root.tensors]
    step = replace(
        step,
        actions={**step.actions, **dict.fromkeys(dropped, "left out: it lies in a subfolder")},
        notes=(*step.notes, *adoption.notes),
        hazards=(*step.hazards, *adoption.hazards),
    )
    return result.after(step, {}, reading=base)

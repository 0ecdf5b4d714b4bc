"""`open(..., like=BASE)`: a training run's weights, under the names, config and side files of a transformers model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lazyckpt.architectures import megatron_layout
from lazyckpt.architectures.configs import sections, with_stated_setting
from lazyckpt.architectures.renaming import Operation
from lazyckpt.architectures.sizes import read_sizes
from lazyckpt.containers.pytorch.files import read_plain_object
from lazyckpt.containers.ranks.pieces import fields_of, first_values
from lazyckpt.errors import RefusedError, some
from lazyckpt.formats.reading import as_stored
from lazyckpt.graph.collector import collector_paused
from lazyckpt.graph.node import Node
from lazyckpt.graph.stored import Stored
from lazyckpt.graph.views import sliced
from lazyckpt.model import ROOT, Component, Model, Step
from lazyckpt.transforms.like.namings import BestFit, LoadedNaming, MegatronNaming, find_best_fit

_TRAINING_STATE = re.compile(
    r"((app|state)\.)?(optim(izer)?s?|(lr_)?schedulers?|rng(_state)?|(grad_)?scaler|dataloader|train_state|step)"
    r"(_\d+)?([./].*)?|(.*\.)?_extra_state.*"
)
# Buffers that follow from the config. Old checkpoints store them, and today's models do not.
_DERIVED = re.compile(r"(.*\.)?(inv_freq|position_ids|rope\.freqs|freqs_cis|(attn|attention)\.(masked_)?bias)")
_COMPARED_ROWS = 16
_MEGATRON_ARGUMENTS = ("common.pt", "weights/common.pt")


@collector_paused()
def like(model: Model, base: Model) -> Model:
    _refuse_unfit(base)
    run = model.root
    wanted = base.root.tensors
    state = set(filter(_TRAINING_STATE.fullmatch, run.tensors))
    fit = find_best_fit([name for name in run.tensors if name not in state], base.root)
    cautions = list(_compare_settings(model, base.root, fit))

    tensors, origins = _take(run, base.root, fit)
    config = base.root.config or {}
    actions = dict.fromkeys(state, "left out: it is training state")
    for head, embedding in _tied_pairs(base.root):
        stored = _stored_name(head, fit)
        if embedding not in tensors:
            continue
        if stored is None and head in wanted:
            tensors[head] = tensors[embedding]
        elif stored is not None and _look_equal(run.tensors[stored], run.tensors[origins[embedding]]):
            actions[stored] = f"left out: it is tied to {embedding}"
        elif stored is not None:
            tensors[head] = _part(head, wanted[embedding], run, fit)
            origins[head] = stored
            config = with_stated_setting(config, "tie_word_embeddings", False)
            cautions.append(f"The run's {stored} differs from its embedding, so the config no longer ties them.")
    tensors |= {name: node for name, node in wanted.items() if name not in tensors and _DERIVED.fullmatch(name)}
    if missing := [name for name in wanted if name not in tensors]:
        raise RefusedError(
            f"like: the run has nothing for {len(missing)} of the base's {len(wanted)} tensors: {some(missing)}. "
            f"Its own are {some(run.tensors)}. Name the model that it was trained from."
        )

    renamed: dict[str, str] = {}
    for name, stored in origins.items():
        renamed.setdefault(stored, name)
    for stored, name in renamed.items():
        actions[stored] = "taken" if tensors[name] is run.tensors[stored] else "split or reordered as the base has it"
    unused = [name for name in run.tensors if name not in actions]
    cautions += _account_for(unused, fit, origins)
    actions |= dict.fromkeys(unused, "left out: the base has no such tensor")

    root = replace(as_stored(tensors, base.root.config), config_file=base.root.config_file).with_config(config)
    step = Step(
        "like",
        {"base": dict(base.origin)},
        actions,
        {stored: name for stored, name in renamed.items() if stored != name},
        notes=(*_notes(root, fit), *_padding_notes(run, tensors, renamed)),
        warnings=tuple(cautions),
    )
    return _with_files_of(base, model, step, root)


def _refuse_unfit(base: Model) -> None:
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


def _account_for(unused: list[str], fit: BestFit, origins: Mapping[str, str]) -> list[str]:
    """Refuses tensors that lie within the model, since it computed with them. Others, such as a critic, may go."""
    spelled = {stored: name for name, stored in fit.stored_names.items()}
    modules = {spelled[stored].partition(".")[0] for stored in origins.values()}
    unused = [name for name in unused if not _DERIVED.fullmatch(name)]
    if within := [name for name in unused if name in spelled and spelled[name].partition(".")[0] in modules]:
        raise RefusedError(
            f"like: the base has no place for the run's {some(within)}, and would be another model without. "
            "Name the model that the run was trained from."
        )
    return [f"The base has no place for the run's {some(unused)}, which is left out."] if unused else []


def _compare_settings(model: Model, base: Component, fit: BestFit) -> Iterator[str]:
    """Refuses what would put rows in the wrong place, and warns of what shapes cannot reveal."""
    naming = fit.naming
    settings = {**sections(model.root.config)[-1]}
    if isinstance(naming, MegatronNaming):
        settings |= _megatron_arguments(model)
        if other := megatron_layout.other_arithmetic(settings):
            raise RefusedError(f"like: the run was trained with {some(other)}, which the base's model does not have.")
    own = read_sizes(settings)
    for name in ("num_attention_heads", "rope_theta", "rms_norm_eps"):
        if name not in own or own[name] == naming.sizes.get(name, own[name]):
            continue
        difference = f"{name} is {own[name]} in the run and {naming.sizes[name]} in the base"
        if name == "num_attention_heads":
            raise RefusedError(f"like: {difference}. Name the model that the run was trained from.")
        yield f"{difference}, whose config is taken. Change it with with_config (--set)."
    may_rearrange = isinstance(naming, LoadedNaming) and base.modules.rules
    if may_rearrange and (unsure := [name for name in base.tensors if _is_rearranged_in_place(name, base)]):
        yield (
            f"transformers rearranges {some(unsure)} on loading, under the same name. The run's values are taken "
            "as they are, which is right only if it saved them as the base's files have them."
        )


def _is_rearranged_in_place(name: str, base: Component) -> bool:
    loaded = base.modules.loaded(name)
    return loaded.operation is Operation.REARRANGE and loaded.names == (name,)


def _megatron_arguments(model: Model) -> dict[str, Any]:
    """Megatron-LM saves its command line beside the weights."""
    for path in _MEGATRON_ARGUMENTS:
        if file := model.neighbour(path):
            arguments = fields_of(fields_of(read_plain_object(file)).get("args"))
            return {name: value for name, value in arguments.items() if isinstance(value, str | int | float)}
    return {}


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


def _with_files_of(base: Model, model: Model, step: Step, root: Component) -> Model:
    """The run's own side files and subfolders give way to the base's."""
    dropped = [key for key, _ in model.items() if key not in model.root.tensors]
    step = replace(step, actions={**step.actions, **dict.fromkeys(dropped, "left out: it lies in a subfolder")})
    own_files = [*model.files, *([model.root.config_name] if model.root.config is not None else [])]
    left_behind = {**model.left_behind, **dict.fromkeys(own_files, "the base's config and side files are taken")}
    # A subfolder's component, such as a draft head, was made for the base's weights.
    components = tuple(f"{folder}/" for folder in base.components if folder)
    files = {path: file for path, file in base.files.items() if not path.startswith(components)}
    bare = replace(model, components={}, files=files, left_behind=left_behind, container=None)
    return bare.after(step, {ROOT: root}, reading=base)

"""Reads the facts of one model type off transformers, on the meta device.

`lazyckpt/architectures/transformers_table.py` says what each fact means.
"""

import contextlib
import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import torch
import transformers
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from lazyckpt.architectures.names import ancestors_of, is_numbered, kind_of
from lazyckpt.architectures.renaming import WHOLE_MODEL, Operation, converted, parse_rules
from tools.transformers_adapters import rotary_targets, task_classes
from tools.transformers_models import classes_of, completed_config, default_config, on_meta, tiny_config
from tools.transformers_required import required_weights
from tools.transformers_sizes import OVERRIDES, TINY_TYPES

Facts = dict[str, Any]

_COUNT_KEY = re.compile(r"(?:layers?|depth|blocks)$")
_DIRECT_READ = re.compile(r"self\.(\w+)\.weight\b(?!\.(?:device|dtype|is_cuda|requires_grad))")
_ONE_EXPERT = re.compile(r"experts\.\*\.(\w+)\.weight$")


def build(model_type: str) -> Any | None:
    """The model at its default size, or tiny if the defaults are incomplete or leave a kind of layer out."""
    makers = [default_config, tiny_config, completed_config]
    if model_type in OVERRIDES:
        makers.remove(default_config)
    for make in makers:
        with contextlib.suppress(Exception):  # Configs and models refuse in all manner of ways.
            return on_meta(classes_of(model_type)[0], make(model_type))
    return None


def stored_tensors(model: Any) -> dict[str, torch.Tensor]:
    """What `save_pretrained` would write."""
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    kept = {name: tensor for name, tensor in model.state_dict().items() if name not in tied}
    return loading.revert_weight_conversion(model, kept)


def facts_of(model_type: str, model: Any) -> Facts:
    """Reads a model type's line of the table off transformers, leaving out empty entries."""
    base = f"{model.base_model_prefix}." if model.base_model_prefix else ""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    rules = [row for transform in transforms for row in _rules_of(transform)]
    varied = _varied(model)
    facts = {
        "model_class": type(model).__name__,
        "base": base,
        "outside": _outside_base(model_type, model),
        "parts": _parts(model, base),
        "rules": rules,
        "kept": _kept(model, rules, base),
        "irregular": not _rules_suffice(model, transforms, rules, base),
        "experts": _single_experts(transforms),
        "rotary": rotary_targets(model, transforms),
        "tasks": task_classes(model_type, model),
        "modules": _module_classes(model, base),
        "float32": sorted(model._keep_in_fp32_modules or ()),
        "strict_float32": sorted(model._keep_in_fp32_modules_strict or ()),
        "read": _read_directly(model, base),
        "stacks": _stacks(model, varied, base),
        "rows": _vocabulary_rows(model, varied, base),
        "ties": _ties(varied or model, base),
        "tied": bool(model.get_expanded_tied_weights_keys(all_submodels=True)),
        "tie_flags": tie_flags(model),
        "heads": _tied_heads(model_type, varied or model),
        "required": required_weights(model, base) if model_type in TINY_TYPES else None,
        "bypasses_forward": _bypasses_forward(type(model)),
        **_initialised(varied or model, base),
    }
    return {key: value for key, value in facts.items() if value}


def _bypasses_forward(model_class: type) -> bool:
    """Whether a model has its own `generate`, or a method for text features, which may skip `forward`."""
    has_own_generate = getattr(model_class, "generate", None) not in (None, transformers.GenerationMixin.generate)
    is_encoder_decoder = getattr(model_class.config_class, "is_encoder_decoder", False) is True
    return has_own_generate or is_encoder_decoder or hasattr(model_class, "get_text_features")


def _outside_base(model_type: str, model: Any) -> list[str]:
    """The model's own children beside its base model. With none, the class is itself the base model."""
    if model.base_model is model:
        return []
    names = {name.partition(".")[0] for name in model.state_dict()}
    return sorted(names - {model.base_model_prefix}) or ["lm_head"]


def _sections(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The config and those within it, each with the prefix of its keys."""
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _sections(value, f"{path}{key}.")


def _parts(model: Any, base: str) -> dict[str, list[str]]:
    """The models within this one whose type the config may choose."""
    free = {
        id(getattr(model.config, key, None)): key
        for key, config_class in model.config.sub_configs.items()
        if config_class is transformers.AutoConfig or key == "text_config"
    }
    names = {id(module): name for name, module in model.named_modules()}
    parts: dict[str, list[str]] = {}
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and (key := free.pop(id(module.config), None)):
            prefix = f"{names[id(module.base_model)]}.".removeprefix(base)
            parts[key] = [prefix, module.config.model_type]
    return parts


def _rules_of(transform: Any) -> Iterator[list[str]]:
    scope = WHOLE_MODEL
    if transform.scope_prefix is not None:
        scope = transform.scope_prefix and f"{transform.scope_prefix}."
    pairs = [(source, transform.target_patterns) for source in transform.source_patterns]
    if isinstance(transform, loading.GroupWeightRename):
        pairs = [(source, [target]) for (source, _), target in zip(pairs, transform.target_patterns, strict=True)]
    operation = _operation_of(transform)
    for source, targets in pairs:
        pattern = source.replace("*.", r".*\.")
        if source[-1].isalnum():
            pattern += r"\b"
        yield [operation.value, scope, pattern, *targets]
        if operation is Operation.RENAME:
            operation = Operation.OR_RENAME


def _operation_of(transform: Any) -> Operation:
    if isinstance(transform, loading.WeightRenaming):
        return Operation.RENAME
    first, *others = transform.operations
    if isinstance(first, loading.MergeModulelist):
        return Operation.STACK
    if not others and getattr(first, "dim", None) == 0:
        if isinstance(first, loading.Chunk | loading.Split):
            return Operation.SPLIT
        if isinstance(first, loading.Concatenate):
            return Operation.JOIN
    return Operation.REARRANGE


def _kept(model: Any, rows: list[list[str]], base: str) -> list[str]:
    """The model's own names that the rules would turn into none of its names."""
    rules = parse_rules(rows)
    names = set(model.state_dict()) if rules else set()
    known = {name.removeprefix(base) for name in names}
    lost = {kind_of(name) for name in names if converted(name, rules, base).names[0].removeprefix(base) not in known}
    if not lost:
        return []
    return sorted(lost.intersection(map(kind_of, stored_tensors(model))))


def _rules_suffice(model: Any, transforms: list[Any], rows: list[list[str]], base: str) -> bool:
    """Whether the table's rules give each stored tensor the name that transformers gives it."""
    if not rows:
        return True
    followed = (loading.WeightTransform.rename_source_key, loading.GroupWeightRename.rename_source_key)
    if any(type(transform).rename_source_key not in followed for transform in transforms):
        return False
    rules = parse_rules(rows)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    try:
        names = sorted(stored_tensors(model), key=loading.dot_natural_key)
    except Exception:  # Some conversions have no reverse, or need values.
        return False
    for name in names:
        if re.search(r"experts\.[1-9]", name):
            continue
        theirs, _ = loading.rename_source_key(name, renamings, converters)
        if converted(name, rules, base).names[0] != theirs:
            return False
    return True


def _single_experts(transforms: list[Any]) -> list[str]:
    """The stored names of an expert's gate, up and down matrices, if they make the two usual stacks."""
    leaves = {}
    for transform in transforms:
        steps = [type(step) for step in getattr(transform, "operations", ())]
        sources = [_ONE_EXPERT.search(source.replace("\\", "")) for source in transform.source_patterns]
        if all(sources) and steps in ([loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate]):
            leaves[transform.target_patterns[0].rpartition("experts.")[2]] = [found[1] for found in sources if found]
    names = [*leaves.get("gate_up_proj", ()), *leaves.get("down_proj", ())]
    return names if len(names) == 3 else []


def _module_classes(model: Any, base: str) -> dict[str, list[str]]:
    """The kinds of module that hold a matrix and are no plain Linear, by what they are instead."""
    classes = defaultdict(set)
    for name, module in model.named_modules(remove_duplicate=False):
        if found := _class_of(name, module):
            classes[kind_of(name.removeprefix(base))].add(found)
    kinds = defaultdict(list)
    for kind, found in sorted(classes.items()):
        if "linear" not in found:
            kinds[min(found)].append(kind)
    return dict(sorted(kinds.items()))


def _class_of(name: str, module: nn.Module) -> str | None:
    if type(module) is nn.Linear:
        return "linear"
    if isinstance(module, nn.Linear) and "GroupedLinear" in type(module).__name__:
        return "grouped"
    for label, module_class in (("subclass", nn.Linear), ("conv1d", Conv1D), ("embedding", nn.Embedding)):
        if isinstance(module, module_class):
            return label
    own = dict(module.named_parameters(recurse=False))
    if "weight" in own and own["weight"].ndim == 2:
        return "custom"
    if name.endswith("experts") and any(parameter.ndim == 3 for parameter in own.values()):
        return "fused"
    return None


@cache
def _children_read_by(module_class: type) -> frozenset[str]:
    """The children whose `weight` the class's methods use as it runs."""
    sources = []
    for name, method in vars(module_class).items():
        if inspect.isfunction(method) and not re.search("init|embeddings|tie|resize|reset", name):
            with contextlib.suppress(OSError):
                sources.append(inspect.getsource(method))
    return frozenset(_DIRECT_READ.findall("".join(sources)))


def _read_directly(model: Any, base: str) -> list[str]:
    kinds = set()
    for name, module in model.named_modules():
        linear = [child for child, value in module.named_children() if isinstance(value, nn.Linear)]
        for child in _children_read_by(type(module)).intersection(linear) if linear else ():
            kinds.add(kind_of(f"{name}.{child}".removeprefix(".").removeprefix(base)))
    return sorted(kinds)


def _numbers(model: Any, is_wanted: Any) -> dict[str, int]:
    """The config's positive whole numbers whose keys are wanted, by dotted key."""
    return {
        path + key: value
        for path, section in _sections(model.config)
        for key, value in vars(section).items()
        if type(value) is int and value > 0 and is_wanted(key)
    }


def _is_vocabulary(key: str) -> bool:
    return "vocab_size" in key


def _varied(model: Any) -> Any | None:
    """The model again, tied, and with a value of its own for each key that may count layers or tokens.

    What follows a key in both models is taken to depend on it.
    """
    lengths = set(_stack_lengths(model).values())
    counts = {key: count for key, count in _numbers(model, _COUNT_KEY.search).items() if count in lengths}
    sizes = _numbers(model, _is_vocabulary)
    larger = {key: size + 64 * step for step, (key, size) in enumerate(sizes.items(), start=1)}
    few = {key: step + (step == count) for step, (key, count) in enumerate(counts.items(), start=2)}
    fewer = {key: max(count - step, 1) for step, (key, count) in enumerate(counts.items(), start=1)}
    for changes in (few | larger, fewer | larger, few, fewer, larger, {}):
        config = copy.deepcopy(model.config)
        with contextlib.suppress(Exception):
            for path, section in _sections(config):
                if hasattr(section, "tie_word_embeddings"):
                    section.tie_word_embeddings = True
                for key in vars(section):
                    vars(section)[key] = changes.get(path + key, vars(section)[key])
            return on_meta(type(model), config)
    return None


def _stack_lengths(model: Any) -> dict[str, int]:
    """The lengths of the outermost lists of layers in which every layer has a tensor of its own."""
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    numbers = defaultdict(set)
    for name in model.state_dict():
        if name not in tied and (found := re.match(r"(.+?)\.(\d+)\.", name)):
            numbers[found[1]].add(int(found[2]))
    return {stack: len(found) for stack, found in numbers.items() if max(found) + 1 == len(found)}


def _stacks(model: Any, varied: Any | None, base: str) -> dict[str, str]:
    if varied is None:
        return {}
    before = _numbers(model, _COUNT_KEY.search)
    after = _numbers(varied, _COUNT_KEY.search)
    varied_lengths = _stack_lengths(varied)
    stacks = {}
    for stack, length in _stack_lengths(model).items():
        for key, count in before.items():
            if count == length and after.get(key) == varied_lengths.get(stack) != count:
                stacks[stack.removeprefix(base)] = key
    return stacks


def _vocabulary_rows(model: Any, varied: Any | None, base: str) -> dict[str, list[Any]]:
    if varied is None:
        return {}
    before = _numbers(model, _is_vocabulary)
    after = _numbers(varied, _is_vocabulary)
    varied_tensors = varied.state_dict()
    rows = {}
    for name, tensor in model.state_dict().items():
        if tensor.ndim != 2 or not name.endswith(".weight") or is_numbered(name) or name not in varied_tensors:
            continue
        growth = len(varied_tensors[name]) - len(tensor)
        for key, size in before.items():
            spare = len(tensor) - size
            if growth and growth == after[key] - size and 0 <= spare < 64:
                rows[name.removeprefix(base).removesuffix(".weight")] = [key, spare]
    return rows


def _ties(model: Any, base: str) -> dict[str, str]:
    def shortened(name: str) -> str:
        return name.removeprefix(base).removesuffix(".weight")

    pairs = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    matrices = [(copy, source) for copy, source in sorted(pairs) if copy.endswith(".weight") and not is_numbered(copy)]
    return {shortened(copy): shortened(source) for copy, source in matrices}


def tie_flags(model: Any) -> dict[str, bool]:
    """The sections of a multimodal config whose `tie_word_embeddings` ties the head, each with its default there."""
    key, config_class = "tie_word_embeddings", type(model.config)
    parts = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    owner = next((part for part in parts if part._tied_weights_keys), None)
    if owner is None or "text_config" not in config_class.sub_configs:
        return {}
    unstated = {name: value for name, value in model.config.to_dict().items() if name != key}
    text = {name: value for name, value in unstated["text_config"].items() if name != key}

    def is_tied(*, outer: bool | None, inner: bool | None) -> bool:
        top, within = ({} if flag is None else {key: flag} for flag in (outer, inner))
        config = config_class.from_dict(copy.deepcopy(unstated | top | {"text_config": text | within}))
        return bool(getattr(config if type(owner.config) is config_class else config.text_config, key, False))

    flags = {}
    if is_tied(outer=True, inner=False):
        flags[""] = is_tied(outer=None, inner=False)
    if is_tied(outer=False, inner=True):
        flags["text_config"] = is_tied(outer=False, inner=None)
    return flags


def _tied_heads(model_type: str, model: Any) -> list[str]:
    """The stored names of the linear layers that a class of the model type ties to an embedding, but for `lm_head`."""
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [name for name in tied if isinstance(modules.get(name.removesuffix(".weight")), nn.Linear)]
    for model_class in classes_of(model_type)[1:]:
        declared = getattr(model_class, "_tied_weights_keys", None)
        for name in declared if isinstance(declared, Mapping) else ():
            is_embedding = "embed" in name and not name.startswith("embed_out")
            if re.fullmatch(r"[\w.]+", name) and not is_embedding:
                names.append(name)
    heads = {name: torch.empty(0) for name in names if name.endswith(".weight") and not is_numbered(name)}
    with contextlib.suppress(Exception):
        heads = loading.revert_weight_conversion(model, heads)
    return sorted({name.removesuffix(".weight") for name in heads if not f".{name}".endswith(".lm_head.weight")})


def _initialised(model: Any, base: str) -> Facts:
    """The linear layers whose `weight` the model's initialiser asks for. It runs on loading too.

    A packed layer has no `weight`, so this takes them all away, and gives back each that is missed.
    """
    kinds = {module: kind_of(name.removeprefix(base)) for name, module in model.named_modules()}
    taken = {module: module._parameters.pop("weight", None) for module in kinds if isinstance(module, nn.Linear)}
    for module in kinds:
        module._is_hf_initialized = False
    missed = set()
    while (module := _first_missed(model)) in taken and "weight" not in module._parameters:
        missed.add(kinds[module])
        for other, weight in taken.items():
            if kinds[other] == kinds[module]:
                other._parameters["weight"] = weight
    repeated = {kinds[module] for module in taken if "*" in kinds[module]}
    if missed and repeated <= missed:
        return {"unpackable": True}
    spared = {kinds[module] for module in taken} - missed
    return {"initialised": sorted({_widest_without(kind, spared) for kind in missed})}


def _widest_without(kind: str, others: set[str]) -> str:
    """The outermost module around this one that holds none of the others."""
    for ancestor in ancestors_of(kind):
        if not any(other.startswith(f"{ancestor}.") for other in others):
            return ancestor
    return kind


def _first_missed(model: Any) -> object:
    try:
        with torch.device("meta"):
            model.initialize_weights()
    except AttributeError as error:
        return error.obj if isinstance(error.obj, nn.Module) else None
    except Exception:  # An initialiser that needs values.
        return None
    return None

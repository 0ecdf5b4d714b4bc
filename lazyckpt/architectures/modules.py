"""The modules that transformers builds for one config, and which of them each stored tensor fills."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from enum import StrEnum
from functools import cached_property
from typing import Any

from lazyckpt.architectures.configs import Config, sections, setting
from lazyckpt.architectures.names import SUBTREES, ancestors_of, ending_of, is_numbered, kind_of, module_of
from lazyckpt.architectures.renaming import WHOLE_MODEL, Loaded, Operation, Rule, converted, parse_rules
from lazyckpt.architectures.transformers_table import EVERY_LAYER, Facts, facts_of

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")
_SPELLS_NUMBER = re.compile(r"(?:\.|\^|^)\d")
_KEY_START = re.compile(r"(?<!\S)(?=[a-z])")
_BASE_CLASS = re.compile(r"(?!.*(?:For[A-Z]|Head)).*Model")


class ModuleClass(StrEnum):
    """The kinds of torch module that hold a weight matrix."""

    LINEAR = "linear"
    SUBCLASS = "subclass"
    """A subclass of Linear. compressed-tensors takes it for one, and other quantizers do not."""
    GROUPED = "grouped"
    """A subclass of Linear for which block-wise FP8 has a counterpart."""
    CONV1D = "conv1d"
    EMBEDDING = "embedding"
    CUSTOM = "custom"
    """Any other module whose `weight` is a matrix, such as most routers."""
    FUSED = "fused"
    """All of a layer's experts, in stacks."""

    @property
    def is_linear(self) -> bool:
        return self in (ModuleClass.LINEAR, ModuleClass.SUBCLASS, ModuleClass.GROUPED)


class Modules:
    """Predicts, without importing transformers, which modules it builds for a config and which tensors fill them.

    For an unknown model type, it assumes that no tensor is renamed and that every module is a plain Linear.
    """

    def __init__(self, config: Config | None) -> None:
        self._config = config or {}
        self.model_type = str(setting(config, "model_type") or "")
        self.unknown_types: list[str] = []
        """The model's type, and those of its parts, that the table lacks."""
        self.facts = self._look_up(self.model_type)
        for key, (prefix, usual_type) in self.facts.parts.items():
            section = self._config.get(key)
            stated = section.get("model_type") if isinstance(section, dict) else None
            if stated and stated != usual_type:
                self.facts = _with_part(self.facts, key, prefix, self._look_up(str(stated)))
        self.rules: list[Rule] = parse_rules(self.facts.rules)

    def _look_up(self, model_type: str) -> Facts:
        facts = facts_of(model_type) if model_type else None
        if facts is None:
            self.unknown_types.append(model_type)
        return facts or Facts()

    @property
    def is_known(self) -> bool:
        """Whether our table of transformers' models has an entry for this model type."""
        return bool(self.facts.model_class)

    @property
    def has_remote_code(self) -> bool:
        classes = self._config.get("auto_map")
        return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)

    @cached_property
    def model_class(self) -> str:
        """The transformers class name from the config's `architectures`, or else the model type's default."""
        names = self._config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else self.facts.model_class

    @property
    def is_tied(self) -> bool:
        """Whether the output head shares the embedding's weight, as transformers reads the config."""
        if self.facts.tie_flags and isinstance(self._config.get("text_config"), Mapping):
            return any(map(self._tie_flag, self.facts.tie_flags))
        parts = [*sections(self._config), self._config.get("decoder")]
        flags = [part.get("tie_word_embeddings") for part in parts if isinstance(part, Mapping)]
        stated = [flag for flag in flags if flag is not None]
        return any(stated) if stated else self.facts.tied

    def _tie_flag(self, section: str) -> bool:
        """`tie_word_embeddings` in one section of a multimodal config, or its default there."""
        flag = (self._config[section] if section else self._config).get("tie_word_embeddings")
        if flag is not None:
            return bool(flag)
        _, usual_type = self.facts.parts.get(section, ("", self.language_type))
        other = facts_of(self.language_type) if self.language_type != usual_type else None
        return other.tied if other else self.facts.tie_flags[section]

    def stated(self, dotted_key: str) -> Any:
        """Looks up a dotted key such as `text_config.vocab_size` in the model's config. None if it is absent."""
        value: Any = self._config
        for key in dotted_key.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def config_key(self, dotted_key: str) -> str:
        """Drops the `text_config.` prefix from a dotted key if this config has no such section."""
        return dotted_key if "text_config" in self._config else dotted_key.removeprefix("text_config.")

    @property
    def language_type(self) -> str:
        """The `model_type` of the language model: that of `text_config` in a multimodal model, else the model's own."""
        _, usual = self.facts.parts.get("text_config", ("", self.model_type))
        stated = sections(self._config)[-1].get("model_type")
        return str(stated) if stated and stated != self.model_type else usual

    def loaded(self, stored: str) -> Loaded:
        """The parameters of transformers' model that a checkpoint tensor is loaded into, and by what operation."""
        is_kept = bool(self.facts.kept) and kind_of(stored) in self.facts.kept
        found = converted(stored, () if is_kept else self.rules, self.facts.base)
        return found._replace(names=tuple(map(self.full_name, found.names)))

    def loaded_modules(self, stored: str) -> list[str]:
        return [module_of(name) for name in self.loaded(stored).names]

    def short_name(self, name: str) -> str:
        """Removes the base model's prefix, such as `model.`, from a parameter's or module's name."""
        return name.removeprefix(self.facts.base)

    def full_name(self, name: str) -> str:
        """Adds or removes the base model's prefix, such as `model.`, so that a name fits the config's class."""
        facts = self.facts
        if self.model_class != facts.model_class and _BASE_CLASS.fullmatch(self.model_class):
            return self.short_name(name)
        if not facts.outside or name.startswith(facts.base) or name.partition(".")[0] in facts.outside:
            return name
        # Other classes have heads that the facts do not list.
        is_in_base = self.model_class == facts.model_class or is_numbered(name) or module_of(name) in self._classes
        return facts.base + name if is_in_base else name

    def by_kind(self, stored: Collection[str]) -> list[list[str]]:
        """Groups tensor names that differ only in layer or expert number, and that transformers loads alike."""
        text = "\n".join(stored)
        kinds = (_EXPERT_NUMBER.sub("*", text) if self._numbers_matter else kind_of(text)).split("\n")
        if len(kinds) != len(stored):  # There are no names, or one has a line break.
            return [[name] for name in stored]
        groups = defaultdict(list)
        for kind, name in zip(kinds, stored, strict=True):
            groups[kind].append(name)
        return list(groups.values())

    def sample_of(self, stored: str) -> str:
        """A stored name with its layer and expert numbers set to 0, to stand for all that load alike."""
        return (_EXPERT_NUMBER.sub("*", stored) if self._numbers_matter else kind_of(stored)).replace("*", "0")

    @cached_property
    def _numbers_matter(self) -> bool:
        """Whether one of transformers' renaming rules names a specific index, so numbered modules load differently."""
        return any(_SPELLS_NUMBER.search(rule.pattern) for rule in self.rules)

    @cached_property
    def has_plain_layers(self) -> bool:
        """Whether the repeated layers' linear modules are plain Linears that load unconverted, as in most models."""
        facts = self.facts
        is_converted = any(not rule.only_renames and rule.operation is not Operation.STACK for rule in self.rules)
        has_subclass = ModuleClass.SUBCLASS in facts.modules or ModuleClass.GROUPED in facts.modules
        return not (is_converted or has_subclass or facts.float32 or facts.initialised or facts.unreadable)

    def stays_float32(self, stored: str) -> bool:
        """Whether transformers loads a stored tensor in float32 even into a bfloat16 or float16 model."""
        pattern = self._float32_pattern
        return pattern is not None and any(map(pattern.search, self.loaded(stored).names))

    @cached_property
    def _float32_pattern(self) -> re.Pattern[str] | None:
        globs = self.facts.strict_float32
        return re.compile("|".join(globs).replace("*", ".*")) if globs else None

    def kind(self, module: str) -> str:
        """Turns a module name such as `model.layers.3.mlp` into its general form, `layers.*.mlp`."""
        return kind_of(self.short_name(module))

    def class_of(self, module: str) -> ModuleClass:
        """The kind of torch module, such as Linear or Embedding, that transformers builds under this name."""
        return self._classes.get(self.kind(module), ModuleClass.LINEAR)

    def class_of_stored(self, stored: str) -> ModuleClass:
        found = self.loaded(stored)
        if found.operation is Operation.STACK:
            return ModuleClass.LINEAR
        return self.class_of(module_of(found.names[0]))

    def is_among(self, module: str, kinds: Collection[str]) -> bool:
        """Whether a module, or one of its parents, matches one of these general names, such as `layers.*.mlp`."""
        return bool(kinds) and any(ancestor in kinds for ancestor in ancestors_of(self.kind(module)))

    def is_within_fused_experts(self, module: str) -> bool:
        return self.is_among(module, self.facts.modules.get(ModuleClass.FUSED, ()))

    def other_linear_names(self, dense: Collection[str], quantized: Iterable[str]) -> list[str]:
        """The names that transformers gives dense linear layers on loading, where those differ from the stored ones.

        A quantization config must list these as unquantized too. Left out are names that the list covers anyway: by
        their suffix, or by the pattern for a wholly dense vision tower or shared block.
        """
        renamed = [names for names in self.by_kind(dense) if self._is_renamed_linear(names[0])] if self.rules else []
        if not renamed:
            return []
        samples = [names[0] for names in self.by_kind(list(quantized))]
        whole = [subtree for subtree in SUBTREES if not any(map(subtree.match, samples))]
        others = []
        for name in (name for names in renamed for name in names):
            for module in self.loaded_modules(name):
                if not any(subtree.match(name) and subtree.match(module) for subtree in whole):
                    others.append(module)
        return others

    def _is_renamed_linear(self, stored: str) -> bool:
        found = self.loaded(stored)
        keeps_ending = f".{found.names[0]}".endswith(f".{ending_of(stored)}")
        return not keeps_ending and found.operation is not Operation.STACK and self.class_of_stored(stored).is_linear

    @cached_property
    def _classes(self) -> dict[str, ModuleClass]:
        return {kind: ModuleClass(label) for label, kinds in self.facts.modules.items() for kind in kinds}


def _with_part(whole: Facts, key: str, prefix: str, part: Facts) -> Facts:
    """Merges what is known of a sub-model's modules into its parent's, as when `text_config` names another type."""

    def swapped(ours: Iterable[str], theirs: Iterable[str]) -> list[str]:
        return [*(kind for kind in ours if not kind.startswith(prefix)), *(prefix + kind for kind in theirs)]

    def scoped(operation: str, scope: str, *rest: str) -> list[str]:
        return [operation, prefix if scope == WHOLE_MODEL else prefix + scope, *rest]

    labels = sorted({*whole.modules, *part.modules})
    modules = {label: swapped(whole.modules.get(label, ()), part.modules.get(label, ())) for label in labels}
    initialised = swapped(whole.initialised, part.initialised)
    if part.unpackable:
        initialised.append(prefix.removesuffix("."))
    unreadable = dict(whole.unreadable)
    for family, kinds in part.unreadable.items():
        unreadable[family] = kinds if EVERY_LAYER in kinds else swapped(unreadable.get(family, ()), kinds)
    stacks = {stack: count for stack, count in whole.stacks.items() if not stack.startswith(prefix)}
    stacks |= {prefix + stack: f"{key}.{count}" for stack, count in part.stacks.items()}
    required = {kind: axes for kind, axes in whole.required.items() if not kind.startswith(prefix)}
    for kind, axes in part.required.items():
        required[prefix + kind] = [_KEY_START.sub(f"{key}.", axis) for axis in axes]
    return replace(
        whole,
        rules=[*(row for row in whole.rules if not row[1].startswith(prefix)), *(scoped(*row) for row in part.rules)],
        irregular=whole.irregular or part.irregular,
        modules=modules,
        float32=[*whole.float32, *part.float32],
        strict_float32=[*whole.strict_float32, *part.strict_float32],
        read=swapped(whole.read, part.read),
        initialised=initialised,
        stacks=stacks,
        required=required,
        tried=whole.tried and part.tried,
        unreadable=unreadable,
    )

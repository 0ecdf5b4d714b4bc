"""PEFT's `LoraConfig`: which variants can be merged, and what it says of each module.

The fields are defined in https://github.com/huggingface/peft/blob/main/src/peft/tuners/lora/config.py
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from lazyckpt.errors import RefusedError, some

_CONVERT = "Save it as a plain adapter, with PEFT's path_initial_model_for_weight_conversion."
_WITH_PEFT = "Merge it with PEFT."
_KEEP = "Serve it unmerged."
# Initialisations that rewrite the base, so that the adapter belongs to weights that were never stored.
_REWRITING = {
    "pissa": ("PiSSA", _CONVERT),
    "olora": ("OLoRA", _CONVERT),
    "corda": ("CorDA", _CONVERT),
    "astra": ("Astra", _CONVERT),
    "lora_ga": ("LoRA-GA", _CONVERT),
    "loftq": ("LoftQ", _WITH_PEFT),
}
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGEABLE = {
    "alora_invocation_tokens": f"aLoRA acts only after certain tokens, which no merged weight can do. {_KEEP}",
    "arrow_config": f"Arrow routes each token among adapters, which no merged weight can do. {_KEEP}",
    "use_qalora": f"QA-LoRA pools its inputs in groups, so its factors do not fit the weight. {_KEEP}",
    "use_bdlora": f"BD-LoRA's factors are block-diagonal, which lazyckpt does not merge. {_WITH_PEFT}",
    "kasa_config": f"KaSA truncates the base's weights as it loads. {_WITH_PEFT}",
    "layer_replication": "It repeats the base's layers. Save a base with the layers repeated, and remove this entry.",
}
# Fields that are either honoured here, or have no bearing on the merged weights.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora use_dora rank_pattern alpha_pattern fan_in_fan_out bias lora_bias lora_dropout
    target_modules exclude_modules target_parameters layers_to_transform layers_pattern modules_to_save
    trainable_token_indices token_indices init_weights ensure_weight_tying modules_to_tie target_modules_to_tie
    init_lora_weights loftq_config eva_config corda_config astra_config lora_ga_config velora_config monteclora_config
    qalora_group_size megatron_config megatron_core runtime_config peft_type peft_version task_type auto_mapping
    base_model_name_or_path revision inference_mode lora_B_layout unsloth_fused_expert_lora""".split()  # noqa: SIM905
)
# Unknown fields whose names show that they record the training or its circumstances, as tools add them.
_BOOKKEEPING = re.compile(
    r"(?!use_).*(?:^|_)(?:version|commit_hash|name|path|url|author|license|description|comments?|notes?|tags|date|"
    r"timestamp|created(?:_at|_by)?|dropout|lr|lr_ratio|learning_rate|seed|datasets?|epochs?|steps?|batch_size|dtype|"
    r"merge_weights)"
)
_HEADLESS_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


RANK_MAJOR = "rank_major"
"""PEFT's order of the columns of B for fused experts: column j belongs to expert `j % experts`."""
GROUPED_BY_EXPERT = "grouped_by_expert"
"""Each expert's columns are neighbours, as Unsloth long trained them."""
EXPERT_ORDERS = (RANK_MAJOR, GROUPED_BY_EXPERT)
_UNSLOTH_RECORD = "unsloth_fused_expert_lora"


def is_number(value: object) -> bool:
    """Whether a value is a number that stays finite in float32, in which it will be used."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 3e38


def _ends_with_parts(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = values.get(key)
    return section if isinstance(section, dict) else {}


def _first_match(patterns: list[tuple[re.Pattern[str], Any]], module: str, default: Any) -> Any:
    for pattern, value in patterns:
        if pattern.match(module):
            return value
    return default


def _rewriting_variant(initialisation: str) -> tuple[str, str]:
    """The name of a LoRA initialisation that changes the base's weights, such as PiSSA, and advice for the refusal."""
    for prefix, variant in _REWRITING.items():
        if initialisation.lower().startswith(prefix):
            return variant
    return "An unknown initialisation", _WITH_PEFT


class PeftConfig:
    """A PEFT adapter_config.json, checked to be a LoRA variant that can be merged. `label` names it in messages."""

    def __init__(self, values: Mapping[str, Any], label: str) -> None:
        self.values = values
        self.label = label
        self._refuse_variants()
        self.use_dora = self._flag("use_dora")
        self._use_rslora = self._flag("use_rslora")
        self.fan_in_fan_out = self._flag("fan_in_fan_out")
        self.keeps_tying = self._flag("ensure_weight_tying")
        self.target_parameters = self._names("target_parameters")
        self._modules_to_save = self._names("modules_to_save")
        self._ranks = self._patterns("rank_pattern")
        self._alphas = self._patterns("alpha_pattern")
        self.rank = self._number("r", values.get("r", 8))
        self._alpha = self._number("lora_alpha", values.get("lora_alpha", 8))

    @property
    def uses_output_head(self) -> bool:
        """Whether the adapter was trained with the LM head, unlike for classification or feature extraction."""
        return self.task_type not in _HEADLESS_TASKS

    @property
    def has_patterns(self) -> bool:
        """Whether some modules have a rank or an alpha of their own."""
        return bool(self._ranks or self._alphas)

    @property
    def task_type(self) -> str:
        return str(self.values.get("task_type") or "")

    @property
    def model_class(self) -> str:
        """The transformers class that the adapter was trained on. PEFT records it only without a `task_type`."""
        return str(_section(self.values, "auto_mapping").get("base_model_class") or "")

    @property
    def is_from_unsloth(self) -> bool:
        return any(key.startswith("unsloth") for key in (*self.values, *_section(self.values, "auto_mapping")))

    def expert_order(self, parameter: str) -> str | None:
        """The order of LoRA B's columns for fused experts (see `EXPERT_ORDERS`), if the config records it.

        The record is Unsloth's: https://github.com/unslothai/unsloth-zoo (`temporary_patches/moe_utils.py`)
        """
        record = _section(self.values, _UNSLOTH_RECORD)
        record = record or _section(_section(self.values, "auto_mapping"), _UNSLOTH_RECORD)
        if record.get("lora_A_layout", GROUPED_BY_EXPERT) != GROUPED_BY_EXPERT:
            raise self._expected("lora_A_layout", GROUPED_BY_EXPERT, record["lora_A_layout"])
        own = _section(_section(record, "parameters"), parameter)
        stated = (section.get("lora_B_layout") for section in (own, record, self.values))
        order = next((value for value in stated if value is not None), None)
        if order is not None and order not in EXPERT_ORDERS:
            raise self._expected("lora_B_layout", " or ".join(EXPERT_ORDERS), order)
        return order

    @property
    def version(self) -> tuple[int, ...]:
        """The release of PEFT that wrote the config. Empty if it is too old to say."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", str(self.values.get("peft_version")))
        return tuple(map(int, found.groups())) if found else ()

    @property
    def warnings(self) -> list[str]:
        if unknown := self._unknown_keys():
            return [f"The adapter's config sets {some(unknown)}, which lazyckpt does not know; it merges as LoRA."]
        return []

    def _unknown_keys(self) -> list[str]:
        """The config's keys that are set and that lazyckpt does not know. Each might switch a new LoRA variant on."""
        known = _UNDERSTOOD | _UNMERGEABLE.keys()
        return [key for key, value in self.values.items() if value and key not in known]

    def scale(self, module: str, rank: int) -> float:
        """A module's alpha over its rank, or with rsLoRA over the rank's square root.

        `rank` is that of the stored factors, and has to be the one that PEFT would build for them.
        rsLoRA: https://arxiv.org/abs/2312.03732
        """
        expected = _first_match(self._ranks, module, self.rank)
        alpha = _first_match(self._alphas, module, self._alpha)
        if rank != expected:
            raise RefusedError(
                f"{self.label} gives {module} rank {expected}, but its factors have rank {rank}. "
                "Use the config that was saved with them, or pass scaling (--lora-scaling)."
            )
        if self._use_rslora:
            return float(alpha / math.sqrt(rank))
        return float(alpha / rank)

    def targets_parameter(self, name: str) -> bool:
        """Whether `target_parameters` lists the parameter `name`."""
        return any(_ends_with_parts(name, target) for target in self.target_parameters)

    def has_own_copy(self, module: str) -> bool:
        """Whether a module is in `modules_to_save`, and so was trained as a copy that is tied to nothing."""
        return any(module.endswith(saved) or f".{saved}." in f".{module}" for saved in self._modules_to_save)

    def token_indices(self, module: str) -> list[int]:
        """The tokens whose rows were trained in a module, in the order of the stored rows."""
        indices = self.values.get("trainable_token_indices") or self.values.get("token_indices")
        if isinstance(indices, dict):
            named = [rows for name, rows in indices.items() if module.endswith(name)]
            if named:
                indices = named[0]
            elif len(indices) == 1:  # A tied head follows the embedding without being named.
                (indices,) = indices.values()
            else:
                indices = None
        if not isinstance(indices, list) or not all(type(index) is int for index in indices):
            raise self._expected("trainable_token_indices", f"a list of rows for {module}", indices)
        return indices

    def _refuse_variants(self) -> None:
        kind = self.values.get("peft_type") or "LORA"
        if str(kind).upper() not in ("LORA", "TRAINABLE_TOKENS"):
            raise RefusedError(f"{self.label}: expected peft_type LORA, found {kind!r}. {_WITH_PEFT}")
        for key, reason in _UNMERGEABLE.items():
            if self.values.get(key):
                raise RefusedError(f"{self.label} sets {key}. {reason}")
        initialisation = self.values.get("init_lora_weights")
        if isinstance(initialisation, str) and initialisation.lower() not in _HARMLESS_INITS:
            variant, advice = _rewriting_variant(initialisation)
            raise RefusedError(
                f"{self.label} has init_lora_weights {initialisation!r}. {variant} may rewrite the base's weights "
                f"as it loads, so adding this adapter to the stored ones would be wrong. {advice}"
            )
        if unknown := [key for key in self._unknown_keys() if not _BOOKKEEPING.fullmatch(key)]:
            raise RefusedError(
                f"{self.label} sets {some(unknown)}, which lazyckpt does not know, and which may change how the "
                "adapter is applied. Merge it with the tool that trained it, or remove the entry if it does not."
            )

    def _flag(self, key: str) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self._expected(key, "true or false", value)
        return bool(value)

    def _names(self, key: str) -> list[str]:
        names = self.values.get(key) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise self._expected(key, "a list of names", names)
        return names

    def _number(self, key: str, value: Any) -> Any:
        if not is_number(value):
            raise self._expected(key, "a number", value)
        return value

    def _patterns(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        """The entries of `rank_pattern` or `alpha_pattern`, in the file's order, since the first that matches wins.

        A pattern matches the end of a module's name, as in PEFT's `get_pattern_key`:
        https://github.com/huggingface/peft/blob/main/src/peft/utils/other.py
        """
        patterns = self.values.get(key) or {}
        if not isinstance(patterns, dict):
            raise self._expected(key, "an object from patterns to numbers", patterns)
        try:
            return [(re.compile(rf"(.*\.)?({text})$"), self._number(key, value)) for text, value in patterns.items()]
        except (re.error, OverflowError, RecursionError) as error:
            raise RefusedError(f"{self.label}: {key} holds a pattern that is not valid ({error}).") from error

    def _expected(self, key: str, expected: str, found: object) -> RefusedError:
        return RefusedError(f"{self.label}: expected {key} to be {expected}, found {found!r}.")
